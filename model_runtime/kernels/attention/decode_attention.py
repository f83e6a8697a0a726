"""Paged attention of each sequence's last token.

A program serves one KV head and all the query heads that share it, so K and V are read once.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.attention.fixed_order import LANES
from model_runtime.kernels.attention.fp8_loop import attend_fp8, attend_fp8_in_fixed_order
from model_runtime.kernels.attention.overlap import overlap
from model_runtime.kernels.attention.softmax_loop import (
    Running,
    add_sinks,
    attend,
    begin,
    common_step,
    finish,
    is_wide,
    is_widest,
    log2_scale,
    window_start,
)
from model_runtime.kernels.operands import FP8, TILE_ROWS, Pages, Splits, Tiles

# Tokens of KV per iteration, warps, pipeline stages, and the programs that fit on a multiprocessor
# beside one of prefill attention.
TILING = (64, 4, 2, 2)
FP8_TILING = (32, 1, 4, 4)
_WIDEST_TILING = (16, 4, 1, 2)
_TILINGS = {64: (64, 2, 2, 4), 512: (16, 4, 2, 2)}  # for some head sizes, in 16 bits
_FP8_TILINGS = {256: (32, 2, 2, 2), 512: (32, 2, 2, 2)}
FIXED_FP8_STAGES = 2  # of steps that are twice as long
_FEW_MERGES = 16  # contexts; so few have many parts each, and take a wider `_merge`
_KEPT = tl.constexpr(2 * LANES.value)  # in fixed order, a head's totals and then its top


@triton.jit
def _common_length(
    common_ptr: tl.tensor, PAGE: tl.constexpr, STEP: tl.constexpr, FIXED_ORDER: tl.constexpr
) -> tl.tensor:
    common = tl.multiple_of(tl.load(common_ptr), PAGE)
    return common // STEP * STEP if FIXED_ORDER else common


@triton.jit
def _keep(
    running: Running, sums_ptr: tl.tensor, weight_ptr: tl.tensor, part: tl.tensor, real: tl.tensor
) -> None:
    """What `_resume` goes on from. In fixed order that is all of `running`, as it is."""
    sums, top, total = running
    if len(total.shape) == 2:
        weight_ptr += part * _KEPT
        tl.store(weight_ptr[:, None] + tl.arange(0, LANES)[None, :], total, real[:, None])
        tl.store(weight_ptr + LANES, top, real)
    else:
        sums /= total[:, None]
        tl.store(weight_ptr + part, top + tl.log2(total), real)
    D: tl.constexpr = sums.shape[1]
    tl.store(sums_ptr + part[:, None] * D + tl.arange(0, D)[None, :], sums, real[:, None])


@triton.jit
def _resume(
    sums_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    part: tl.tensor,
    real: tl.tensor,  # the other rows begin anew
    D: tl.constexpr,
    FIXED_ORDER: tl.constexpr,
) -> Running:
    sums = tl.load(sums_ptr + part[:, None] * D + tl.arange(0, D)[None, :], real[:, None], 0.0)
    if FIXED_ORDER:
        weight_ptr += part * _KEPT
        total = tl.load(weight_ptr[:, None] + tl.arange(0, LANES)[None, :], real[:, None], 0.0)
        top = tl.load(weight_ptr + LANES, real, -1e30)
    else:
        top, total = tl.load(weight_ptr + part, real, -1e30), real.to(tl.float32)
    return Running(sums, top, total)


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
    weight_ptr: tl.tensor,  # [S, H], or in fixed order [S, H, _KEPT]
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
    FIXED_ORDER: tl.constexpr,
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
            table = blocks_ptr + tl.load(starts_ptr + first)
            end = _common_length(common_ptr + first, PAGE, STEP, FIXED_ORDER)
            last, running = tl.zeros((ROWS,), tl.int32) + end - 1, begin(ROWS, D, FIXED_ORDER)
            running = attend(
                q, running, k, v, table, 0, end, last, None, scale, BLOCK_STRIDE, D, PAGE, STEP
            )
            _keep(running, out_ptr, weight_ptr, sequence * H + head, real)


@triton.jit
def _entry(list_ptr: tl.tensor, number: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of `Splits`."""
    at = list_ptr + 3 * number
    return tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2)


@triton.jit(do_not_specialize=["sequences", "units"])
def _decode(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [S, H, D]
    sums_ptr: tl.tensor,  # [parts, H, D], for `_merge`; None without it, like the next
    weight_ptr: tl.tensor,  # [parts, H]: log2 of each part's weight
    common_ptr: tl.tensor,  # this and the next two are _common_part's; None without tiles
    common_out_ptr: tl.tensor,
    common_weight_ptr: tl.tensor,
    counter_ptr: tl.tensor,  # of the units taken; None if each program does the one of its number
    sinks_ptr: tl.tensor,  # [H]; None without sinks
    q_stride: int,
    sequences: int,
    units: int,  # of work: a part and a KV head
    scale: float,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    STRIDE: tl.constexpr,  # of blocks
    WINDOW: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    TRANSPOSED: tl.constexpr,  # it takes a loop of `fp8_loop`
    FIXED_ORDER: tl.constexpr,
) -> None:
    unit = tl.program_id(0) if counter_ptr is None else tl.atomic_add(counter_ptr, 1, sem="relaxed")
    while unit < units:
        part, group = unit // G, unit % G
        sequence, first_part, count = _entry(parts_ptr, part)
        split = part - first_part
        if FIXED_ORDER:  # the first part takes it all
            count = tl.minimum(count, 1)
        if (split < count) & (sequence < sequences):
            length = tl.load(lengths_ptr + sequence)
            common = 0
            if common_ptr is not None:
                common = _common_length(common_ptr + sequence, PAGE, STEP, FIXED_ORDER)
            base, oldest = common, None
            if WINDOW is not None:  # a row in a tile has not outgrown it
                base += window_start(length - 1, WINDOW, STEP if FIXED_ORDER else min(STEP, PAGE))
                oldest = length - WINDOW
            span = tl.cdiv(length - base, count * STEP) * STEP
            start = base + split * span
            end = tl.minimum(length, start + span)

            row, dim = tl.arange(0, ROWS), tl.arange(0, D)[None, :]
            real, head = row < H // G, group * (H // G) + row
            own = sequence * H + head
            q = tl.load(q_ptr + sequence * q_stride + head[:, None] * D + dim, real[:, None], 0.0)
            running = begin(ROWS, D, FIXED_ORDER)
            if common_ptr is not None:  # the first part goes on from the common one
                resumed = row < tl.where((split == 0) & (common > 0), H // G, 0)
                running = _resume(common_out_ptr, common_weight_ptr, own, resumed, D, FIXED_ORDER)
            k, v = k_ptr + group * PAGE * D, v_ptr + group * PAGE * D
            table = blocks_ptr + tl.load(starts_ptr + sequence)
            if TRANSPOSED and FIXED_ORDER:
                running = attend_fp8_in_fixed_order(
                    q, running, k, v, table, start, end, oldest, scale, STRIDE, D, PAGE, STEP
                )
            elif TRANSPOSED:
                running = attend_fp8(
                    q, running, k, v, table, start, end, oldest, scale, STRIDE, D, PAGE, STEP
                )
            else:
                last = tl.zeros((ROWS,), tl.int32) + end - 1
                first = None if WINDOW is None else tl.zeros((ROWS,), tl.int32) + oldest
                running = attend(
                    q, running, k, v, table, start, end, last, first, scale, STRIDE, D, PAGE, STEP
                )
            running = finish(running)
            if sinks_ptr is not None:
                in_first_part = row < tl.where(split == 0, H // G, 0)
                running = add_sinks(running, sinks_ptr + head, in_first_part)
            sums, top, total = running

            total = tl.maximum(total, 1e-30)  # an empty part gives zeros, with no weight
            sums /= total[:, None]
            if sums_ptr is None or count == 1:
                tl.store(out_ptr + own[:, None] * D + dim, sums, real[:, None])
            else:
                kept = part.to(tl.int64) * H + head
                tl.store(sums_ptr + kept[:, None] * D + dim, sums, real[:, None])
                tl.store(weight_ptr + kept, top + tl.log2(total), real)
        # A constant lets the compiler drop the loop.
        unit = 2**31 - 1 if counter_ptr is None else tl.atomic_add(counter_ptr, 1, sem="relaxed")


@triton.jit(do_not_specialize=["sequences"])
def _merge(
    merges_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sequences: int,
    H: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    sequence, first_part, count = _entry(merges_ptr, tl.program_id(0) // H)
    if (count > 0) & (sequence < sequences):
        head, dim = tl.program_id(0) % H, tl.arange(0, D)
        first = first_part.to(tl.int64) * H + head
        sums, top, total = tl.zeros((D,), tl.float32), -1e30, 0.0
        for done in range(0, count, STEP):
            split = done + tl.arange(0, STEP)
            kept, real = first + split * H, split < count
            log_weights = tl.load(weight_ptr + kept, real, -float("inf"))
            parts = tl.load(sums_ptr + kept[:, None] * D + dim[None, :], real[:, None], 0.0)
            new_top = tl.maximum(top, tl.max(log_weights))
            weights, fade = tl.exp2(log_weights - new_top), tl.exp2(top - new_top)
            sums = sums * fade + tl.sum(parts * weights[:, None], 0)
            top, total = new_top, total * fade + tl.sum(weights)
        tl.store(out_ptr + (sequence * H + head) * D + dim, sums / total)


def decode_attention(
    q: Tensor,
    cache: Tensor,
    pages: Pages,
    splits: Splits,
    out: Tensor,
    tiles: Tiles | None = None,
    meanwhile: Callable[[], None] | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    fixed_order: bool = False,
) -> None:
    sequences, heads, size = q.shape
    groups, page = cache.shape[2:4]
    parts, merges = splits.parts.shape[0], None if fixed_order else splits.merges
    unmerged: tuple[Tensor | None, ...] = (None, None)
    if merges is not None:
        sums = q.new_empty((parts, heads, size), dtype=torch.float32)
        unmerged = (sums, sums.new_empty(parts, heads))
    common: tuple[Tensor | None, ...] = (None, None, None)
    if tiles is not None:
        sums = q.new_empty(q.shape, dtype=torch.float32)
        kept = sums.new_empty(sequences, heads, _KEPT.value if fixed_order else 1)
        common = (tiles.common, sums, kept)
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
            STEP=common_step(q),
            ROWS=tile_rows,
            FIXED_ORDER=fixed_order,
            num_warps=8 if size > 256 else 4,
            num_stages=1 if is_widest(q) else 3 if size <= 128 and q.itemsize == 2 else 2,
        )
    transposed = cache.dtype == FP8
    if fixed_order:  # see `even_first` and `attend_fp8_in_fixed_order`
        transposed &= 32 <= size <= 256 and 32 <= common_step(q) <= 2 * page
    # A tensor core's width or height.
    rows = max(8 if transposed else 16, triton.next_power_of_2(heads // groups))
    step, warps, stages, density = _tiling(q, page, rows, transposed)
    if fixed_order:
        step, stages = common_step(q), FIXED_FP8_STAGES if transposed else stages

    def launch(programs: int, counter: Tensor | None) -> None:
        _decode[(programs,)](
            q,
            cache[0],
            cache[1],
            *pages,
            splits.parts,
            out,
            *unmerged,
            *common,
            counter,
            sinks,
            q_stride=q.stride(0),
            sequences=sequences,
            units=parts * groups,
            scale=log2_scale(size),
            H=heads,
            G=groups,
            D=size,
            PAGE=page,
            STRIDE=cache.stride(1),
            WINDOW=window,
            STEP=step,
            ROWS=rows,
            TRANSPOSED=transposed,
            FIXED_ORDER=fixed_order,
            num_warps=warps,
            num_stages=stages,
        )

    if meanwhile is not None and size <= 128:  # wider heads' prefill leaves no room beside it
        overlap(launch, density, meanwhile, q.device)
    else:
        launch(parts * groups, None)
        if meanwhile is not None:
            meanwhile()
    if merges is not None:
        at_once, merging = (32, 4) if merges.shape[0] <= _FEW_MERGES else (8, 1)
        _merge[(merges.shape[0] * heads,)](
            merges, *unmerged, out, sequences, heads, size, at_once, num_warps=merging
        )


def _tiling(q: Tensor, page: int, rows: int, transposed: bool) -> tuple[int, int, int, int]:
    size = q.shape[2]
    step, warps, stages, density = _WIDEST_TILING if is_widest(q) else TILING
    if transposed:
        step, warps, stages, density = _FP8_TILINGS.get(size, FP8_TILING)
        return min(step, page), warps, stages, density
    if size in _TILINGS and q.element_size() == 2:
        step, warps, stages, density = _TILINGS[size]
    if rows > 32 and is_wide(q):
        step = min(step, 32)  # leaves shared memory for the queries
    return step, warps, stages, density
