"""From the fields of a chat or a completion to the settings that a worker samples with."""

from msgspec.structs import replace

from jobs.validation import constraints
from jobs.validation.fields import ChatBody, CompletionBody, Json, invalid
from protocol.requests import Sampling

GREEDY_BELOW = 1e-5  # dividing logits by less would overflow

_DEFAULT = Sampling()


def sampling_of(body: ChatBody | CompletionBody, seed: int, fields: Json) -> Sampling:
    cap = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    if cap is not None:
        cap = min(cap, 2**31 - 1)
        if body.min_tokens > cap:
            raise invalid("min_tokens", f"is {body.min_tokens}, above max_tokens of {cap}")
    if isinstance(body, CompletionBody):
        logprobs, echo = body.logprobs, body.echo
    elif body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    else:
        logprobs, echo = body.top_logprobs if body.logprobs else None, False
    check_truncation(body.truncate_prompt_tokens)
    stop = (body.stop,) if isinstance(body.stop, str) else body.stop
    temperature = 0.0 if body.temperature < GREEDY_BELOW else body.temperature
    return Sampling(
        seed=seed,
        max_tokens=cap,
        min_tokens=body.min_tokens,
        temperature=_or_default(temperature, _DEFAULT.temperature),
        # A top_p of 0 keeps only the likeliest token.
        top_p=_or_default(body.top_p or 1.0, _DEFAULT.top_p),
        top_k=max(body.top_k, 0) if body.top_p else 1,
        min_p=_or_default(body.min_p, _DEFAULT.min_p),
        presence_penalty=_or_default(body.presence_penalty, _DEFAULT.presence_penalty),
        frequency_penalty=_or_default(body.frequency_penalty, _DEFAULT.frequency_penalty),
        repetition_penalty=_or_default(body.repetition_penalty, _DEFAULT.repetition_penalty),
        logit_bias=body.logit_bias or None,
        stop=tuple(filter(None, stop)) if stop else (),
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        logprobs=logprobs,
        echo=echo,
        constraint=None if constraints.FIELDS.isdisjoint(fields) else constraints.constraint(body),
        skip_special_tokens=body.skip_special_tokens,
        include_stop_str_in_output=body.include_stop_str_in_output,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        return_token_ids=body.return_token_ids,
    )


def shared_by(sampling: Sampling, choices: int) -> Sampling:
    """For each of so many choices of a row's only prompt."""
    return replace(sampling, share=_or_default(1 / choices, _DEFAULT.share))


def check_truncation(tokens: int | None) -> None:
    if tokens == 0:
        raise invalid("truncate_prompt_tokens", "must be at least 1, or -1 to fit the context")


def _or_default(value: float, default: float) -> float:
    """A field is left out of the encoding only if it holds the default itself, not its equal."""
    return default if value == default else value
