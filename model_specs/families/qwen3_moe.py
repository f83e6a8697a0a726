"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B. Some layers may be dense."""

from model_specs.families.base import Count, Size
from model_specs.families.qwen3 import Qwen3
from model_specs.spec import ExpertsSpec, FusedExperts, LayerSpec, SeparateExperts

EXPERT_NAMES = (
    SeparateExperts(
        gate="mlp.experts.{}.gate_proj.weight",
        up="mlp.experts.{}.up_proj.weight",
        down="mlp.experts.{}.down_proj.weight",
    ),
    FusedExperts(gate_up="mlp.experts.gate_up_proj", down="mlp.experts.down_proj"),
)


class Qwen3Moe(Qwen3, frozen=True, kw_only=True):
    intermediate_size: Size = 6144
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    num_experts: Count = 128
    num_local_experts: Count | None = None  # what transformers 5 saves num_experts as
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()

    def layer(self, index: int) -> LayerSpec:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return super().layer(index)
        experts = ExpertsSpec(
            experts=self.num_local_experts or self.num_experts,
            top_k=self.num_experts_per_tok,
            size=self.moe_intermediate_size,
            renormalize=self.norm_topk_prob,
            router_names=("mlp.gate.weight",),
            expert_names=EXPERT_NAMES,
        )
        return LayerSpec(self.normed_attention(index), experts)

    def slides(self, index: int) -> bool:
        return True
