"""What the kernels of the gated delta rule share. The names are those of its reference."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.operands import L2_EPS, DeltaWeights

_L2_EPS = tl.constexpr(L2_EPS)


def layout(qkv: Tensor, weights: DeltaWeights, records: Tensor) -> dict[str, Any]:
    """The constants by which a kernel finds a head's operands and its record."""
    spec = weights.spec
    return {
        "H": len(weights.rates),
        "G": weights.key_heads,
        "K": spec.key_size,
        "V": spec.value_size,
        "SLOT_STRIDE": records.stride(0),
        "AT": spec.record(qkv.itemsize),
    }


@triton.jit
def record_of(
    records_ptr: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    return records_ptr + slot.to(tl.int64) * SLOT_STRIDE + head * SIZE


@triton.jit
def in_dtype_of(pointer: tl.tensor, like_ptr: tl.tensor) -> tl.tensor:
    """For the parts of a record that are in the model's dtype."""
    return pointer.to(tl.pointer_type(like_ptr.dtype.element_ty))


@triton.jit
def open_gates(
    b: tl.tensor, a: tl.tensor, rate: tl.tensor, bias: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Beta, and the logarithm of the decay."""
    a = a.to(tl.float32) + bias
    # A head with a long memory has a small softplus, of which log(1 + small) keeps few digits.
    small = tl.exp(-tl.abs(a))
    series = small * (1 - small * (0.5 - small / 3))
    softplus = tl.maximum(a, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))
    return tl.sigmoid(b.to(tl.float32)), -rate * softplus


@triton.jit
def to_unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _L2_EPS)
