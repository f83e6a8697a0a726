"""FP8 with a scale for each output channel of the weights, and for each token."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from model_runtime.kernels import Kernels
from model_runtime.kernels.operands import FEW_TOKENS, PER_TOKEN, Activations, Quantized, Scales
from model_runtime.kernels.reference.pointwise import quantize
from model_runtime.weights.declared import Stored, Weight
from model_runtime.weights.formats.plain import widen


class ChannelFp8:
    rounding = PER_TOKEN

    def alignment(self, device: torch.device) -> int:
        return 16 if device.type == "cuda" else 1  # cuBLAS requires it

    def assemble(
        self, weight: Weight, parts: Iterable[Stored], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        values, scales = zip(*map(_by_channel, parts), strict=True)
        return weight.join(values), weight.join(scales)

    def multiply(
        self,
        kernels: Kernels,
        x: Activations,
        weight: Tensor,
        scales: Scales | None,
        bias: Tensor | None,
    ) -> Tensor:
        assert isinstance(scales, Tensor)
        x = x if isinstance(x, Quantized) else kernels.quantize(x)
        if not weight.is_cuda:  # in float32: for judging quality, not for speed
            return kernels.channel_product(x, weight, scales, bias)
        # Few tokens have a kernel of their own, which sums in another order than cuBLAS.
        is_few = x.values.shape[0] <= FEW_TOKENS and not kernels.fixed_order
        if is_few and kernels.in_triton and _is_hopper(weight.device):
            return kernels.channel_product(x, weight, scales, bias)
        if not _has_row_scales(weight.device):
            return scale_afterwards(x, weight, scales, bias)
        return torch._scaled_mm(
            x.values, weight.T, x.scales, scales.T, bias, out_dtype=x.dtype, use_fast_accum=True
        )


def _by_channel(stored: Stored) -> tuple[Tensor, Tensor]:
    if stored.scales is None or stored.per_block or stored.grouping:
        return quantize(widen(stored))[:2]
    return stored.values, stored.scales


@cache
def _is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


@cache
def _has_row_scales(device: torch.device) -> bool:
    """Before 2.12, torch launches Ada's kernel for them on the default stream, whichever is
    current. A CUDA graph then misses the product, or the GPU hangs."""
    return torch.cuda.get_device_capability(device) != (8, 9) or torch.__version__ >= "2.12"


def scale_afterwards(x: Quantized, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Through cuBLAS, with a scale of one. bfloat16 has the range for the unscaled product."""
    one = scales.new_ones(())
    product = torch._scaled_mm(x.values, weight.T, one, one, out_dtype=x.dtype, use_fast_accum=True)
    product.mul_(x.scales).mul_(scales.T)
    return product if bias is None else product.add_(bias)
