"""Qwen3-VL, whose decoder is Qwen3 or its mixture. For text, its M-RoPE is the usual RoPE."""

from msgspec.structs import replace

from model_specs.families.base import Count, Size
from model_specs.families.qwen3 import Qwen3
from model_specs.families.qwen3_moe import EXPERT_NAMES, Qwen3Moe
from model_specs.spec import ExpertsSpec, LayerSpec


class Qwen3VL(Qwen3, frozen=True, kw_only=True):
    max_position_embeddings: Size = 128_000
    rope_theta: float = 500_000.0

    def unused_tensors(self) -> tuple[str, ...]:
        return *super().unused_tensors(), "visual.*"


class Qwen3VLMoe(Qwen3Moe, frozen=True, kw_only=True):
    max_position_embeddings: Size = 128_000
    rope_theta: float = 500_000.0
    num_key_value_heads: Count | None = 16
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Size = 1408

    def layer(self, index: int) -> LayerSpec:
        layer = super().layer(index)
        if not isinstance(layer.mlp, ExpertsSpec):
            return layer
        separate, fused = EXPERT_NAMES
        names = separate, replace(fused, maybe_transposed=True)  # as published
        return replace(layer, mlp=replace(layer.mlp, renormalize=True, expert_names=names))

    def unused_tensors(self) -> tuple[str, ...]:
        return *super().unused_tensors(), "visual.*"
