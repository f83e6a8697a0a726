"""Routes that show a prompt as the workers see it: their tokenizer's, and explain."""

import time
from collections.abc import Callable
from typing import Annotated, Any

import anyio
import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from jobs.api.inputs import read_json, read_query
from jobs.api.objects import Json
from jobs.api.replies import ApiError, reply
from jobs.api.service import Service
from jobs.explain import explain, load_tokenizer
from jobs.input.reader import RawRow
from jobs.validation.images import checking_images
from jobs.validation.rows import RowParser
from protocol.errors import RowError
from protocol.requests import Chat, Prompt, Text

_MAX_BODY_BYTES = 4 << 20  # about a million tokens


class _Tokens(msgspec.Struct):
    tokens: list[Annotated[int, msgspec.Meta(ge=0)]]


class _RowName(msgspec.Struct):
    custom_id: str


class PromptRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._model = service.config.model
        self._thread = anyio.CapacityLimiter(1)  # encoding takes a hundred times a text's size
        self.routes = [
            Route("/tokenize", self.tokenize, methods=["POST"]),
            Route("/detokenize", self.detokenize, methods=["POST"]),
            Route("/tokenizer_info", self.tokenizer_info),
            Route("/splitbatch/jobs/{job}/explain", self.explain),
        ]

    async def tokenize(self, request: Request) -> Response:
        body = await read_json(request, dict[str, Any], _MAX_BODY_BYTES)
        return await self._answer(lambda: self._tokenize(body))

    async def detokenize(self, request: Request) -> Response:
        tokens = (await read_json(request, _Tokens, _MAX_BODY_BYTES)).tokens
        if (token := max(tokens, default=0)) >= (size := self._service.model.vocab_size):
            message = f"the token id {token} is outside the model's vocabulary of {size} tokens"
            raise ApiError(400, "invalid_value", message, "tokens")
        return await self._answer(
            lambda: {"prompt": load_tokenizer(self._service.config).decode(tokens)}
        )

    async def tokenizer_info(self, request: Request) -> Response:
        return await self._answer(lambda: load_tokenizer(self._service.config).info())

    async def explain(self, request: Request) -> Response:
        store, job = self._service.store, request.path_params["job"]
        custom_id = read_query(request, _RowName).custom_id
        return await self._answer(lambda: explain(store, store.resolve(job), custom_id))

    async def _answer(self, work: Callable[[], Json]) -> Response:
        return await anyio.to_thread.run_sync(lambda: reply(work()), limiter=self._thread)

    def _tokenize(self, body: Json) -> Json:
        config = self._service.config
        tokenizer, now = load_tokenizer(config), config.template_time(time.time())
        special, spelled = _flag(body, "add_special_tokens"), _flag(body, "return_token_strs")
        prompt = self._prompt(body)
        # As in a job, a text gets BOS and a chat does not, unless the request says otherwise.
        if special in (None, not isinstance(prompt, Chat)):
            ids = tokenizer.encode_prompt(prompt, now)
        else:
            ids = tokenizer.encode(tokenizer.render(prompt, now), bool(special))
        pieces = map(tokenizer.token_bytes, ids)
        return {
            "count": len(ids),
            "max_model_len": self._service.max_len(),
            "tokens": ids,
            "token_strs": [piece.decode(errors="replace") for piece in pieces] if spelled else None,
        }

    def _prompt(self, body: Json) -> Prompt:
        """Messages pass through the parser of a job's rows, which is what makes the ids equal."""
        if body.get("messages") is None:
            if not isinstance(text := body.get("prompt"), str):
                message = "the body needs `prompt`, as a string, or `messages`"
                raise ApiError(400, "invalid_value", message, "prompt")
            return Text(text)
        with checking_images(self._service.config) as (_, read_image):
            row = RowParser(self._model, 0, 0, None, read_image).parse(1, RawRow(1, {"body": body}))
        if row.payload is None:
            assert row.failure
            raise RowError(*msgspec.structs.astuple(row.failure))
        return row.payload.requests[0].prompt


def _flag(body: Json, name: str) -> bool | None:
    """Takes out a field that only this route knows."""
    value = body.pop(name, None)
    if value is not None and not isinstance(value, bool):
        raise ApiError(400, "invalid_value", f"`{name}` must be true or false", name)
    return value
