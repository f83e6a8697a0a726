"""Paged attention of one chunk over the keys that an index lists, for all three patterns.

A program serves one tile of one head, or half of one if its queries would not fit in shared memory.
Every key is fetched by its own address, so a list need not come in whole blocks, and only its end
needs a mask.
"""

import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.attention.softmax_loop import (
    Running,
    begin,
    is_wide,
    is_widest,
    log2_scale,
    weigh,
)
from model_runtime.kernels.operands import FP8
from model_runtime.kernels.reference.sparse import BAND, TILE, Index
from model_runtime.step.chunks import Chunk

# Keys per iteration, warps, pipeline stages and registers. The first lets two programs share a
# multiprocessor; converting FP8 needs more registers than that leaves.
TILING = (64, 8, 3, 128)
FP8_TILING = (64, 8, 5, None)
_WIDE_TILING = (16, 8, 1, None)


@triton.jit
def _listed(
    list_ptr: tl.tensor, number: tl.tensor, end: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """The entry of each key, where an entry stands for KEYS of them. Unsigned division shifts."""
    return tl.load(list_ptr + tl.minimum(number, tl.maximum(end - 1, 0)).to(tl.uint32) // KEYS)


@triton.jit
def _attend(
    q: tl.tensor,
    running: Running,
    k_ptr: tl.tensor,  # at this KV head, like v_ptr
    v_ptr: tl.tensor,
    table_ptr: tl.tensor,
    list_ptr: tl.tensor,  # None for the tile's own keys
    first: tl.tensor,  # the position that keys are counted from; None for a list of columns
    start: tl.tensor,
    end: tl.tensor,
    scale: float,
    WHOLE_STEPS: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
) -> Running:
    """Dense attention's online softmax, over the keys that a list numbers from start to end."""
    # Entries are loaded an iteration early, into registers. Left to Triton's pipeliner, they would
    # go through shared memory, at the price of two more barriers in each iteration.
    KEYS: tl.constexpr = 1 if first is None else BAND
    sums, top, total = running
    lane = tl.arange(0, STEP)
    if list_ptr is not None:
        entry = _listed(list_ptr, start + lane, end, KEYS)
    for done in range(start, end, STEP):
        number = done + lane
        inside = lane if WHOLE_STEPS else tl.minimum(number, end - 1)  # past the end, the last key
        if list_ptr is None:
            source = first + inside
        else:
            source = entry if first is None else first - 1 - (inside & (BAND - 1)) - entry * BAND
            entry = _listed(list_ptr, number + STEP, end, KEYS)
        source = source.to(tl.uint32)
        block = tl.load(table_ptr + source // PAGE).to(tl.int64)
        at = (block * (G * PAGE * D) + source % PAGE * D)[:, None] + tl.arange(0, D)[None, :]
        scores = tl.dot(q, tl.trans(tl.load(k_ptr + at).to(q.dtype)), input_precision="ieee")
        if list_ptr is None:
            causal = number[None, :] <= tl.arange(0, q.shape[0])[:, None]
            scores = tl.where(causal, scores, -float("inf"))
        elif not WHOLE_STEPS:
            scores = tl.where((number < end)[None, :], scores, -float("inf"))
        weights, fade, top = weigh(scores, top, scale)
        total = total * fade + tl.sum(weights, 1)
        v = tl.load(v_ptr + at).to(q.dtype)
        sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
    return Running(sums, top, total)


@triton.jit(
    do_not_specialize=["lags_width", "columns_width", "tokens", "before"],
    do_not_specialize_on_alignment=["table_ptr"],
)
def _sparse(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lags_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_stride: int,
    lags_width: int,
    columns_width: int,
    tokens: int,
    before: int,
    scale: float,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    STEP: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,  # of the tile, for this program
    BAND: tl.constexpr,
) -> None:
    # A head's tiles run side by side: they walk the same lags, so each finds its keys in the L2
    # cache, where a neighbour has just left them.
    tile, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    skipped = 0 if ROWS == TILE else tl.program_id(2) * ROWS
    token = tile * TILE + skipped + tl.arange(0, ROWS)
    row, real = token.to(tl.int64)[:, None], (token < tokens)[:, None]
    column = head * D + tl.arange(0, D)[None, :]
    q = tl.load(q_ptr + row * q_stride + column, real, 0.0)
    if k_ptr.dtype.element_ty == tl.float8e4nv:
        q = q.to(tl.float16)
    running = begin(ROWS, D)
    k, v = k_ptr + head // (H // G) * PAGE * D, v_ptr + head // (H // G) * PAGE * D

    entry = (head * tl.num_programs(0) + tile).to(tl.int64)
    lagged, listed = tl.load(counts_ptr + 2 * entry), tl.load(counts_ptr + 2 * entry + 1)
    lags, columns = lags_ptr + head * lags_width, columns_ptr + entry * columns_width
    first, whole = before + tile * TILE, lagged // STEP * STEP
    own = tl.minimum(TILE, tokens - tile * TILE)
    # fmt: off
    running = _attend(
        q, running, k, v, table_ptr, None, first + skipped, -skipped, own - skipped, scale,
        False, G, D, PAGE, STEP, BAND,
    )
    running = _attend(
        q, running, k, v, table_ptr, lags, first, 0, whole, scale,
        True, G, D, PAGE, STEP, BAND,
    )
    running = _attend(
        q, running, k, v, table_ptr, lags, first, whole, lagged, scale,
        False, G, D, PAGE, STEP, BAND,
    )
    sums, _, total = _attend(
        q, running, k, v, table_ptr, columns, None, 0, listed, scale,
        False, G, D, PAGE, STEP, BAND,
    )
    # fmt: on
    tl.store(out_ptr + row * (H * D) + column, sums / total[:, None], real)


def sparse_attention(chunk: Chunk, index: Index, out: Tensor) -> None:
    q, cache = chunk.q, chunk.cache
    tokens, heads, size = q.shape
    groups, page = cache.shape[2:4]
    tiling = _WIDE_TILING if is_wide(q) else FP8_TILING if cache.dtype == FP8 else TILING
    step, warps, stages, registers = tiling
    rows = TILE // 2 if is_widest(q) else TILE
    _sparse[(triton.cdiv(tokens, TILE), heads, TILE // rows)](
        q,
        cache[0],
        cache[1],
        chunk.table,
        *index,
        out,
        q_stride=q.stride(0),
        lags_width=index.lags.stride(0),
        columns_width=index.columns.stride(1),
        tokens=tokens,
        before=chunk.start,
        scale=log2_scale(size),
        H=heads,
        G=groups,
        D=size,
        PAGE=page,
        STEP=step,
        TILE=TILE,
        ROWS=rows,
        BAND=BAND,
        num_warps=warps,
        num_stages=stages,
        maxnreg=registers,
    )
