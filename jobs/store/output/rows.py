"""Stored results as OpenAI's output rows."""

import math
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from jobs.records import Damaged, Form, Job, RowDetail, StoreError
from jobs.store import database
from jobs.store.database import Database
from jobs.store.output.pooled import pooled_body
from jobs.store.output.responses import as_response
from jobs.store.reading import Kind, ResultReader, find_row
from jobs.validation.responses.request import in_its_own_terms
from jobs.work import Answer
from protocol.requests import LOWEST_LOGPROB, Choice, TokenLogprob, ToolCall, short_call_id

Json = dict[str, Any]

_CHUNK_BYTES = 1 << 20
# JSON allows these raw, but `str.splitlines` breaks at them.
_LINE_BREAKS = [(c.encode(), b"\\u%04x" % ord(c)) for c in "\x85\u2028\u2029"]

_encode_into = msgspec.json.Encoder().encode_into


def stream(
    folder: Path, job: Job, kind: Kind, as_base64: bool = False
) -> Generator[bytes, None, None]:
    """Raises Damaged rather than give a wrong row or end short. The first chunk is read at once,
    so that a small job is refused before any reply begins."""
    chunks = _chunks(folder, job, kind, as_base64)
    next(chunks)
    return chunks


def _chunks(folder: Path, job: Job, kind: Kind, as_base64: bool) -> Generator[bytes, None, None]:
    """Opens with an empty one. Each is its own read, so that a slow download never holds back the
    write-ahead log."""
    try:
        with database.opened(folder) as db:
            if damage := database.marked_damage(folder):
                raise damage
            reader = ResultReader(db, job, kind)
            chunk = _render(job, reader, as_base64) if job.planned else b""
            yield b""
            while chunk:
                yield chunk
                chunk = b"" if reader.ended else _render(job, reader, as_base64)
    except Damaged as error:
        if job.finished:  # so that `status` explains a download that broke off
            with suppress(StoreError):
                database.mark_damaged(folder, error)
        raise


def _render(job: Job, reader: ResultReader, as_base64: bool) -> bytes:
    chunk = bytearray()
    with closing(reader.read()) as results:
        for line, custom_id, form, answer in results:
            _encode_into(output_row(job, line, custom_id, form, answer, as_base64), chunk, -1)
            chunk += b"\n"
            if len(chunk) >= _CHUNK_BYTES:
                break
    return escape_line_breaks(bytes(chunk))


def escape_line_breaks(lines: bytes) -> bytes:
    if not lines.isascii():
        for raw, escaped in _LINE_BREAKS:
            lines = lines.replace(raw, escaped)
    return lines


def detail(db: Database, job: Job, custom_id: str) -> RowDetail:
    (row, line, _, form), payload, answer = find_row(db, job, custom_id)
    return RowDetail(
        row=row,
        line=line,
        custom_id=custom_id,
        payload=payload,
        answer=answer,
        output=output_row(job, line, custom_id, form, answer) if answer else None,
    )


def output_row(
    job: Job, line: int, custom_id: str | None, form: Form, answer: Answer, as_base64: bool = False
) -> Json:
    """Ids derive from the job and the row, so every download gives the same bytes."""
    name = f"{job.id[-16:]}{answer.row:016x}"
    response = error = None
    if failure := answer.failure:
        if type(form) is bytes:
            failure = in_its_own_terms(failure)
        error = msgspec.structs.asdict(failure) | {"line": line}
    else:
        if answer.choices and answer.choices[0][0].pooled:
            body = pooled_body(job, name, answer, as_base64)
        else:
            body = _body(job, name, form != 0, answer)
        if type(form) is bytes:
            body = as_response(body, msgspec.json.decode(form))
        response = {"status_code": 200, "request_id": name, "body": body}
    return {"id": f"batch_req_{name}", "custom_id": custom_id, "response": response, "error": error}


def _body(job: Job, name: str, chat: bool, answer: Answer) -> Json:
    choices: list[Json] = []
    of_body: Json = {}
    generated = thought = 0
    for of_prompt in answer.choices:
        for choice in of_prompt:
            index = len(choices)
            choices.append(_chat_choice(choice, index, name) if chat else _choice(choice, index))
            if choice.ids and (first := of_prompt[0].ids):
                choices[-1]["token_ids"] = choice.ids.generated
                (of_body if chat else choices[-1])["prompt_token_ids"] = first.prompt
            generated += choice.completion_tokens
            thought += choice.reasoning_tokens
    return {
        "id": f"chatcmpl-{name}" if chat else f"cmpl-{name}",
        "object": "chat.completion" if chat else "text_completion",
        "created": job.created_at,
        "model": job.spec.model,
        "choices": choices,
        "usage": {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": answer.prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": thought},
        },
        "system_fingerprint": job.spec.fingerprint,
        **of_body,
    }


def _chat_choice(choice: Choice, index: int, name: str) -> Json:
    message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.reasoning is not None:
        message["reasoning_content"] = choice.reasoning
    if choice.tool_calls:
        message["content"] = choice.text or None
        message["tool_calls"] = [
            _tool_call(call, f"call_{name[-24:]}_{index}_{number}")
            for number, call in enumerate(choice.tool_calls)
        ]
    return {
        "index": index,
        "message": message,
        "logprobs": None if choice.logprobs is None else _chat_logprobs(choice.logprobs),
        "finish_reason": choice.finish_reason,
    }


def _tool_call(call: ToolCall, call_id: str) -> Json:
    return {
        "id": short_call_id(call_id) if call.short_id else call_id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _chat_logprobs(entries: list[TokenLogprob]) -> Json:
    def describe(token: bytes, logprob: float | None) -> Json:
        return {"token": spell_token(token), "logprob": _finite(logprob), "bytes": list(token)}

    content = [
        describe(entry.token, entry.logprob) | {"top_logprobs": [describe(*t) for t in entry.top]}
        for entry in entries
    ]
    return {"content": content, "refusal": None}


def _choice(choice: Choice, index: int) -> Json:
    entries = choice.logprobs
    return {
        "index": index,
        "text": choice.text,
        "logprobs": None if entries is None else _legacy_logprobs(entries, choice.unseen),
        "finish_reason": choice.finish_reason,
    }


def _legacy_logprobs(entries: list[TokenLogprob], unseen: int) -> Json:
    """An echoed prompt's first token gets 0, because the `openai` package's types forbid a null."""
    offsets, offset = [], -unseen
    for entry in entries:
        offsets.append(max(offset, 0))
        offset += sum(byte & 0xC0 != 0x80 for byte in entry.token)  # characters that start here
    return {
        "tokens": [spell_token(entry.token) for entry in entries],
        "token_logprobs": [0.0 if e.logprob is None else _finite(e.logprob) for e in entries],
        "top_logprobs": [
            {}
            if entry.logprob is None
            else {spell_token(t): _finite(p) for t, p in [*entry.top, (entry.token, entry.logprob)]}
            for entry in entries
        ],
        "text_offset": offsets,
    }


def spell_token(token: bytes) -> str:
    """Part of a character is written in OpenAI's way, so that distinct tokens stay distinct."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _finite(logprob: float | None) -> float:
    if logprob is None or not math.isfinite(logprob):
        return LOWEST_LOGPROB
    return max(logprob, LOWEST_LOGPROB)
