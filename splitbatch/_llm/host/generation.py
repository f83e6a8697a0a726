"""`generate` and `chat`: prompts become the rows of a job, and its answers vLLM's results.

vLLM's offline API knows nothing of thinking or tool calls: a chat is its rendered text, continued.
So a chat is rendered here, and runs as a completion.
"""

import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import Any

from jobs.input.reader import RawRow
from jobs.validation.images import unread
from jobs.validation.rows import RowParser
from jobs.work import Answer
from protocol.errors import Failure, RowError, UsageError
from protocol.requests import Choice, Image, Request, TokenLogprob
from splitbatch._llm.host.call import Call
from splitbatch._llm.host.session import Session
from splitbatch.outputs import CompletionOutput, Logprob, RequestOutput
from tokenization.prompts import encode_within

Json = dict[str, Any]

_AT_ONCE = 1000  # rows
_NO_LIMIT = 2**31 - 1  # a completion without `max_tokens` would get 16


@dataclass(slots=True)
class _Row:
    prompt: str | list[int]  # what the job gets
    settings: Json
    text: str | None  # what the result shows
    failure: Failure | None = None  # of a chat that cannot be rendered, which the job never gets
    truncated: bool = False


def generate(
    session: Session,
    call: Call,
    prompts: list[Any],
    chat: Json | None,
    settings: list[Json],
    seed: int,
) -> None:
    """`settings` has one entry for all prompts, or one for each."""
    session.require("generate")
    parser = RowParser(session.config.model, 0, session.config.template_time(time.time()))
    renderer = _Renderer(session, chat) if chat else None
    try:
        for each in settings:
            _parse(parser, _body("text", each))
        if chat:
            _parse(parser, {"messages": [{"role": "user", "content": "text"}], **chat})
    except RowError as error:
        raise UsageError(str(error)) from None
    rows = []
    for prompt, own in zip(prompts, cycle(settings)):
        if isinstance(prompt, dict):
            prompt, own = prompt["prompt"], own | {"multi_modal_data": prompt["multi_modal_data"]}
        text = prompt if isinstance(prompt, str) else None
        rows.append(renderer.row(prompt, own) if renderer else _Row(prompt, own, text))
        if len(rows) % _AT_ONCE == 0:
            call.wait()

    with ExitStack() as stack:
        answers: Iterator[Answer] = iter(())
        if not all(row.failure for row in rows):
            name = "LLM.chat" if chat else "LLM.generate"
            job = stack.enter_context(session.job(call, name, _lines(call, rows), seed))
            answers = stack.enter_context(closing(session.store.answers(job.id)))
        outputs = (_output(session, row, answers) for row in rows)
        while part := list(islice(outputs, _AT_ONCE)):
            call.send(part)
    failures = [row.failure for row in rows if row.failure]
    errors = Counter(failure.code for failure in failures)
    first = failures[0].message if failures else None
    call.sum_up(len(rows), errors, first, sum(row.truncated for row in rows))


def _parse(parser: RowParser, body: Json) -> Request:
    row = parser.parse(1, RawRow(1, body))
    if row.failure:
        raise RowError(row.failure.code, row.failure.message)
    assert row.payload
    return row.payload.requests[0]


class _Renderer:
    def __init__(self, session: Session, options: Json) -> None:
        self._session, self._options = session, options
        self._parser = RowParser(
            session.config.model,
            0,
            session.config.template_time(time.time()),
            None,
            self._note_image,
        )
        self._sources: list[str] = []  # of the last chat's images, which the job will read

    def _note_image(self, source: str) -> Image:
        self._sources.append(source)
        return unread(source)

    @cached_property
    def _max_len(self) -> int:
        return self._session.max_len()

    def row(self, messages: list[Any], settings: Json) -> _Row:
        tokenizer = self._session.tokenizer
        settings = {"add_special_tokens": False} | settings  # the template writes them
        limit = settings.pop("truncate_prompt_tokens", None)
        body = {"max_tokens": settings.get("max_tokens"), "truncate_prompt_tokens": limit}
        self._sources = []
        try:
            request = _parse(self._parser, {"messages": messages, **body, **self._options})
            if self._sources:
                _ = tokenizer.vision  # a text model's template could fail with a worse message
                settings["multi_modal_data"] = {"image": self._sources}
                settings["truncate_prompt_tokens"] = limit
            elif limit:
                ids, truncated = encode_within(tokenizer, request, self._max_len)
                if truncated:
                    return _Row(ids, settings, tokenizer.decode(ids), truncated=True)
            text = tokenizer.render_text(request.prompt, request.submitted_at)
        except RowError as error:
            if error.failure.code == "no_chat_template":
                raise UsageError("the model has no chat template; use LLM.generate") from None
            return _Row("", settings, None, error.failure)
        except UnicodeEncodeError as error:
            return _Row("", settings, None, Failure("invalid_value", f"messages: {error}"))
        return _Row(text, settings, text)


def _body(prompt: str | list[int], settings: Json) -> Json:
    body: Json = {"prompt": prompt, "max_tokens": _NO_LIMIT, "return_token_ids": True, **settings}
    if (alternatives := body.pop("prompt_logprobs", None)) is not None:
        body |= {"echo": True, "logprobs": max(alternatives, body.get("logprobs", 0))}
    return body


def _lines(call: Call, rows: list[_Row]) -> Iterator[bytes]:
    lines = (json.dumps(_body(row.prompt, row.settings)) for row in rows if not row.failure)
    while part := list(islice(lines, _AT_ONCE)):
        call.wait()
        yield "\n".join([*part, ""]).encode()


def _output(session: Session, row: _Row, answers: Iterator[Answer]) -> RequestOutput:
    """Takes the row's answer if it has one, and notes in the row what became of it."""
    answer = Answer(0, failure=row.failure) if row.failure else next(answers)
    if failure := answer.failure:
        row.failure = failure
        return RequestOutput(
            "", row.text, None, None, [], error=f"{failure.code}: {failure.message}"
        )
    row.truncated |= answer.truncated
    [choices] = answer.choices
    first = choices[0]
    assert first.ids
    prompt_ids, prompt_logprobs, echo = first.ids.prompt, None, ""
    if (alternatives := row.settings.get("prompt_logprobs")) is not None:
        scored = _logprobs(first, prompt_ids[1:], 1, alternatives)
        prompt_logprobs = [None, *scored]
        whole = isinstance(row.prompt, str) and not answer.truncated
        echo = str(row.prompt) if whole else session.tokenizer.decode(prompt_ids)
    return RequestOutput(
        request_id="",
        prompt=row.text,
        prompt_token_ids=prompt_ids,
        prompt_logprobs=prompt_logprobs,
        outputs=[_completion(each, row.settings.get("logprobs"), echo) for each in choices],
        num_cached_tokens=answer.cached_tokens,
    )


def _completion(choice: Choice, alternatives: int | None, echo: str) -> CompletionOutput:
    assert choice.ids
    ids, logprobs, total = choice.ids.generated, None, None
    if alternatives is not None:
        start = len(choice.ids.top) - len(ids)
        logprobs = _logprobs(choice, ids, start, alternatives)
        total = sum(entry[token].logprob for token, entry in zip(ids, logprobs, strict=True))
    if not choice.text.startswith(echo):  # the answer completes a character that the ids end in
        echo = echo[:-1]
    return CompletionOutput(
        index=choice.index,
        text=choice.text.removeprefix(echo),
        token_ids=ids,
        cumulative_logprob=total,
        logprobs=logprobs,
        finish_reason=choice.finish_reason,
        stop_reason=choice.stop_reason,
    )


def _logprobs(
    choice: Choice, ids: list[int], start: int, alternatives: int
) -> list[dict[int, Logprob]]:
    """For these tokens, whose entries in the choice begin at `start`."""
    assert choice.ids and choice.logprobs
    entries = zip(ids, choice.logprobs[start:], choice.ids.top[start:], strict=False)
    return [_by_id(token, entry, top, alternatives) for token, entry, top in entries]


def _by_id(
    token: int, entry: TokenLogprob, top: list[int], alternatives: int
) -> dict[int, Logprob]:
    rank = top.index(token) + 1 if token in top else None
    found = {token: Logprob(entry.logprob or 0.0, rank, entry.token.decode(errors="replace"))}
    for place, (piece, logprob) in enumerate(entry.top[:alternatives]):
        found.setdefault(top[place], Logprob(logprob, place + 1, piece.decode(errors="replace")))
    return found
