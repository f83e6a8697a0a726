"""What a worker is asked to generate, and what it gives back."""

import hashlib
import string
from typing import Any, Literal

import msgspec

from protocol.errors import RowError

FinishReason = Literal["stop", "length", "tool_calls"]

NO_TOKEN = -1  # what the sampler draws from logits that hold NaN or +infinity
# JSON has no infinity or NaN. OpenAI reports this for a token that is all but impossible.
LOWEST_LOGPROB = -9999.0


class Image(msgspec.Struct, frozen=True, array_like=True):
    """Stands for an image file, whose bytes travel beside the request, and only to prefill."""

    digest: bytes  # SHA-256 of the file
    width: int  # once it is upright
    height: int
    size: int = 0  # of the file


class Text(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    text: str
    add_special_tokens: bool = True
    images: tuple[Image, ...] = ()  # one for each of the model's placeholders in the text


class Tokens(msgspec.Struct, frozen=True, tag=True):
    ids: list[int]


class Chat(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    """Input to the chat template. Each message's `content` is a string or None.

    Only in a message with images is it a list, of `{"type": "text", "text": ...}` and
    `{"type": "image"}`.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # with "required": the one tool that must be called
    parallel_tool_calls: bool = True
    template_kwargs: dict[str, Any] | None = None
    # What follows the messages: the opening of an answer, nothing, or not even the last one's end.
    ending: Literal["new", "closed", "continued"] = "new"
    images: tuple[Image, ...] = ()  # one for each such part


Prompt = Text | Tokens | Chat


def images_of(prompt: Prompt) -> tuple[Image, ...]:
    return prompt.images if isinstance(prompt, (Text, Chat)) else ()


class Constraint(msgspec.Struct, frozen=True):
    """What the answer must match. `source` is a JSON schema, a regex or a JSON list of strings."""

    kind: Literal["json_schema", "regex", "choice"]
    source: str
    param: str  # the request field that it came from, for error messages


PooledForm = Literal["float", "base64", "score", "rerank"]  # how the response shows the numbers


class Pooling(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Asks for a vector, or for the score of a chat of two messages: `query` and `document`."""

    form: PooledForm
    dimensions: int | None = None
    activation: bool | None = None  # unit length, or a score's sigmoid; None is as the model has it
    prompt_name: str | None = None  # of one of the model's prompts
    instruction: str | None = None  # in the place of such a prompt
    top_n: int = 0
    return_documents: bool = False

    @property
    def task(self) -> Literal["embed", "score"]:
        return "score" if self.form in ("score", "rerank") else "embed"


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Settings whose ranges are already checked, except against the vocabulary and context."""

    seed: int = 0  # signed 64-bit; a row without one gets its own from the job's seed
    max_tokens: int | None = None  # None: to the end of the context; 0: only score the prompt
    min_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives beside each token; None: no logprobs
    echo: bool = False
    constraint: Constraint | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    share: float = 1.0  # of the limits on the row's answer, for each of this prompt's choices
    truncate_prompt_tokens: int | None = None  # -1: what the context leaves
    return_token_ids: bool = False
    pooling: Pooling | None = None  # in place of generating


class Request(msgspec.Struct, frozen=True, array_like=True):
    """One prompt. A row with a list of prompts is several requests."""

    prompt: Prompt
    sampling: Sampling
    submitted_at: int = 0  # Unix time: the date that a chat template prints


_TASKS = {
    "generate": "generate text (/v1/chat/completions, /v1/completions, /v1/responses)",
    "embed": "embed text (/v1/embeddings, or --embed for a table)",
    "score": "score pairs of texts (/v1/rerank, /v1/score)",
}


def task_error(wanted: str, tasks: tuple[str, ...]) -> RowError:
    """For a request of a kind that the model, which has these tasks, cannot serve."""
    asked = _TASKS[wanted].partition(" (")[0]
    able = " and ".join(_TASKS[task] for task in tasks)
    return RowError("unsupported_task", f"the model cannot {asked}; it can {able}", "url")


class Score(msgspec.Struct, frozen=True, array_like=True):
    """A token's logprob under the model's own distribution, and the likeliest tokens there."""

    logprob: float
    top: list[tuple[int, float]]


class Generation(msgspec.Struct, array_like=True):
    """One choice's tokens so far. With the request, this is all of the sampler's state."""

    tokens: list[int] = []
    scores: list[Score] = []  # one per token, or empty when logprobs are not asked for


class TokenLogprob(msgspec.Struct, frozen=True, array_like=True):
    token: bytes  # may be part of a character
    logprob: float | None  # None for an echoed prompt's first token
    top: list[tuple[bytes, float]]


class ToolCall(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    arguments: str  # JSON
    short_id: bool = False  # the model's template takes the call back only with a `short_call_id`


def short_call_id(call_id: str) -> str:
    """Nine letters and digits that stand for a longer id."""
    alphabet = string.ascii_letters + string.digits
    digest = hashlib.blake2b(call_id.encode(errors="surrogatepass"), digest_size=9).digest()
    return "".join(alphabet[byte % len(alphabet)] for byte in digest)


class TokenIds(msgspec.Struct, frozen=True, array_like=True):
    prompt: list[int]  # only a prompt's first choice carries them
    generated: list[int]  # with the token that ended the choice
    top: list[list[int]]  # for each of the choice's `logprobs`, the ids of its `top`


class Pooled(msgspec.Struct, frozen=True, array_like=True):
    """A vector or a score, with what its response must know of the request."""

    values: bytes  # little-endian float32
    form: PooledForm
    top_n: int = 0
    shows_document: bool = False  # which is then the choice's `text`


class Choice(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, kw_only=True):
    """One finished answer. With `echo`, `text` and `logprobs` start with the prompt's."""

    index: int
    text: str
    finish_reason: FinishReason
    completion_tokens: int
    stop_reason: str | int | None = None  # the stop string or stop token that ended it
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: list[TokenLogprob] | None = None
    reasoning_tokens: int = 0  # among `completion_tokens`
    unseen: int = 0  # characters, such as BOS's, that start the echoed tokens but not `text`
    ids: TokenIds | None = None  # for `return_token_ids`
    pooled: Pooled | None = None
