"""Validates a row into requests. What needs the tokenizer or a grammar is checked by workers."""

import re
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec.structs import replace

from jobs.input.reader import RawRow
from jobs.records import Form, Payload
from jobs.validation import dialects, pooled
from jobs.validation.costs import MAX_CHOICES, check_costs, shares
from jobs.validation.fields import (
    IGNORED,
    REFUSED,
    Body,
    ChatBody,
    CompletionBody,
    Json,
    convert,
    invalid,
    near_miss,
    quoted,
    unsupported,
)
from jobs.validation.images import ReadImage, unread
from jobs.validation.prompts import chat_ending, chat_prompt, completion_prompts, plain_prompt
from jobs.validation.responses import request as responses
from jobs.validation.sampling import GREEDY_BELOW, sampling_of, shared_by
from protocol.errors import Failure, RowError
from protocol.requests import Chat, Prompt, Request, Text, images_of

MAX_ID_LENGTH = 4096
_MAX_NAMES = 20  # in one warning
_MAX_REMEMBERED, _MAX_REMEMBERED_BYTES = 256, 8192  # sets of settings, and the size of one

# A row that failed before it could become a request has this field, with one of these codes.
_FAILED = "splitbatch_failure"
_EARLY_CODES = ("invalid_json", "invalid_value", "limit_exceeded", "template_error")

_ENVELOPE = frozenset({"custom_id", "method", "url", "body"})
_KNOWN = {kind: _ENVELOPE | set(kind.__struct_fields__) for kind in (ChatBody, CompletionBody)}
_KNOWN_POOLED = {kind: _ENVELOPE | set(kind.__struct_fields__) for kind in pooled.BODIES.values()}
_ROUTES = {"/v1/chat/completions": True, "/v1/completions": False}
_ROUTE = re.compile(r"(?:https?://[^/]+)?/?(?:v1/)?(chat/)?completions/?")
_encode = msgspec.msgpack.Encoder().encode


class Row(msgspec.Struct, gc=False):
    """Either `payload` or `failure` is set."""

    number: int
    line: int
    custom_id: str | None
    payload: Payload | None = None
    failure: Failure | None = None
    packed: bytes = b""  # the payload, as it is stored
    form: Form = 0


class RowParser:
    """For the rows of one job. It gathers the names that the job's warnings list."""

    def __init__(
        self,
        model: str,
        seed: int,
        submitted_at: int,
        defaults: Json | None = None,
        read_image: ReadImage = unread,
    ) -> None:
        """`defaults` are fields for the rows that lack them."""
        self._defaults, self._read_image = defaults or {}, read_image
        self.other_models: set[str] = set()
        self.ignored_fields: set[str] = set()
        self.unknown_fields: set[str] = set()
        self._model = model
        self._first_seed = first_seed(seed)
        self._submitted_at = submitted_at
        self._checked: dict[bytes, tuple[Body, Request]] = {}  # a valid row, by its settings

    def parse(self, number: int, raw: RawRow) -> Row:
        """Rows are numbered from 1."""
        custom_id, failure = None, raw.failure
        try:
            if raw.value or not failure:
                custom_id = _custom_id(raw.value.get("custom_id"), number)
            if not failure:
                payload, form = self._payload(number, raw.value)
                return Row(number, raw.line, custom_id, payload, None, _pack(payload), form)
        except RowError as error:
            failure = failure or error.failure
        return Row(number, raw.line, custom_id, None, failure)

    def _payload(self, number: int, row: Json) -> tuple[Payload, Form]:
        """Most files repeat a few sets of settings, so each set is checked once."""
        fields = row.get("body")
        if fields is None:
            fields = row
        elif not isinstance(fields, dict):
            raise invalid("body", "must be a JSON object")
        elif not _ENVELOPE.issuperset(row):
            _note(
                self.unknown_fields, (f"{name} (outside body)" for name in row.keys() - _ENVELOPE)
            )
        bare = fields is row
        if not (dialects.FIELDS.isdisjoint(fields) or responses.is_response(row, fields)):
            fields = dialects.translate(fields)
        settings = _settings_key(row, fields, bare)
        if checked := self._checked.get(settings):
            body, like = checked
            if prompt := plain_prompt(fields, like.prompt):
                sampling = replace(like.sampling, seed=self._seed_for(body, number, 0))
                payload = Payload([Request(prompt, sampling, self._submitted_at)], body.n)
                return payload, 1 if type(prompt) is Chat else 0
        if url := pooled.route(row, fields):
            _check_method(row)
            return self._pooled(fields, pooled.BODIES[url]), 0
        if responses.is_response(row, fields):
            return self._response(number, row, fields)
        if None in fields.values():
            fields = {name: value for name, value in fields.items() if value is not None}
        kind = ChatBody if _is_chat(row, fields) else CompletionBody
        body, requests = self._check(number, self._defaults | fields, kind)
        if not checked and 0 < len(settings) <= _MAX_REMEMBERED_BYTES:
            self._remember(settings, body, requests[0])
        return Payload(requests, body.n), int(kind is ChatBody)

    def _pooled(self, fields: Json, kind: type[pooled.PooledBody]) -> Payload:
        if None in fields.values():
            fields = {name: value for name, value in fields.items() if value is not None}
        if not _KNOWN_POOLED[kind].issuperset(fields):
            for name in fields.keys() - _KNOWN_POOLED[kind]:
                pooled.refuse_if_it_matters(name, fields[name])
                if name in IGNORED:
                    self.ignored_fields.add(name)
                else:
                    _note(self.unknown_fields, [pooled.with_near_miss(name, kind)])
        body = convert(fields, kind)
        self._note_model(body.model)
        sampling = body.sampling()
        return Payload([Request(each, sampling, self._submitted_at) for each in body.prompts()], 1)

    def _response(self, number: int, row: Json, fields: Json) -> tuple[Payload, Form]:
        translation = responses.translate({k: v for k, v in fields.items() if k not in _ENVELOPE})
        chat = {"method": row.get("method"), "body": translation.chat}
        try:
            payload, _ = self._payload(number, chat)
        except RowError as error:
            error.failure = responses.in_its_own_terms(error.failure)
            raise
        self.ignored_fields.update(translation.ignored)
        _note(self.unknown_fields, translation.misspelt)
        return payload, translation.echo(self._defaults)

    def _remember(self, settings: bytes, body: Body, request: Request) -> None:
        """Without the prompt, which may be huge, or anything that follows from it."""
        if images_of(request.prompt):
            return
        if len(self._checked) >= _MAX_REMEMBERED:
            self._checked.clear()
        prompt: Prompt
        if isinstance(request.prompt, Chat):
            assert isinstance(body, ChatBody)
            body = replace(body, messages=[])
            prompt = replace(request.prompt, messages=[], ending=chat_ending(body))
        else:
            assert isinstance(body, CompletionBody)
            body, prompt = replace(body, prompt=""), Text("", body.add_special_tokens)
        self._checked[settings] = body, Request(prompt, shared_by(request.sampling, body.n))

    def _check(
        self, number: int, fields: Json, kind: type[ChatBody | CompletionBody]
    ) -> tuple[Body, list[Request]]:
        if not _KNOWN[kind].issuperset(fields):
            self._sort_out(fields, kind)
        body: ChatBody | CompletionBody = convert(fields, kind)
        self._note_model(body.model)
        prompts: list[Prompt] = (
            [chat_prompt(body, self._read_image)]
            if isinstance(body, ChatBody)
            else completion_prompts(body, self._read_image)
        )
        check_costs(body, len(prompts))
        sampling = sampling_of(body, self._seed_for(body, number, 0), fields)
        if body.n == len(prompts) == 1:
            return body, [Request(prompts[0], sampling, self._submitted_at)]
        requests = []
        for index, share in enumerate(shares(prompts, sampling, body.n)):
            own = replace(sampling, seed=self._seed_for(body, number, index), share=share)
            requests.append(Request(prompts[index], own, self._submitted_at))
        if len(prompts) > 1 and len(prompts) * len(_encode(sampling)) > 64 << 20:
            raise RowError(
                "limit_exceeded", "the settings of all prompts are past 64 MiB", "prompt"
            )
        return body, requests

    def _sort_out(self, fields: Json, kind: type[ChatBody | CompletionBody]) -> None:
        for name, value in fields.items():
            if name in _KNOWN[kind]:
                continue
            if name in IGNORED:
                self.ignored_fields.add(name)
            elif name not in REFUSED:
                self._note_unknown(name)
            elif value not in REFUSED[name]:
                where = " on this route" if any(name in k for k in _KNOWN.values()) else ""
                raise unsupported(name, f"{name}={quoted(value)}{where}")

    def _note_model(self, name: str) -> None:
        if name and name != self._model and name not in self.other_models:
            _note(self.other_models, [name])

    def _note_unknown(self, name: str) -> None:
        if len(self.unknown_fields) < _MAX_NAMES:
            meant = near_miss(name) if len(name) <= 32 else None
            _note(self.unknown_fields, [f"{name} (did you mean {meant}?)" if meant else name])

    def _seed_for(self, body: Body, number: int, prompt: int) -> int:
        if body.seed is not None and body.seed != -1:  # which is vLLM's and llama.cpp's for none
            return (body.seed + 2**63) % 2**64 - 2**63
        if body.temperature < GREEDY_BELOW:
            return 0  # unused, and so identical greedy rows stay identical
        return self._first_seed + number * MAX_CHOICES + prompt


def first_seed(job_seed: int) -> int:
    """A row that brings no seed gets this plus MAX_CHOICES times its number, and its prompts count
    on from there. The sampler hashes its seeds, so neighbours are unrelated."""
    return int.from_bytes(blake2b(b"%d" % job_seed, digest_size=8).digest()) >> 2


def repeated_id(custom_id: str, line: int, first_line: int) -> Failure:
    message = f"custom_id {quoted(custom_id)} on line {line} repeats line {first_line}"
    return Failure("duplicate_custom_id", message, "custom_id")


def failed_row(custom_id: Any, failure: Failure) -> Json:
    """A row of input that keeps its place, and becomes an error row with this failure."""
    return {"custom_id": custom_id, _FAILED: [failure.code, failure.message]}


def _settings_key(row: Json, fields: Json, bare: bool) -> bytes:
    """All but the prompt, as bytes, because `==` takes true for 1. Empty if it cannot be packed."""
    settings = fields.copy()
    if bare:
        settings.pop("custom_id", None)
    # With messages, only a chat can be valid; without, only a completion.
    settings["prompt" if fields.get("messages") is None else "messages"] = True
    try:
        return _encode((row.get("method"), row.get("url"), settings))
    except OverflowError:
        return b""


def _note(names: set[str], new: Iterable[str]) -> None:
    for name in new:
        if len(names) < _MAX_NAMES:
            names.add(name if len(name) <= 80 and name.isprintable() else quoted(name))


def _custom_id(value: Any, number: int) -> str:
    if type(value) is str and len(value) <= MAX_ID_LENGTH:
        return value
    if value is None:
        return f"row-{number}"
    if type(value) is not str:
        if type(value) is not int and not (type(value) is float and value.is_integer()):
            raise invalid("custom_id", f"must be a string or an integer, not {quoted(value)}")
        value = str(int(value))
    if len(value) > MAX_ID_LENGTH:
        message = f"custom_id is past the limit of {MAX_ID_LENGTH} characters"
        raise RowError("limit_exceeded", message, "custom_id")
    return str(value)


def _check_method(row: Json) -> None:
    method = row.get("method")
    if method not in ("POST", None) and str(method).strip().upper() != "POST":
        raise invalid("method", f"must be POST, not {quoted(method)}")


def _is_chat(row: Json, fields: Json) -> bool:
    _check_method(row)
    if (url := row.get("url")) is None:
        if "messages" not in fields and "prompt" not in fields:
            match fields.get(_FAILED):
                case [code, str(message)] if code in _EARLY_CODES:
                    raise RowError(code, message)
            names = quoted(list(fields))
            hint = (
                f"; set url to {responses.URL} or {pooled.EMBEDDINGS}" if "input" in fields else ""
            )
            message = f"the row needs messages or prompt, and has {names}{hint}"
            raise RowError("invalid_value", message)
        return "messages" in fields
    if isinstance(url, str):
        if url in _ROUTES:
            return _ROUTES[url]
        if match := _ROUTE.fullmatch(url.strip()):
            return bool(match[1])
    routes = ", ".join([*_ROUTES, responses.URL, *pooled.BODIES])
    raise RowError("invalid_url", f"url must be one of {routes}, not {quoted(url)}", "url")


def _pack(payload: Payload) -> bytes:
    try:
        return _encode(payload)
    except OverflowError:
        message = "messages, tools and chat_template_kwargs cannot hold an integer past 64 bits"
        raise RowError("invalid_value", message) from None
