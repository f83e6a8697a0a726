"""Stored vectors and scores as response bodies: OpenAI's for embeddings, and else vLLM's."""

import struct
from typing import Any

from jobs.records import Job
from jobs.work import Answer
from protocol.requests import Choice

Json = dict[str, Any]


def pooled_body(job: Job, name: str, answer: Answer, as_base64: bool) -> Json:
    """With `as_base64`, vectors are written so whatever the row has asked for."""
    choices = [choice for [choice] in answer.choices]
    first, tokens = choices[0].pooled, answer.prompt_tokens
    assert first
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    last = {"usage": usage, "system_fingerprint": job.spec.fingerprint}
    if first.form == "rerank":
        results = [_result(index, choice) for index, choice in enumerate(choices)]
        results.sort(key=lambda result: -result["relevance_score"])
        ranked = results[: first.top_n or None]
        return {"id": f"rerank-{name}", "model": job.spec.model, "results": ranked, **last}
    return {
        "id": f"score-{name}" if first.form == "score" else f"embd-{name}",
        "object": "list",
        "created": job.created_at,
        "model": job.spec.model,
        "data": [_item(index, choice, as_base64) for index, choice in enumerate(choices)],
        **last,
    }


def numbers(choice: Choice) -> tuple[float, ...]:
    assert choice.pooled
    return struct.unpack(f"<{len(choice.pooled.values) // 4}f", choice.pooled.values)


def _item(index: int, choice: Choice, as_base64: bool) -> Json:
    assert choice.pooled
    if choice.pooled.form == "score":
        item = {"index": index, "object": "score", "score": numbers(choice)[0]}
    else:  # msgspec writes bytes in base64
        raw = as_base64 or choice.pooled.form == "base64"
        vector = choice.pooled.values if raw else numbers(choice)
        item = {"index": index, "object": "embedding", "embedding": vector}
    return item | {"prompt_token_ids": choice.ids.prompt} if choice.ids else item


def _result(index: int, choice: Choice) -> Json:
    assert choice.pooled
    result: Json = {"index": index, "relevance_score": numbers(choice)[0]}
    if choice.pooled.shows_document:
        result["document"] = {"text": choice.text}
    return result | {"prompt_token_ids": choice.ids.prompt} if choice.ids else result
