"""The operations that a step is made of: Triton kernels, and their references in PyTorch."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from model_runtime.kernels.operands import Activations, Elementwise, Quantized, Routing
from model_runtime.kernels.reference import attention as reference_attention
from model_runtime.kernels.reference import delta_rule as reference_delta_rule
from model_runtime.kernels.reference import encoder as reference_encoder
from model_runtime.kernels.reference import four_bit as reference_four_bit
from model_runtime.kernels.reference import pointwise as reference_pointwise
from model_runtime.kernels.reference import products as reference_products
from model_runtime.kernels.reference import sampling as reference_sampling

if TYPE_CHECKING:
    from model_runtime.kernels.reference.sparse import Masses


class Kernels(NamedTuple):
    """Each function's signature and meaning are those of its namesake in `reference` or torch."""

    quantize: Callable[..., Quantized]
    add_rms_norm: Callable[..., tuple[Activations, Tensor]]
    add_normed: Callable[..., list[Activations]]
    gated_activation: Callable[..., Activations]
    gate_heads: Callable[..., Activations]
    rope_and_store: Callable[..., Tensor]
    decode_attention: Callable[..., None]
    prefill_attention: Callable[..., None]
    delta_decode: Callable[..., None]
    delta_prefill: Callable[..., None]
    channel_product: Callable[..., Tensor]  # Triton's is for FEW_TOKENS on Hopper
    block_product: Callable[..., Tensor]
    four_bit_product: Callable[..., Tensor]
    route: Callable[..., Routing]
    experts: Callable[..., Tensor]
    cap_logits: Callable[..., None]
    mask_logits: Callable[..., None]
    sample: Callable[..., Tensor]
    encoder_attention: Callable[..., Tensor]
    add_layer_norm: Callable[..., Tensor]
    linear: Callable[..., Tensor] = F.linear
    elementwise: Elementwise = operator.call
    in_triton: bool = False
    fixed_order: bool = False  # a token's results do not depend on the rest of its step

    @property
    def on_hopper(self) -> bool:
        return self.in_triton and torch.cuda.get_device_capability() == (9, 0)


REFERENCE = Kernels(
    reference_pointwise.quantize,
    reference_pointwise.add_rms_norm,
    reference_pointwise.add_normed,
    reference_pointwise.gated_activation,
    reference_pointwise.gate_heads,
    reference_attention.rope_and_store,
    reference_attention.decode_attention,
    reference_attention.prefill_attention,
    reference_delta_rule.delta_decode,
    reference_delta_rule.delta_prefill,
    reference_products.channel_product,
    reference_products.block_product,
    reference_four_bit.four_bit_product,
    reference_products.route,
    reference_products.experts,
    reference_pointwise.cap_logits,
    reference_sampling.mask_logits,
    reference_sampling.sample,
    reference_encoder.encoder_attention,
    reference_encoder.add_layer_norm,
)


def triton_kernels() -> Kernels:
    # Imported here because Triton exists only on Linux, and the CPU path does without it.
    from model_runtime.kernels import encoder, pointwise, rope, sampling
    from model_runtime.kernels.attention import decode_attention, prefill_attention
    from model_runtime.kernels.products import (
        block_product,
        channel_product,
        experts,
        four_bit_product,
        routing,
    )
    from model_runtime.kernels.recurrent import delta_decode, delta_prefill

    return Kernels(
        pointwise.quantize,
        pointwise.add_rms_norm,
        pointwise.add_normed,
        pointwise.gated_activation,
        pointwise.gate_heads,
        rope.rope_and_store,
        decode_attention.decode_attention,
        prefill_attention.prefill_attention,
        delta_decode.delta_decode,
        delta_prefill.delta_prefill,
        channel_product.channel_product,
        block_product.block_product,
        four_bit_product.four_bit_product,
        routing.route,
        experts.experts,
        pointwise.cap_logits,
        sampling.mask_logits,
        sampling.sample,
        encoder.encoder_attention,
        encoder.add_layer_norm,
        in_triton=True,
    )


class SparseKernels(NamedTuple):
    """Likewise for `reference.sparse`. They stand apart so that dense prefill never loads them."""

    probe: Callable[..., "Masses"]
    sparse_attention: Callable[..., None]


def sparse_kernels(triton: bool) -> SparseKernels:
    if triton:
        from model_runtime.kernels.attention import probe, sparse_attention

        return SparseKernels(probe.probe, sparse_attention.sparse_attention)
    from model_runtime.kernels.reference import sparse

    return SparseKernels(sparse.probe, sparse.sparse_attention)
