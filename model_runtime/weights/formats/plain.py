"""Weights in the model's dtype. Those that are stored in FP8 or in 4 bits are widened."""

from collections.abc import Iterable

import torch
from torch import Tensor

from model_runtime.kernels import Kernels
from model_runtime.kernels.operands import Activations, Scales
from model_runtime.kernels.reference.four_bit import float_values
from model_runtime.kernels.reference.pointwise import dequantize
from model_runtime.weights.declared import Stored, Weight


def widen(stored: Stored) -> Tensor:
    values, scales, _, grouping = stored
    if scales is None:
        return values
    if grouping is None:
        return dequantize(values, scales)
    groups = grouping.groups.to(values.device)
    if grouping.zeros is not None:
        return values.float().sub_(grouping.zeros[..., groups]).mul_(scales[..., groups])
    assert grouping.row_scales is not None
    return float_values(values).mul_((scales * grouping.row_scales)[..., groups])


class Plain:
    rounding = None

    def alignment(self, device: torch.device) -> int:
        return 1

    def assemble(
        self, weight: Weight, parts: Iterable[Stored], dtype: torch.dtype
    ) -> tuple[Tensor, None]:
        return weight.join([widen(part).to(dtype) for part in parts]), None

    def multiply(
        self,
        kernels: Kernels,
        x: Activations,
        weight: Tensor,
        scales: Scales | None,
        bias: Tensor | None,
    ) -> Tensor:
        assert isinstance(x, Tensor)
        return kernels.linear(x, weight, bias)


PLAIN = Plain()
