"""Qwen3.5 and 3.6: gated DeltaNet in three layers of four, and gated attention in the fourth.

Their RoPE gives an image's tokens three positions. For text the three are equal, and it is the
usual RoPE.
"""

from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from model_specs.families.base import Count, Family, Size
from model_specs.rope import merge_rope
from model_specs.spec import AttentionSpec, DeltaNetSpec, DenseSpec, ExpertsSpec, LayerSpec

_Share = Annotated[float, Meta(gt=0, le=1)]


class _Rotary(msgspec.Struct):
    partial_rotary_factor: _Share | None = None
    rope_type: str | None = None


class Qwen3_5(Family, frozen=True, kw_only=True):
    norm_offset: ClassVar[float] = 1.0
    has_sparse_prefill: ClassVar[bool] = False
    interleaved: ClassVar[bool] = False

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Size = 32768
    attention_bias: bool = False
    attn_output_gate: bool = True
    partial_rotary_factor: _Share = 0.25  # unless RoPE's parameters have their own
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=16)] = 4
    output_gate_type: Literal["silu", "swish"] = "silu"  # of DeltaNet's norm

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types is shorter than num_hidden_layers")
        if not any(map(self._attends, range(self.num_hidden_layers))):
            raise ValueError("by layer_types or full_attention_interval, no layer has attention")

    def layer(self, index: int) -> LayerSpec:
        mixer = self._attention() if self._attends(index) else self._delta_net()
        return LayerSpec(mixer, self.mlp(index))

    def mlp(self, index: int) -> DenseSpec | ExpertsSpec:
        return DenseSpec(size=self.intermediate_size)

    def unused_tensors(self) -> tuple[str, ...]:
        """The vision tower, and the head for multi-token prediction."""
        parts = (f"{prefix}{part}.*" for part in ("visual", "mtp") for prefix in ("", "model."))
        return *super().unused_tensors(), *parts

    def _attends(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "full_attention"
        return (index + 1) % self.full_attention_interval == 0

    def _attention(self) -> AttentionSpec:
        attention = self.attention(
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=True,
            output_gate=self.attn_output_gate,
        )
        rotary = msgspec.convert(merge_rope(self.rope_parameters, self.rope_scaling), _Rotary)
        if rotary.rope_type == "proportional":
            raise ValueError("the rope_type proportional is not supported in this family")
        share = rotary.partial_rotary_factor or self.partial_rotary_factor
        size = int(attention.head_size * share)
        if size % 2 or not size:
            raise ValueError(f"RoPE needs an even size, but partial_rotary_factor leaves it {size}")
        return msgspec.structs.replace(attention, rotary_size=size)

    def _delta_net(self) -> DeltaNetSpec:
        heads, key_heads = self.linear_num_value_heads, self.linear_num_key_heads
        if heads % key_heads:
            raise ValueError(
                f"linear_num_value_heads ({heads}) is no multiple of "
                f"linear_num_key_heads ({key_heads})"
            )
        return DeltaNetSpec(
            heads=heads,
            key_heads=key_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            conv_size=self.linear_conv_kernel_dim,
            interleaved=self.interleaved,
        )
