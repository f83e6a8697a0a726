"""Paged attention of each sequence's last token.

A program serves one KV head and all the query heads that share it, so K and V are read once.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.attention.overlap import overlap
from model_runtime.kernels.attention.softmax_loop import (
    Running,
    add_sinks,
    attend,
    begin,
    blocks_at,
    is_wide,
    is_widest,
    log2_scale,
    weigh,
    window_start,
)
from model_runtime.kernels.gpu import INTERPRETED
from model_runtime.kernels.operands import FP8, TILE_ROWS, Pages, Tiles

# Tokens of KV per iteration, warps, pipeline stages, and the programs that fit on a multiprocessor
# beside one of prefill attention.
TILING = (64, 4, 2, 2)
FP8_TILING = (32, 1, 4, 4)
_WIDEST_TILING = (16, 4, 1, 2)
_TILINGS = {64: (64, 2, 2, 4), 512: (16, 4, 2, 2)}  # for some head sizes, in 16 bits
_FP8_TILINGS = {256: (32, 2, 2, 2), 512: (32, 2, 2, 2)}


@triton.jit
def _attend_fp8(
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
    """`attend`, in few instructions: with so few bytes to read, they are what it waits for.

    Its products are transposed: a tensor core takes 8 columns but 16 rows, and the heads are few.
    V is transposed on its way from shared memory, which the hardware does only for 16-bit values.
    So it is read in pairs of dimensions, and the even and odd ones are summed apart.
    """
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


@triton.jit(do_not_specialize=["tiles"])
def _common_part(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    common_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [S, H, D] in float32
    weight_ptr: tl.tensor,  # [S, H]
    tiles: int,
    q_stride: int,
    scale: float,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A tile's sequences attend together to what they have in common."""
    group, row = tl.program_id(0) % G, tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    head, dim = group * (H // G) + row % (H // G), tl.arange(0, D)[None, :]
    k, v = k_ptr + group * PAGE * D, v_ptr + group * PAGE * D
    for tile in range(tl.program_id(0) // G, tiles, tl.num_programs(0) // G):
        first, count = tl.load(tiles_ptr + 2 * tile), tl.load(tiles_ptr + 2 * tile + 1)
        if count > 0:
            real, sequence = row < count * (H // G), (first + row // (H // G)).to(tl.int64)
            q = tl.load(q_ptr + (sequence * q_stride + head * D)[:, None] + dim, real[:, None], 0.0)
            table, end = blocks_ptr + tl.load(starts_ptr + first), tl.load(common_ptr + first)
            last = tl.zeros((ROWS,), tl.int32) + end - 1
            sums, top, total = attend(
                q,
                begin(ROWS, D),
                k,
                v,
                table,
                0,
                end,
                last,
                None,
                scale,
                BLOCK_STRIDE,
                D,
                PAGE,
                STEP,
            )
            part = sequence * H + head
            tl.store(out_ptr + part[:, None] * D + dim, sums / total[:, None], real[:, None])
            tl.store(weight_ptr + part, top + tl.log2(total), real)


@triton.jit(do_not_specialize=["pairs", "splits"])
def _decode(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [S, H, splits, D]
    weight_ptr: tl.tensor,  # [S, H, splits]: log2 of each part's weight; None for one part
    common_ptr: tl.tensor,  # this and the next two are _common_part's; None without tiles
    common_out_ptr: tl.tensor,
    common_weight_ptr: tl.tensor,
    counter_ptr: tl.tensor,  # of the units taken; None if each program does the one of its number
    sinks_ptr: tl.tensor,  # [H]; None without sinks
    q_stride: int,
    pairs: int,  # of a sequence and a KV head, each with `splits` units of work
    splits: int,
    scale: float,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    unit = tl.program_id(0) if counter_ptr is None else tl.atomic_add(counter_ptr, 1, sem="relaxed")
    while unit < pairs * splits:
        split, sequence, group = unit // pairs, (unit % pairs // G).to(tl.int64), unit % G
        length = tl.load(lengths_ptr + sequence)
        common = 0 if common_ptr is None else tl.multiple_of(tl.load(common_ptr + sequence), PAGE)
        base, oldest = common, None
        if WINDOW is not None:  # a row in a tile has not outgrown it
            base += window_start(length - 1, WINDOW, min(STEP, PAGE))
            oldest = length - WINDOW
        span = tl.cdiv(length - base, splits * STEP) * STEP
        start = base + split * span
        end = tl.minimum(length, start + span)

        real = tl.arange(0, ROWS) < H // G
        head = group * (H // G) + tl.arange(0, ROWS)
        dim = tl.arange(0, D)[None, :]
        q = tl.load(q_ptr + sequence * q_stride + head[:, None] * D + dim, real[:, None], 0.0)
        sums, top, total = begin(ROWS, D)
        if common_ptr is not None:  # the first part goes on from the common one
            resumed = tl.arange(0, ROWS) < tl.where((split == 0) & (common > 0), H // G, 0)
            sums = tl.load(
                common_out_ptr + (sequence * H + head)[:, None] * D + dim, resumed[:, None], 0.0
            )
            top = tl.load(common_weight_ptr + sequence * H + head, resumed, -1e30)
            total = resumed.to(tl.float32)
        k, v = k_ptr + group * PAGE * D, v_ptr + group * PAGE * D
        table = blocks_ptr + tl.load(starts_ptr + sequence)
        running = Running(sums, top, total)
        if k_ptr.dtype.element_ty == tl.float8e4nv:
            running = _attend_fp8(
                q, running, k, v, table, start, end, oldest, scale, BLOCK_STRIDE, D, PAGE, STEP
            )
        else:
            last = tl.zeros((ROWS,), tl.int32) + end - 1
            first = None if WINDOW is None else tl.zeros((ROWS,), tl.int32) + oldest
            running = attend(
                q, running, k, v, table, start, end, last, first, scale, BLOCK_STRIDE, D, PAGE, STEP
            )
        if sinks_ptr is not None:
            in_first_part = tl.arange(0, ROWS) < tl.where(split == 0, H // G, 0)
            running = add_sinks(running, sinks_ptr + head, in_first_part)
        sums, top, total = running

        total = tl.maximum(total, 1e-30)  # an empty part gives zeros, with no weight
        part = (sequence * H + head) * splits + split
        tl.store(out_ptr + part[:, None] * D + dim, sums / total[:, None], real[:, None])
        if weight_ptr is not None:
            tl.store(weight_ptr + part, top + tl.log2(total), real)
        # A constant lets the compiler drop the loop.
        unit = 2**31 - 1 if counter_ptr is None else tl.atomic_add(counter_ptr, 1, sem="relaxed")


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts_ptr: tl.tensor, weight_ptr: tl.tensor, out_ptr: tl.tensor, splits: int, D: tl.constexpr
) -> None:
    head = tl.program_id(0).to(tl.int64)
    split, dim = tl.arange(0, 32), tl.arange(0, D)
    part, real = head * splits + split, split < splits
    log_weights = tl.load(weight_ptr + part, real, -float("inf"))
    weights = tl.exp2(log_weights - tl.max(log_weights))
    parts = tl.load(parts_ptr + part[:, None] * D + dim[None, :], real[:, None], 0.0)
    tl.store(out_ptr + head * D + dim, tl.sum(parts * weights[:, None], 0) / tl.sum(weights))


def decode_attention(
    q: Tensor,
    cache: Tensor,
    pages: Pages,
    splits: int,
    out: Tensor,
    tiles: Tiles | None = None,
    meanwhile: Callable[[], None] | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> None:
    sequences, heads, size = q.shape
    groups, page = cache.shape[2:4]
    splits = min(splits, 32)  # what _merge reads at once
    parts, weights = out, None
    if splits > 1:
        parts = q.new_empty((sequences, heads, splits, size), dtype=torch.float32)
        weights = parts.new_empty(parts.shape[:3])
    common: tuple[Tensor | None, ...] = (None, None, None)
    if tiles is not None:
        sums = q.new_empty(q.shape, dtype=torch.float32)
        common = (tiles.common, sums, sums.new_empty(sequences, heads))
        # A graph's list has room for tiles of two rows, and is mostly empty.
        programs = min(len(tiles.rows), triton.cdiv(2 * sequences, TILE_ROWS)) * groups
        tile_rows = 32 if size > 256 else 64
        _common_part[(programs, triton.cdiv(TILE_ROWS * heads // groups, tile_rows))](
            q,
            cache[0],
            cache[1],
            pages.starts,
            pages.blocks,
            tiles.rows,
            *common,
            tiles=len(tiles.rows),
            q_stride=q.stride(0),
            scale=log2_scale(size),
            H=heads,
            G=groups,
            D=size,
            PAGE=page,
            BLOCK_STRIDE=cache.stride(1),
            STEP=16 if is_widest(q) else 32 if is_wide(q) else 64,
            ROWS=tile_rows,
            num_warps=8 if size > 256 else 4,
            num_stages=1 if is_widest(q) else 2,
        )
    step, warps, stages, density = _WIDEST_TILING if is_widest(q) else TILING
    if size in _TILINGS and q.element_size() == 2:
        step, warps, stages, density = _TILINGS[size]
    rows = max(16, triton.next_power_of_2(heads // groups))  # a tensor core's height
    if rows > 32 and is_wide(q):
        step = min(step, 32)  # leaves shared memory for the queries
    if cache.dtype == FP8:
        step, warps, stages, density = _FP8_TILINGS.get(size, FP8_TILING)
        step, rows = min(step, page), max(8, triton.next_power_of_2(heads // groups))

    def launch(programs: int, counter: Tensor | None) -> None:
        _decode[(programs,)](
            q,
            cache[0],
            cache[1],
            *pages,
            parts,
            weights,
            *common,
            counter,
            sinks,
            q_stride=q.stride(0),
            pairs=sequences * groups,
            splits=splits,
            scale=log2_scale(size),
            H=heads,
            G=groups,
            D=size,
            PAGE=page,
            BLOCK_STRIDE=cache.stride(1),
            WINDOW=window,
            STEP=step,
            ROWS=rows,
            num_warps=warps,
            num_stages=stages,
        )

    if meanwhile is not None and size <= 128:  # wider heads' prefill leaves no room beside it
        overlap(launch, density, meanwhile, q.device)
    else:
        launch(sequences * groups * splits, None)
        if meanwhile is not None:
            meanwhile()
    if splits > 1:
        _merge[(sequences * heads,)](parts, weights, out, splits, size)
