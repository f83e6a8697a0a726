"""Hopper's programmatic dependent launch: a kernel starts before the one ahead of it has ended.

In a step of few tokens, kernels are so short that the gaps between them count. One that is
launched with `launch_pdl` may only `prefetch` before `take_turn`, and neither read nor write.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from model_runtime.kernels.gpu import HOPPER, INTERPRETED, capability
from model_runtime.kernels.operands import FEW_TOKENS


def starts_early(x: Tensor) -> bool:
    """Whether a kernel on these tokens should."""
    return x.shape[0] <= FEW_TOKENS and capability(x.device) == HOPPER


@triton.jit
def take_turn(EARLY: tl.constexpr) -> None:
    """Waits for all that earlier kernels write, and only then lets the next one start.

    So a product never starts beside the product before it, around whose programs its own would be
    placed unevenly.
    """
    if EARLY and not INTERPRETED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, size: tl.tensor) -> None:
    """Asks for `size` bytes at each pointer to be put in the L2 cache. Both are multiples of 16."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;",
            constraints="=r,l,r",
            args=[pointers, size],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
