"""A finished answer as server-sent events, for the clients that always stream."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from starlette.responses import Response

from jobs.api.downloads import Download
from jobs.api.objects import Json
from jobs.api.replies import ApiError

_Event = tuple[str, Json]  # a type of the Responses API, less "response.", and its fields


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


def stream_options(request: dict[str, msgspec.Raw]) -> StreamOptions | None:
    """None if the request asks for no stream."""

    def read(name: str, kind: Any) -> Any:
        try:
            return msgspec.json.decode(request.get(name, b"null"), type=kind | None, strict=False)
        except ValueError as error:
            raise ApiError(400, "invalid_value", f"{name} is not valid: {error}", name) from None

    if not read("stream", bool):
        return None
    return read("stream_options", StreamOptions) or StreamOptions()


def event_stream(body: Json, options: StreamOptions) -> Response:
    """`body` is what the request would have got without `stream`."""
    if body["object"] == "response":
        events = _named_events(_response_events(body))
    else:
        events = _data_events(_chunks(body, bool(options.include_usage)))
    return Download(map(str.encode, events), "text/event-stream")


def _data_events(chunks: Iterable[Json]) -> Iterator[str]:
    yield from map(_data, chunks)
    yield "data: [DONE]\n\n"


def _named_events(events: Iterable[_Event]) -> Iterator[str]:
    for number, (name, fields) in enumerate(events):
        event = {"type": f"response.{name}", "sequence_number": number, **fields}
        yield f"event: {event['type']}\n{_data(event)}"


def _data(content: Json) -> str:
    """In ASCII, since some clients also end a line at U+2028."""
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"


def _chunks(body: Json, include_usage: bool) -> Iterator[Json]:
    """One choice after another. A completion's choice is a single chunk, because the `openai`
    package's type for it must have a `finish_reason`."""
    common = _only(body, "id", "object", "created", "model", "system_fingerprint")
    if include_usage:
        common["usage"] = None
    pieces = body["choices"]
    if body["object"] == "chat.completion":
        common["object"] = "chat.completion.chunk"
        pieces = (piece for choice in body["choices"] for piece in _chat_pieces(choice))
    opening = _only(body, "prompt_token_ids")
    for piece in pieces:
        yield common | {"choices": [piece]} | opening
        opening = {}
    if include_usage:
        yield common | {"choices": [], "usage": body["usage"]}


def _chat_pieces(choice: Json) -> Iterator[Json]:
    def piece(delta: Json, **fields: Any) -> Json:
        blank = {"index": choice["index"], "delta": delta, "logprobs": None, "finish_reason": None}
        return blank | fields

    message = choice["message"]
    # The role comes alone: the `openai` package counts the logprobs of a choice's opening twice.
    yield piece({"role": "assistant", "content": None if message["content"] is None else ""})
    if "reasoning_content" in message:
        yield piece(_only(message, "reasoning_content"))
    yield piece(_only(message, "content"), **_only(choice, "logprobs", "token_ids"))
    for index, call in enumerate(message.get("tool_calls", ())):
        yield piece({"tool_calls": [{"index": index, **call}]})
    yield piece({}, finish_reason=choice["finish_reason"])


def _response_events(response: Json) -> Iterator[_Event]:
    begun = response | {"status": "in_progress", "output": []}
    begun |= dict.fromkeys(_only(response, "incomplete_details", "usage", "token_ids"))
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        is_call = item["type"] == "function_call"
        empty: Json = {"arguments": ""} if is_call else {"content": []}
        events = _call_events(item) if is_call else _part_events(*item["content"])
        place = {"output_index": index}
        yield "output_item.added", place | {"item": item | empty | {"status": "in_progress"}}
        for name, fields in events:
            yield name, place | {"item_id": item["id"]} | fields
        yield "output_item.done", place | {"item": item}
    yield response["status"], {"response": response}


def _call_events(call: Json) -> Iterator[_Event]:
    yield "function_call_arguments.delta", {"delta": call["arguments"]}
    yield "function_call_arguments.done", _only(call, "name", "arguments")


def _part_events(part: Json) -> Iterator[_Event]:
    """The one part of a message or a thought, whose events are named after its type."""
    place, logprobs = {"content_index": 0}, _only(part, "logprobs")
    empty: Json = part | {"text": ""} | {name: [] for name in logprobs}
    yield "content_part.added", place | {"part": empty}
    yield f"{part['type']}.delta", place | {"delta": part["text"]} | logprobs
    yield f"{part['type']}.done", place | {"text": part["text"]} | logprobs
    yield "content_part.done", place | {"part": part}


def _only(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if name in fields}
