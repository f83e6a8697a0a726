"""Every request field: its type and range if it is supported, or else what becomes of it."""

import re
from difflib import get_close_matches
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from protocol.errors import RowError

Json = dict[str, Any]
Natural = Annotated[int, Meta(ge=0)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
T = TypeVar("T")

_FIELD = re.compile(r"`\$\.(\w+)|field `(\w+)`")


class Body(msgspec.Struct, kw_only=True):
    """The fields of both routes. A null is dropped before this is filled, so it is the default."""

    model: str = ""
    n: Annotated[int, Meta(ge=1)] = 1
    best_of: int | None = None
    seed: int | None = None
    min_tokens: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Share = 1.0
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 0
    min_p: Share = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop: str | Annotated[tuple[str, ...], Meta(max_length=256)] = ()
    stop_token_ids: Annotated[tuple[TokenId, ...], Meta(max_length=256)] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    return_token_ids: bool = False
    response_format: Json | None = None
    structured_outputs: Json | None = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Json], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Json] | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class CompletionBody(Body, kw_only=True):
    prompt: str | list[Any]
    max_tokens: Natural = 16
    max_completion_tokens: Natural | None = None
    logprobs: Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True
    multi_modal_data: Json | None = None


# They cannot change the output.
IGNORED = frozenset(
    {
        "cache_salt",
        "guided_decoding_backend",
        "kv_transfer_params",
        "metadata",
        "prediction",
        "priority",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "session_id",
        "spaces_between_special_tokens",
        "store",
        "stream",
        "stream_interval",
        "stream_options",
        "user",
    }
)

# They would change the output, except at the values listed. The last group is supported on one
# route only, and is refused on the other.
REFUSED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "ebnf": (),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": ("",),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "moderation": (),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "web_search_options": (),
} | {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "messages": (),
    "multi_modal_data": ({},),
    "parallel_tool_calls": (True, False),
    "prompt": (),
    "reasoning_effort": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}

# What to write in place of a refused field.
_INSTEAD = {
    "functions": "tools",
    "function_call": "tool_choice",
    "prompt_logprobs": "echo with logprobs, on /v1/completions",
}


@lru_cache(256)
def near_miss(name: str, others: frozenset[str] = frozenset()) -> str | None:
    """The supported field that an unknown one may have been meant for."""
    supported = {*ChatBody.__struct_fields__, *CompletionBody.__struct_fields__}
    spellings = {_letters(field): field for field in [*supported, "extra_body", "system", *others]}
    found = get_close_matches(_letters(name), spellings, n=1, cutoff=0.75)
    return spellings[found[0]] if found else None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def convert(fields: Json, kind: type[T], path: str = "") -> T:
    """`path` goes before the name of a field at fault, as in "tools[0]."."""
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        match = _FIELD.search(str(error))
        name = (match[1] or match[2]) if match else "body"
        if name not in fields:
            raise invalid(path + name, "is missing") from None
        expected = str(error).partition(" - at ")[0].replace("`", "")
        raise invalid(path + name, f"cannot be {quoted(fields[name])}: {expected}") from None


def invalid(param: str, problem: str) -> RowError:
    return RowError("invalid_value", f"{param} {problem}", param)


def unsupported(param: str, what: str) -> RowError:
    advice = f"; use {_INSTEAD[param]}" if param in _INSTEAD else ""
    return RowError("unsupported_parameter", f"{what} is not supported{advice}", param)


def quoted(value: Any) -> str:
    """The user's value for a message: short, and with control characters escaped."""
    text = repr(value[:80] if isinstance(value, (str, list)) else value)
    return text if len(text) <= 80 else text[:77] + "..."
