"""The order of sums in which all the attention kernels agree to the bit, for `--reproducible`.

A query takes its keys in steps of one length, which start at multiples of that length, from the
first to the last. A step that it cannot see changes nothing. Within a step:

- A tensor core adds 16 neighbouring terms at a time to its running sum, however a tile is shaped or
  turned. Scores from FP8 keys take the even dimensions first, which is how decode reads fastest.
- The weights go into `LANES` sums, by their positions, and those are added up at the end. In either
  orientation, one thread holds all the weights of such a sum.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from model_runtime.kernels.gpu import INTERPRETED

LANES = tl.constexpr(8)


@triton.jit
def fold(x: tl.tensor, SIZE: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """Adds a matrix's halves until SIZE are left. A longer sum's order is up to the compiler."""
    for _ in tl.static_range(6):
        if x.shape[AXIS] > SIZE:
            if AXIS == 0:
                x = tl.sum(x.reshape(2, x.shape[0] // 2, x.shape[1]), 0)
            else:
                x = tl.sum(x.reshape(x.shape[0], 2, x.shape[1] // 2), 1)
    return x


@triton.jit
def even_first(x: tl.tensor) -> tl.tensor:
    """Queries or FP8 keys [any, D], with their dimensions in the order in which scores are summed.

    Decode has no special way to read the narrowest and the widest heads, so they stay as they are.
    """
    D: tl.constexpr = x.shape[1]
    if D >= 32 and D <= 256:
        x = x.reshape(x.shape[0], D // 2, 2).permute(0, 2, 1).reshape(x.shape[0], D)
    return x


@triton.jit
def opaque(x: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """No instruction, but it hides from Triton that float16 values were loaded as FP8. It would
    give each thread twice as many neighbours then, and a tensor core 16 that lie apart.

    From Hopper to capability 10, a tile of 64 ROWS takes them from shared memory, in order.
    """
    if not INTERPRETED and (ROWS < 64 or not cuda_capability_geq(9) or cuda_capability_geq(12)):
        x = tl.inline_asm_elementwise("", "=r,0", [x], tl.float16, False, 2)
    return x
