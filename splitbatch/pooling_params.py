"""The settings of `LLM.embed` and `LLM.score`, under vLLM's names."""

from dataclasses import dataclass

__all__ = ["PoolingParams"]


@dataclass(kw_only=True)
class PoolingParams:
    """None leaves a setting as the model has it."""

    dimensions: int | None = None  # vectors are cut to this, before they are scaled
    use_activation: bool | None = None  # scale vectors to unit length; put scores through a sigmoid
    normalize: bool | None = None  # the earlier name of `use_activation`, for vectors
    truncate_prompt_tokens: int | None = None  # -1 is the longest input that the model takes
