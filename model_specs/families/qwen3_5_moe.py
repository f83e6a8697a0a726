"""Qwen3.5's mixtures of experts, such as Qwen3.5-35B-A3B. One more expert takes every token."""

from model_specs.families.base import Count, Size
from model_specs.families.qwen3_5 import Qwen3_5
from model_specs.families.qwen3_moe import EXPERT_NAMES
from model_specs.spec import DenseSpec, ExpertsSpec


class Qwen3_5Moe(Qwen3_5, frozen=True, kw_only=True):
    intermediate_size: Size = 5632  # of dense layers, which only Qwen3-Next can have
    num_key_value_heads: Count | None = 2
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def mlp(self, index: int) -> DenseSpec | ExpertsSpec:
        return self.experts(renormalize=True)

    def experts(self, renormalize: bool) -> ExpertsSpec:
        return ExpertsSpec(
            experts=self.num_experts,
            top_k=self.num_experts_per_tok,
            size=self.moe_intermediate_size,
            renormalize=renormalize,
            router_names=("mlp.gate.weight",),
            expert_names=EXPERT_NAMES,
            shared=DenseSpec(size=self.shared_expert_intermediate_size, name="mlp.shared_expert"),
        )
