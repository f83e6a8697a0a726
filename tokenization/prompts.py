"""Turns a request into token ids, and checks it against the model's vocabulary and context."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from protocol.errors import RowError
from protocol.requests import Chat, Prompt, Request, Sampling, Tokens, task_error
from tokenization.answer_size import LEAST_ROOM, answer_room, too_large
from tokenization.tokenizer import Tokenizer, prompt_field
from tokenization.truncation import prompt_limit, truncate

# A text of more characters than this is measured in slices before it is encoded whole.
_SLICE = 1 << 17
_TOKENS_PER_CUT = 64  # far more than cutting a text in two adds to its count


class Prepared(NamedTuple):
    prompt_ids: list[int]
    max_tokens: int
    capped: bool  # the request's `max_tokens` reached past the context
    truncated: bool  # the prompt was cut for `truncate_prompt_tokens`


def encode_ahead(tokenizer: Tokenizer, requests: list[Request]) -> list[list[int] | None]:
    """The ids of ordinary prompts, found together. The others are left for `prepare` to judge."""
    rendered = {}
    for number, request in enumerate(requests):
        if not isinstance(request.prompt, Tokens):
            with suppress(Exception):  # `prepare` meets it again, for this row alone
                text = tokenizer.render(request.prompt, request.submitted_at)
                if 0 < len(text) <= _SLICE:
                    rendered[number] = request.prompt, text
    ids: dict[int, list[int]] = {}
    with suppress(Exception):
        ids.update(zip(rendered, tokenizer.encode_all_rendered([*rendered.values()]), strict=True))
    return [ids.get(number) for number in range(len(requests))]


def prepare(
    tokenizer: Tokenizer,
    request: Request,
    vocab_size: int,
    max_len: int,
    encoded: list[int] | None = None,
) -> Prepared:
    """Raises RowError for a request that cannot run. Prompt and answer fit in `max_len`."""
    if request.sampling.pooling:
        raise task_error(request.sampling.pooling.task, ("generate",))
    _check_sampling(tokenizer, request.sampling, vocab_size)
    _check_tools(tokenizer, request.prompt)
    field = prompt_field(request.prompt)
    ids, truncated = encode_within(tokenizer, request, max_len, encoded)
    if not ids:
        raise RowError("invalid_value", "the prompt is empty", field)
    wanted = request.sampling.max_tokens
    room = max_len - len(ids)
    if room < (0 if wanted == 0 else 1):
        raise _too_long(str(len(ids)), max_len, field)
    _check_ids(ids, vocab_size, field)
    max_tokens = room if wanted is None else min(wanted, room)
    allowed = answer_room(request, len(ids))
    if allowed < min(max_tokens, LEAST_ROOM):
        raise too_large(request)
    if allowed < max_tokens:
        return Prepared(ids, allowed, False, truncated)
    return Prepared(ids, max_tokens, wanted is not None and wanted > room, truncated)


def encode_within(
    tokenizer: Tokenizer, request: Request, max_len: int, encoded: list[int] | None = None
) -> tuple[list[int], bool]:
    """The prompt's ids, and whether they were cut for `truncate_prompt_tokens`."""
    limit = prompt_limit(request.sampling, max_len)
    if limit is None or limit > max_len:  # what the cut would leave could not run either
        return encoded or _encode(tokenizer, request, max_len), False
    try:
        ids = encoded or _encode(tokenizer, request, limit)
        if len(ids) <= limit:
            return ids, False
    except RowError as error:
        if error.failure.code != "context_length_exceeded":
            raise
    return truncate(tokenizer, request, limit), True


def _encode(tokenizer: Tokenizer, request: Request, max_len: int) -> list[int]:
    prompt = request.prompt
    if isinstance(prompt, Tokens):
        return prompt.ids
    text = tokenizer.render(prompt, request.submitted_at)
    if len(text) > max(_SLICE, max_len):
        _refuse_if_huge(tokenizer, text, max_len, prompt_field(prompt))
    return tokenizer.encode_rendered(prompt, text) if text else []


def _refuse_if_huge(tokenizer: Tokenizer, text: str, max_len: int, field: str) -> None:
    """Encoding takes seconds and gigabytes for tens of megabytes, so stop once it is hopeless."""
    tokens = 0
    for end in range(_SLICE, len(text), _SLICE):
        tokens += len(tokenizer.encode(text[end - _SLICE : end], special_tokens=False))
        if tokens > max_len + _TOKENS_PER_CUT * (end // _SLICE):
            raise _too_long(f"about {tokens * len(text) // end}", max_len, field)


def _too_long(tokens: str, max_len: int, field: str) -> RowError:
    return RowError(
        "context_length_exceeded",
        f"the prompt has {tokens} tokens, but prompt and answer together may have only {max_len}",
        field,
    )


def _check_sampling(tokenizer: Tokenizer, sampling: Sampling, vocab_size: int) -> None:
    _check_ids(sampling.logit_bias or (), vocab_size, "logit_bias")
    _check_ids(sampling.stop_token_ids, vocab_size, "stop_token_ids")
    if sampling.min_tokens and len(tokenizer.eos_ids.union(sampling.stop_token_ids)) >= vocab_size:
        raise RowError(
            "invalid_value",
            "`stop_token_ids` holds every token, so `min_tokens` cannot be reached",
            "stop_token_ids",
        )


def _check_tools(tokenizer: Tokenizer, prompt: Prompt) -> None:
    optional = isinstance(prompt, Chat) and prompt.tools and prompt.tool_choice == "auto"
    if optional and not tokenizer.shows_tools:
        raise RowError(
            "unsupported_parameter",
            "the model's chat template does not show `tools`, so it would never call one; "
            "set `tool_choice` to required, a function or none",
            "tools",
        )


def _check_ids(ids: Collection[int], vocab_size: int, field: str) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            raise RowError(
                "invalid_value",
                f"`{field}` has the token id {token}, "
                f"outside the model's vocabulary of {vocab_size} tokens",
                field,
            )
