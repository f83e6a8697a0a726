"""Decode's loop over FP8 KV, in few instructions: with so few bytes to read, it waits for those.

Its products are transposed: a tensor core takes 8 columns but 16 rows, and the heads are few. V is
transposed on its way from shared memory, which the hardware does only for 16-bit values. So it is
read in pairs of dimensions, and the even and odd ones are summed apart.
"""

import triton
import triton.language as tl

from model_runtime.kernels.attention.fixed_order import LANES, fold
from model_runtime.kernels.attention.softmax_loop import Running, blocks_at, weigh, weights_of
from model_runtime.kernels.gpu import INTERPRETED


@triton.jit
def attend_fp8(
    q: tl.tensor,
    running: Running,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    table_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    first_visible: tl.tensor,  # None without a window
    scale: float,
    BLOCK_STRIDE: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    STEP: tl.constexpr,  # at most PAGE
) -> Running:
    sums, top, total = running
    even, odd = sums.reshape(q.shape[0], D // 2, 2).split()
    q, even, odd = q.to(tl.float16).T, even.T, odd.T  # heads are columns from here on
    pairs_ptr, lane = v_ptr.to(tl.pointer_type(tl.uint16)), tl.arange(0, STEP)
    k_tile = lane[:, None] * D + tl.arange(0, D)[None, :]
    pairs_tile = lane[None, :] * (D // 2) + tl.arange(0, D // 2)[:, None]
    totals = tl.where(lane[:, None] == 0, total[None, :], 0.0)  # added up once, at the end
    block = blocks_at(table_ptr, start, end, PAGE, STEP)
    for first in range(start, end, STEP):
        inside = lane < end - first
        if first_visible is not None:
            inside &= lane >= first_visible - first
        at = block.to(tl.int64) * (BLOCK_STRIDE // 2)
        if STEP < PAGE:
            at += first % PAGE * (D // 2)
        block = blocks_at(table_ptr, first + STEP, end, PAGE, STEP)
        k = tl.load(k_ptr + 2 * at + k_tile).to(tl.float16)
        low, high = _unpack(tl.load(pairs_ptr + at + pairs_tile, inside[None, :], 0))
        scores = tl.where(inside[:, None], tl.dot(k, q), -float("inf"))
        weights, fade, top = weigh(scores, top, scale, 0)
        totals = totals * fade[None, :] + weights
        even = tl.dot(low, weights.to(tl.float16), even * fade[None, :])
        odd = tl.dot(high, weights.to(tl.float16), odd * fade[None, :])
    return Running(tl.interleave(even.T, odd.T), top, tl.sum(totals, 0))


@triton.jit
def attend_fp8_in_fixed_order(
    q: tl.tensor,
    running: Running,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    table_ptr: tl.tensor,
    start: tl.tensor,  # a multiple of STEP
    end: tl.tensor,
    first_visible: tl.tensor,
    scale: float,
    BLOCK_STRIDE: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    STEP: tl.constexpr,  # from 32 to twice PAGE
) -> Running:
    """A step is as long as prefill's, so it is read in halves, each of which lies in one block."""
    HALF: tl.constexpr = STEP // 2
    sums, top, total = running
    even, odd = sums.reshape(q.shape[0], D // 2, 2).split()
    q_even, q_odd = q.to(tl.float16).reshape(q.shape[0], D // 2, 2).split()
    q, even, odd, total = (q_even.T, q_odd.T), even.T, odd.T, total.T
    oldest = 0 if first_visible is None else tl.maximum(first_visible, 0)
    block = blocks_at(table_ptr, start, end, PAGE, HALF, oldest)
    next_block = blocks_at(table_ptr, start + HALF, end, PAGE, HALF, oldest)
    for first in range(start, end, STEP):
        scores, low, high = _read_half(
            q, k_ptr, v_ptr, block, first, end, first_visible, BLOCK_STRIDE, PAGE, HALF
        )
        next_scores, next_low, next_high = _read_half(
            q, k_ptr, v_ptr, next_block, first + HALF, end, first_visible, BLOCK_STRIDE, PAGE, HALF
        )
        block = blocks_at(table_ptr, first + STEP, end, PAGE, HALF, oldest)
        next_block = blocks_at(table_ptr, first + STEP + HALF, end, PAGE, HALF, oldest)
        _, fade, top = weigh(tl.maximum(scores, next_scores), top, scale, 0)
        weights = weights_of(scores, top[None, :], scale)
        next_weights = weights_of(next_scores, top[None, :], scale)
        total = tl.fma(total, fade[None, :], fold(weights + next_weights, LANES, 0))
        weights, next_weights = weights.to(tl.float16), next_weights.to(tl.float16)
        even = tl.dot(next_low, next_weights, tl.dot(low, weights, even * fade[None, :]))
        odd = tl.dot(next_high, next_weights, tl.dot(high, weights, odd * fade[None, :]))
    return Running(tl.interleave(even.T, odd.T), top, total.T)


@triton.jit
def _read_half(
    q: tl.tuple,  # its even and its odd dimensions, each [D / 2, heads]
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    block: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    first_visible: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scores [HALF, heads], and V's even and odd dimensions, each [D / 2, HALF]."""
    PAIRS: tl.constexpr = q[0].shape[0]
    lane, pair = tl.arange(0, HALF), tl.arange(0, PAIRS)
    inside = lane < end - first
    if first_visible is not None:
        inside &= lane >= first_visible - first
    at = block.to(tl.int64) * (BLOCK_STRIDE // 2)
    if HALF < PAGE:
        at += first % PAGE * PAIRS
    k_ptr, v_ptr = k_ptr.to(tl.pointer_type(tl.uint16)), v_ptr.to(tl.pointer_type(tl.uint16))
    k_even, k_odd = _unpack(tl.load(k_ptr + at + (lane[:, None] * PAIRS + pair[None, :])))
    values = tl.load(v_ptr + at + (lane[None, :] * PAIRS + pair[:, None]), inside[None, :], 0)
    low, high = _unpack(values)
    scores = tl.dot(k_odd, q[1], tl.dot(k_even, q[0]))
    return tl.where(inside[:, None], scores, -float("inf")), low, high


@triton.jit
def _unpack(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The FP8 values in the low and in the high bytes, as float16."""
    if INTERPRETED:
        low = pairs.to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
        high = (pairs >> 8).to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # the same for two pairs in three instructions, where the compiler takes ten
        low, high = tl.inline_asm_elementwise(
            """{ .reg .b32 sorted; .reg .b16 lows, highs;
            prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {lows, highs}, sorted;
            cvt.rn.f16x2.e4m3x2 $0, lows; cvt.rn.f16x2.e4m3x2 $1, highs; }""",
            constraints="=r,=r,r",
            args=[pairs],
            dtype=(tl.float16, tl.float16),
            is_pure=True,
            pack=2,
        )
    return low, high
