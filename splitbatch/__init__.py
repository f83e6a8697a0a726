"""Batch LLM inference with separate prefill and decode workers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from splitbatch._llm.llm import LLM
    from splitbatch.client import Batch, Client, ClientError, ClusterUnavailableError
    from splitbatch.inputs import TextPrompt, TokensPrompt
    from splitbatch.outputs import (
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from splitbatch.pooling_params import PoolingParams
    from splitbatch.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "Batch",
    "Client",
    "ClientError",
    "ClusterUnavailableError",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
_MODULES = {
    "_llm.llm": ("LLM",),
    "client": ("Batch", "Client", "ClientError", "ClusterUnavailableError"),
    "inputs": ("TextPrompt", "TokensPrompt"),
    "outputs": (
        "CompletionOutput",
        "Logprob",
        "RequestOutput",
        "EmbeddingOutput",
        "EmbeddingRequestOutput",
        "PoolingRequestOutput",
        "ScoringOutput",
        "ScoringRequestOutput",
    ),
    "pooling_params": ("PoolingParams",),
    "sampling_params": ("SamplingParams", "StructuredOutputsParams"),
}


def __getattr__(name: str) -> Any:
    # Every process of a cluster imports this package, and most of them need none of these.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
