"""FP8 with a scale for each block of 128 x 128 weights, and for each 128 values of a token.

A rank whose share starts or ends inside a block keeps that whole block, with zeros for the rest.
So the checkpoint's own scales hold at every TP size.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from model_runtime.kernels import Kernels
from model_runtime.kernels.operands import FP8, FP8_MAX, PER_BLOCK, Activations, Quantized, Scales
from model_runtime.kernels.reference.pointwise import spread
from model_runtime.weights.declared import Stored, Weight
from model_runtime.weights.formats.plain import widen
from model_specs.formats.quantization import BLOCK


def quantize_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The values and scales for matrices [..., rows, columns]."""
    rows, columns = weight.shape[-2:]
    padded = F.pad(weight.abs(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.reshape(*weight.shape[:-2], -(-rows // BLOCK), BLOCK, -1, BLOCK)
    scales = blocks.amax((-3, -1)).float().clamp(min=1e-12) / FP8_MAX
    return (weight / spread(spread(scales, rows, -2), columns)).to(FP8), scales


class BlockFp8:
    rounding = PER_BLOCK

    def alignment(self, device: torch.device) -> int:
        return BLOCK

    def assemble(
        self, weight: Weight, parts: Iterable[Stored], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        kept = (x[:2] if x.per_block else quantize_blocks(widen(x)) for x in parts)
        values, scales = zip(*kept, strict=True)
        return weight.join(values), weight.join(scales)

    def multiply(
        self,
        kernels: Kernels,
        x: Activations,
        weight: Tensor,
        scales: Scales | None,
        bias: Tensor | None,
    ) -> Tensor:
        x = x if isinstance(x, Quantized) else kernels.quantize(x, PER_BLOCK)
        product = kernels.block_product(x, weight, scales)
        return product if bias is None else product.add_(bias)
