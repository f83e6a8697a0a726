"""What the methods of `LLM` return, under vLLM's names."""

from dataclasses import dataclass
from typing import Generic, TypeVar

__all__ = [
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "Logprob",
    "PoolingRequestOutput",
    "RequestOutput",
    "ScoringOutput",
    "ScoringRequestOutput",
]

_Output = TypeVar("_Output")


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # from 1; None for a token that is not among the likeliest asked for
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One of a prompt's `n` answers."""

    index: int
    text: str
    token_ids: list[int]  # with the token that ended it
    cumulative_logprob: float | None  # None without `logprobs`
    logprobs: list[dict[int, Logprob]] | None  # for each token: itself, then the likeliest
    finish_reason: str | None = None  # "stop" or "length"
    stop_reason: int | str | None = None  # the stop token or stop string; None for EOS
    lora_request: None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """One prompt's result. If it failed, `error` has the code and the cause, and no `outputs`."""

    request_id: str
    prompt: str | None  # a chat's, as its template renders it; None if it was given as ids
    prompt_token_ids: list[int] | None
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has None
    outputs: list[CompletionOutput]
    finished: bool = True
    metrics: None = None
    lora_request: None = None
    num_cached_tokens: int | None = None
    error: str | None = None


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[_Output]):
    """One input's result. If it failed, `error` has the code and the cause, and no `outputs`."""

    request_id: str
    outputs: _Output | None
    prompt_token_ids: list[int] | None
    num_cached_tokens: int = 0
    finished: bool = True
    error: str | None = None


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass
