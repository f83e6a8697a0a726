"""Qwen3-Next: Qwen3.5's mixture with its DeltaNet's matrices fused. Some layers may be dense."""

from typing import ClassVar

from model_specs.families.base import Count
from model_specs.families.qwen3_5_moe import Qwen3_5Moe
from model_specs.spec import DenseSpec, ExpertsSpec


class Qwen3Next(Qwen3_5Moe, frozen=True, kw_only=True):
    interleaved: ClassVar[bool] = True

    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()

    def mlp(self, index: int) -> DenseSpec | ExpertsSpec:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return DenseSpec(size=self.intermediate_size)
        return self.experts(self.norm_topk_prob)
