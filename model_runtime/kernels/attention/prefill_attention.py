"""Causal attention of prefill chunks.

A tile's rows are some tokens times the query heads of one KV head, so K and V are read once. They
come from the paged cache, or from a flat copy of it, which Hopper's tensor copy engine can fetch
and which needs no converting from FP8.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from model_runtime.kernels.attention.fixed_order import even_first
from model_runtime.kernels.attention.softmax_loop import (
    Running,
    add_sinks,
    add_weights,
    attend,
    begin,
    blocks_at,
    common_step,
    finish,
    is_wide,
    is_widest,
    log2_scale,
    weigh,
    window_start,
)
from model_runtime.kernels.operands import FLAT_PIECE, FP8, Flat, Pages

# Tokens of KV per iteration, warps, pipeline stages, rows per tile, and registers. Each leaves room
# for two programs or more on a multiprocessor, so that one computes while another starts.
TILING = (32, 4, 3, 64, None)
FP8_TILING = (64, 4, 3, 64, None)
FLAT_TILING = (FLAT_PIECE, 8, 2, 128, 128)
_WIDE_TILING = (32, 4, 2, 64, None)
_WIDEST_TILING = (16, 4, 1, 64, None)
_LARGEST_TILING = (32, 4, 2, 16, None)  # for heads of 512, whose sums fill the registers
_FLAT_TILINGS = {  # for some head sizes; the wide ones leave no room for decode attention
    64: (FLAT_PIECE, 4, 2, 64, None),
    256: (FLAT_PIECE, 8, 2, 128, None),
    512: (FLAT_PIECE, 4, 1, 64, None),
}
# The most dimensions of V that a program over a flat copy sums. A head of 512 takes two programs,
# which both compute its scores: the sums of a tensor core's 64 rows would not fit in registers.
_MOST_VALUES = 256


@triton.jit(do_not_specialize_on_alignment=["lengths_ptr", "starts_ptr"])
def _flatten(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    flat_starts_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [tokens, 2 (K, V), G, D]
    G: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PIECE: tl.constexpr,
    WINDOW: tl.constexpr,
    FIXED_FP8: tl.constexpr,  # FP8 KV is summed in fixed order
) -> None:
    piece, group = tl.program_id(0) // G, tl.program_id(0) % G
    sequence, lane = tl.load(owners_ptr + piece), tl.arange(0, PIECE)
    first, end = (
        piece * PIECE - tl.load(flat_starts_ptr + sequence),
        tl.load(lengths_ptr + sequence),
    )
    inside = (first + lane < end)[:, None]  # the rest is zeros, which attention may weigh by 0
    if WINDOW is not None:  # the blocks before the first query's window are gone
        count = tl.load(query_starts_ptr + sequence + 1) - tl.load(query_starts_ptr + sequence)
        oldest = window_start(end - count, WINDOW, 1)
        if first + PIECE <= oldest:
            return
        inside &= (first + lane >= oldest)[:, None]
    block = blocks_at(blocks_ptr + tl.load(starts_ptr + sequence), first, end, PAGE, PIECE)
    dim = tl.arange(0, D)[None, :]
    at = (((block.to(tl.int64) * (BLOCK_STRIDE // (PAGE * D)) + group) * PAGE + lane % PAGE) * D)[
        :, None
    ] + dim
    out = out_ptr + (((piece * PIECE + lane).to(tl.int64) * 2 * G + group) * D)[:, None] + dim
    k = tl.load(k_ptr + at, inside, 0.0).to(out_ptr.dtype.element_ty)
    tl.store(out, even_first(k) if FIXED_FP8 else k)
    tl.store(out + G * D, tl.load(v_ptr + at, inside, 0.0).to(out_ptr.dtype.element_ty))


@triton.jit
def _attend_flat(
    q: tl.tensor,  # as many dimensions as a tile of `flat` has
    q_rest: tl.tensor,  # as many again, or None
    running: Running,
    flat: tl.tensor_descriptor,
    corner: tl.tuple,  # the sequence's first row, and the columns of K and of V
    start: tl.tensor,
    end: tl.tensor,
    last_visible: tl.tensor,
    first_visible: tl.tensor,
    scale: float,
) -> Running:
    """`attend`, over the flat copy."""
    STEP: tl.constexpr = flat.block_shape[0]
    sums, top, total = running
    row, k_column, v_column = corner
    lane = tl.arange(0, STEP)[None, :]
    for first in range(start, end, STEP):
        scores = tl.dot(q, flat.load([row + first, k_column]).T)
        if q_rest is not None:
            scores = tl.dot(q_rest, flat.load([row + first, k_column + q.shape[1]]).T, scores)
        if last_visible is not None:
            scores = tl.where(lane <= (last_visible - first)[:, None], scores, -float("inf"))
        if first_visible is not None:
            scores = tl.where(lane >= (first_visible - first)[:, None], scores, -float("inf"))
        weights, fade, top = weigh(scores, top, scale)
        total = add_weights(total, fade, weights)
        v = flat.load([row + first, v_column])
        sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None])
    return Running(sums, top, total)


@triton.jit(
    do_not_specialize=["sequences"], do_not_specialize_on_alignment=["lengths_ptr", "starts_ptr"]
)
def _prefill(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    flat: tl.tensor_descriptor,  # None to read the cache, like the next
    flat_starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sinks_ptr: tl.tensor,  # [H]; None without sinks
    reach_ptr: tl.tensor,  # [T]; None if no token sees a later one
    q_stride: int,
    sequences: int,
    scale: float,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    VALUES: tl.constexpr,  # the dimensions of V that a program sums
    FIXED_ORDER: tl.constexpr,
) -> None:
    # Sequence s owns the tiles from query_starts[s] // TOKENS + s on. The last tiles see the most,
    # so they start first.
    TOKENS: tl.constexpr = ROWS // (H // G)
    PARTS: tl.constexpr = D // VALUES
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // (G * PARTS)
    group, part = tl.program_id(0) // PARTS % G, tl.program_id(0) % PARTS * VALUES
    sequence = -1
    for base in range(0, sequences, 256):
        s = base + tl.arange(0, 256)
        first_tiles = tl.load(query_starts_ptr + s, s < sequences, 0) // TOKENS + s
        sequence += tl.sum(((first_tiles <= tile) & (s < sequences)).to(tl.int32))
    query_start = tl.load(query_starts_ptr + sequence)
    count = tl.load(query_starts_ptr + sequence + 1) - query_start
    offset = (tile - query_start // TOKENS - sequence) * TOKENS
    before = tl.load(lengths_ptr + sequence) - count
    start = tl.load((starts_ptr if flat is None else flat_starts_ptr) + sequence)
    if offset >= count:
        return

    row = tl.arange(0, ROWS)
    token, head = offset + row // (H // G), group * (H // G) + row % (H // G)
    real = ((row < TOKENS * (H // G)) & (token < count))[:, None]
    q_row = (query_start + token).to(tl.int64)[:, None]
    column = head[:, None] * D + tl.arange(0, VALUES)[None, :]
    q = tl.load(q_ptr + q_row * q_stride + column, real, 0.0)

    diagonal = (before + offset) // STEP * STEP
    end, last = before + tl.minimum(offset + TOKENS, count), before + token
    inner, first = 0, None  # from `inner` to the diagonal, every row sees every token
    if WINDOW is not None:
        ALIGNMENT: tl.constexpr = STEP if FIXED_ORDER or flat is not None else min(STEP, PAGE)
        edge = window_start(before + offset, WINDOW, ALIGNMENT)
        diagonal, first = tl.maximum(diagonal, edge), last - WINDOW + 1
        inner = tl.minimum(tl.cdiv(tl.maximum(end - WINDOW, 0), STEP) * STEP, diagonal)
    if reach_ptr is not None:
        last = tl.load(reach_ptr + query_start + tl.minimum(token, end - before - 1))
        end = tl.max(last) + 1
    running = begin(ROWS, VALUES, FIXED_ORDER)
    if flat is None:
        k, v, table = k_ptr + group * PAGE * D, v_ptr + group * PAGE * D, blocks_ptr + start
        if WINDOW is not None:
            running = attend(
                q,
                running,
                k,
                v,
                table,
                edge,
                inner,
                tl.minimum(last, inner - 1),
                first,
                scale,
                BLOCK_STRIDE,
                D,
                PAGE,
                STEP,
            )
        running = attend(
            q, running, k, v, table, inner, diagonal, None, None, scale, BLOCK_STRIDE, D, PAGE, STEP
        )
        running = attend(
            q, running, k, v, table, diagonal, end, last, first, scale, BLOCK_STRIDE, D, PAGE, STEP
        )
    else:
        rest, at = None, (start, group * D, (G + group) * D + part)
        if PARTS > 1:
            rest = tl.load(q_ptr + q_row * q_stride + column + VALUES, real, 0.0).to(flat.dtype)
        if FIXED_ORDER and k_ptr.dtype.element_ty == tl.float8e4nv:
            q = (q if PARTS > 1 else even_first(q)).to(tl.float16)
        if WINDOW is not None:
            running = _attend_flat(q, rest, running, flat, at, edge, inner, None, first, scale)
        running = _attend_flat(q, rest, running, flat, at, inner, diagonal, None, None, scale)
        running = _attend_flat(q, rest, running, flat, at, diagonal, end, last, first, scale)
    running = finish(running)
    if sinks_ptr is not None:
        running = add_sinks(running, sinks_ptr + head, row < ROWS)
    sums, _, total = running
    tl.store(out_ptr + q_row * (H * D) + column + part, sums / total[:, None], real)


def prefill_attention(
    q: Tensor,
    cache: Tensor,
    pages: Pages,
    query_starts: Tensor,
    out: Tensor,
    flat: Flat | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    reach: Tensor | None = None,
    fixed_order: bool = False,
) -> None:
    tokens, heads, size = q.shape
    groups, page = cache.shape[2:4]
    sequences = len(pages.lengths)
    step, warps, stages, rows, registers = _tiling(q, cache, flat is not None)
    if fixed_order:
        step, stages = common_step(q), min(stages, 2)
    copy, values = None, size
    if flat is not None:
        pieces, values = len(flat.owners), min(size, _MOST_VALUES)
        fixed_fp8 = fixed_order and cache.dtype == FP8  # which the other kernels take as float16
        dtype = torch.float16 if fixed_fp8 else q.dtype
        kv = q.new_empty(pieces * FLAT_PIECE, 2 * groups * size, dtype=dtype)
        _flatten[(pieces * groups,)](
            cache[0],
            cache[1],
            *pages,
            *flat,
            query_starts,
            kv,
            groups,
            size,
            page,
            cache.stride(1),
            FLAT_PIECE,
            window,
            fixed_fp8,
            num_warps=max(4, size // 32),
        )
        copy = TensorDescriptor.from_tensor(kv, [step, values])
    rows = max(rows, triton.next_power_of_2(heads // groups))
    tiles = tokens // (rows // (heads // groups)) + sequences
    _prefill[(tiles * groups * size // values,)](
        q,
        cache[0],
        cache[1],
        *pages,
        query_starts,
        copy,
        flat and flat.starts,
        out,
        sinks,
        reach,
        q_stride=q.stride(0),
        sequences=sequences,
        scale=log2_scale(size),
        H=heads,
        G=groups,
        D=size,
        PAGE=page,
        BLOCK_STRIDE=cache.stride(1),
        WINDOW=window,
        STEP=step,
        ROWS=rows,
        VALUES=values,
        FIXED_ORDER=fixed_order,
        num_warps=warps,
        num_stages=stages,
        maxnreg=registers,
    )


def _tiling(q: Tensor, cache: Tensor, flat: bool) -> tuple[int, int, int, int, int | None]:
    if flat:
        return _FLAT_TILINGS.get(q.shape[2], FLAT_TILING)
    if q.shape[2] > 256:
        return _LARGEST_TILING
    if is_wide(q):
        return _WIDEST_TILING if is_widest(q) else _WIDE_TILING
    return FP8_TILING if cache.dtype == FP8 else TILING
