"""Everything about one row: what the model read, with which settings, and why it stopped."""

from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from jobs.records import Job, JobSpec, RowDetail
from jobs.store import JobStore
from jobs.store.output.pooled import numbers
from jobs.validation.costs import MAX_CHOICES
from jobs.validation.rows import first_seed
from jobs.work import Origin
from model_specs.checkpoint.files import find_model
from model_specs.load import load_spec
from protocol.config import Config
from protocol.errors import RowError, UsageError
from protocol.requests import Choice, Request, Sampling, Tokens
from tokenization.pooled_inputs import Encoded, PooledInputs
from tokenization.tokenizer import Tokenizer
from tokenization.truncation import truncate

Json = dict[str, Any]

_MAX_COUNTED_CHARACTERS = 4 << 20  # encoding more takes gigabytes


@lru_cache(2)
def load_tokenizer(config: Config) -> Tokenizer:
    return Tokenizer(find_model(config))


def explain(store: JobStore, job_id: str, custom_id: str) -> Json:
    """Raises NotFound. A row that failed validation has no prompts, settings or seed."""
    job, row = store.job(job_id), store.row(job_id, custom_id)
    requests = row.payload.requests if row.payload else []
    if row.answer and row.answer.origin:
        requests = _as_computed(job, row.row, requests, row.answer.origin)
    output = row.output or {}
    return {
        "custom_id": row.custom_id,
        "row": row.row,
        "line": row.line,
        "state": _state(job, row),
        "model": job.spec.model,
        "prompts": [_prompt(job.spec, request, _cut_to(row)) for request in requests],
        "settings": _settings(requests[0].sampling, row.payload.n) if row.payload else None,
        "seed": requests[0].sampling.seed if requests else None,
        "attempts": row.answer.attempts if row.answer else 0,
        "choices": _choices(row),
        "usage": output["response"]["body"]["usage"] if output.get("response") else None,
        "error": output.get("error"),
    }


def _as_computed(job: Job, row: int, requests: list[Request], origin: Origin) -> list[Request]:
    """A reused answer had the derived seeds and the date of the job that computed it."""
    derived = first_seed(job.seed) + row * MAX_CHOICES
    shift = origin.seed - derived if requests and requests[0].sampling.seed == derived else 0
    return [
        replace(
            request,
            sampling=replace(request.sampling, seed=request.sampling.seed + shift),
            submitted_at=origin.submitted_at,
        )
        for request in requests
    ]


def _state(job: Job, row: RowDetail) -> str:
    if row.answer is None:
        return "unrun" if job.finished else "pending"
    return "failed" if row.answer.failure else "completed"


def _cut_to(row: RowDetail) -> int | None:
    """How many tokens a cut prompt kept. For a list of prompts, only their sum is stored."""
    answer = row.answer
    return (
        answer.prompt_tokens if answer and answer.truncated and len(answer.choices) == 1 else None
    )


def _prompt(spec: JobSpec, request: Request, cut_to: int | None) -> Json:
    """The prompt is rendered again as a worker did it, so this needs the model's tokenizer."""
    prompt = {"text": None, "tokens": None, "seed": request.sampling.seed, "error": None}
    try:
        config = Config(model=spec.model, adapter=spec.adapter, pinned=spec.pinned)
        tokenizer = load_tokenizer(config)
        if request.sampling.pooling:
            return prompt | _pooled_prompt(config, tokenizer, request)
        if cut_to:
            request = replace(request, prompt=Tokens(truncate(tokenizer, request, cut_to)))
        text = tokenizer.render(request.prompt, request.submitted_at)
    except (RowError, UsageError) as error:
        return prompt | {"error": str(error)}
    if len(text) > _MAX_COUNTED_CHARACTERS:
        return prompt | {"text": text}
    ids = tokenizer.encode_prompt(request.prompt, request.submitted_at)
    return prompt | {"text": text, "tokens": len(ids)}


def _pooled_prompt(config: Config, tokenizer: Tokenizer, request: Request) -> Json:
    """The whole text, and the tokens that are left of it after any cut."""
    assert request.sampling.pooling
    model = load_spec(replace(config, task=request.sampling.pooling.task))
    inputs = PooledInputs(tokenizer, model)
    [encoded] = inputs.encode([request], model.context)
    tokens = len(encoded.ids) if isinstance(encoded, Encoded) else None
    return {"text": inputs.render(request), "tokens": tokens}


def _settings(sampling: Sampling, n: int) -> Json:
    """With the defaults filled in, and in the types that JSON has."""
    if sampling.pooling:
        limit = {"truncate_prompt_tokens": sampling.truncate_prompt_tokens}
        return msgspec.structs.asdict(sampling.pooling) | limit
    settings = {"n": n} | msgspec.structs.asdict(sampling)
    del settings["pooling"]
    del settings["share"]  # not a setting of the user's
    del settings["seed"]
    return dict(msgspec.json.decode(msgspec.json.encode(settings)))


def _choices(row: RowDetail) -> list[Json]:
    if not (row.payload and row.answer):
        return []
    sampling = row.payload.requests[0].sampling
    choices = [choice for of_prompt in row.answer.choices for choice in of_prompt]
    return [
        {
            "index": index,
            "text": choice.text,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            "completion_tokens": choice.completion_tokens,
            "why": _why(choice, sampling),
        }
        for index, choice in enumerate(choices)
    ]


def _why(choice: Choice, sampling: Sampling) -> str:
    if choice.pooled:
        values = numbers(choice)
        return (
            f"its score is {values[0]:.6g}"
            if len(values) == 1
            else f"its vector has {len(values):,} numbers"
        )
    if sampling.max_tokens == 0:
        return "max_tokens is 0, so nothing was generated"
    if choice.finish_reason == "tool_calls":
        return "the model called a tool"
    if choice.finish_reason == "length":
        if choice.completion_tokens == sampling.max_tokens:
            return f"it reached max_tokens of {sampling.max_tokens}"
        return "it reached the end of the context"
    if isinstance(choice.stop_reason, str):
        return f"it met the stop string {choice.stop_reason!r}"
    if choice.stop_reason in sampling.stop_token_ids:
        return f"it met the stop token {choice.stop_reason}"
    return "the model ended its answer"
