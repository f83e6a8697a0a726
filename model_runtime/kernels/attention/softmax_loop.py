"""The loop that the attention kernels share. Softmax runs online, in base 2."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.attention.fixed_order import LANES, even_first, fold, opaque
from model_runtime.kernels.gpu import capability

_LOG2_E = tl.constexpr(math.log2(math.e))


class Running(NamedTuple):
    sums: tl.tensor  # [rows, D], of the weighted values
    top: tl.tensor  # [rows]: the largest score so far
    total: tl.tensor  # [rows], of the weights; [rows, LANES] while they are summed in fixed order


@triton.jit
def begin(ROWS: tl.constexpr, D: tl.constexpr, FIXED_ORDER: tl.constexpr = False) -> Running:
    top = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS, LANES) if FIXED_ORDER else (ROWS,), tl.float32)
    return Running(tl.zeros((ROWS, D), tl.float32), top, total)


@triton.jit
def add_weights(total: tl.tensor, fade: tl.tensor, weights: tl.tensor) -> tl.tensor:
    if len(total.shape) == 2:
        total = tl.fma(total, fade[:, None], fold(weights, LANES, 1))
    else:
        total = total * fade + tl.sum(weights, 1)
    return total


@triton.jit
def finish(running: Running) -> Running:
    """With one total for each row."""
    sums, top, total = running
    if len(total.shape) == 2:
        total = tl.sum(fold(total, 2, 1), 1)
    return Running(sums, top, total)


@triton.jit
def weigh(
    scores: tl.tensor, top: tl.tensor, scale: float, TOKENS_AXIS: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights of new scores, the factor by which earlier ones fade, and the new top."""
    new_top = tl.maximum(top, tl.max(scores, TOKENS_AXIS) * scale)
    weights = weights_of(scores, tl.expand_dims(new_top, TOKENS_AXIS), scale)
    return weights, tl.exp2(top - new_top), new_top


@triton.jit
def weights_of(scores: tl.tensor, top: tl.tensor, scale: float) -> tl.tensor:
    """The multiplication and addition are fused by name, so that they are in every kernel."""
    return tl.exp2(tl.fma(scores, scale, top * -1.0))


@triton.jit
def blocks_at(
    table_ptr: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    PAGE: tl.constexpr,
    STEP: tl.constexpr,
    oldest: tl.tensor = 0,  # the blocks before this token's are gone
) -> tl.tensor:
    """The block of each of a step's tokens, or the one block of them all."""
    position = first if STEP <= PAGE else first + tl.arange(0, STEP)
    position = tl.maximum(tl.minimum(position, end - 1), oldest)
    return tl.load(table_ptr + position.to(tl.uint32) // PAGE)


@triton.jit
def attend(
    q: tl.tensor,  # [rows, D]
    running: Running,
    k_ptr: tl.tensor,  # at this KV head, like v_ptr
    v_ptr: tl.tensor,
    table_ptr: tl.tensor,
    start: tl.tensor,  # a multiple of STEP or of PAGE
    end: tl.tensor,
    last_visible: tl.tensor,  # [rows]; None when every row sees all of start..end, in whole STEPs
    first_visible: tl.tensor,  # [rows]; None without a window
    scale: float,
    BLOCK_STRIDE: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    STEP: tl.constexpr,
) -> Running:
    sums, top, total = running
    IN_FP8: tl.constexpr = k_ptr.dtype.element_ty == tl.float8e4nv
    FIXED_ORDER: tl.constexpr = len(total.shape) == 2
    if IN_FP8:
        # Products in FP8 would lose long contexts' accuracy, and it converts fastest to float16.
        q = even_first(q.to(tl.float16)) if FIXED_ORDER else q.to(tl.float16)
    MAY_START_EARLY: tl.constexpr = FIXED_ORDER and first_visible is not None  # in a freed block
    oldest = tl.maximum(tl.min(first_visible), 0) if MAY_START_EARLY else 0
    # Block ids are loaded an iteration early, into registers, so every stage can hold KV.
    block = blocks_at(table_ptr, start, end, PAGE, STEP, oldest)
    for first in range(start, end, STEP):
        position = first + tl.arange(0, STEP)
        # Past the end, read the last token again: it gets no weight, but 0 * NaN would be NaN.
        source = position if last_visible is None else tl.minimum(position, end - 1)
        if MAY_START_EARLY:
            source = tl.maximum(source, oldest)
        page = block.to(tl.int64) * BLOCK_STRIDE
        if STEP > PAGE:
            page = page[:, None]
        at = (source & (PAGE - 1))[:, None] * D + tl.arange(0, D)[None, :]
        block = blocks_at(table_ptr, first + STEP, end, PAGE, STEP, oldest)
        k = tl.load(k_ptr + page + at).to(q.dtype)
        if IN_FP8 and FIXED_ORDER:
            k = opaque(even_first(k), q.shape[0])
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if last_visible is not None:
            scores = tl.where(position[None, :] <= last_visible[:, None], scores, -float("inf"))
        if first_visible is not None:
            scores = tl.where(position[None, :] >= first_visible[:, None], scores, -float("inf"))
        weights, fade, top = weigh(scores, top, scale)
        total = add_weights(total, fade, weights)
        v = tl.load(v_ptr + page + at).to(q.dtype)
        if IN_FP8 and FIXED_ORDER:
            v = opaque(v, q.shape[0])
        sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
    return Running(sums, top, total)


@triton.jit
def window_start(position: tl.tensor, WINDOW: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """The last multiple of ALIGNMENT up to the first token that a query at `position` sees."""
    return tl.maximum(position - WINDOW + 1, 0) // ALIGNMENT * ALIGNMENT


@triton.jit
def add_sinks(running: Running, sinks_ptr: tl.tensor, present: tl.tensor) -> Running:
    """Gives the rows that are `present` one more score each, for a value of zero."""
    sums, top, total = running
    scores = tl.load(sinks_ptr, present, -float("inf")).to(tl.float32)
    weights, fade, top = weigh(scores[:, None], top, _LOG2_E)
    return Running(sums * fade[:, None], top, tl.fma(total, fade, tl.sum(weights, 1)))


def is_wide(q: Tensor) -> bool:
    """Whether the usual tiles would not fit in shared memory."""
    return q.shape[-1] > 128 or q.dtype == torch.float32 or capability(q.device) < (8, 0)


def is_widest(q: Tensor) -> bool:
    """Whether 64 rows of queries take most of the 99 KB of shared memory that some GPUs have."""
    return q.shape[-1] * q.element_size() > 512


def common_step(q: Tensor) -> int:
    """Tokens of KV in an iteration that fit beside 64 rows of queries, and so in every kernel."""
    return 16 if is_widest(q) else 32 if is_wide(q) else 64


def log2_scale(head_size: int) -> float:
    return math.log2(math.e) / math.sqrt(head_size)
