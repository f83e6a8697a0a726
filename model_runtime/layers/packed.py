"""Matrices in the layout that the CPU multiplies fastest."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

_USUAL_ROWS = 32  # a hint: any number works


class PackedWeight:
    """A float32 matrix on the CPU, in the layout that oneDNN multiplies by.

    A plain product lays the matrix out anew in each call, which for a few rows is a quarter of its
    time.
    """

    def __init__(self, weight: Tensor) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._packed, bias, "none", [], "")
        return product


def suits_large_steps() -> bool:
    """With AVX2 alone, the plain product of a thousand tokens takes a sixth less time."""
    return torch.backends.cpu.get_cpu_capability() != "AVX2"


def can_pack(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and _onednn_works()


@cache
def _onednn_works() -> bool:
    """Where OpenMP gives fewer threads than were asked for, oneDNN leaves their shares undone."""
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    x, weight = torch.rand(2, 512, 512, generator=torch.Generator().manual_seed(0))
    return torch.allclose(PackedWeight(weight)(x), F.linear(x, weight), rtol=1e-4)
