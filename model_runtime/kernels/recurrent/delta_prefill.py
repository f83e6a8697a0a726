"""The gated delta rule over segments of prompts, a tile of tokens at a time, on the tensor cores.

`_convolve` and `_solve` do all that does not depend on the state, for all tiles at once. Then
`_scan` takes each head's state through its segment's tiles, in float32. Products take their
operands in the model's dtype, but those with a tile's two matrices take float16 in place of bf16:
in a run of one token their terms nearly cancel, and bf16's rounding would add up to 8%.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.gpu import HOPPER, capability
from model_runtime.kernels.operands import DeltaWeights, Segments
from model_runtime.kernels.recurrent.delta_rule import (
    in_dtype_of,
    layout,
    open_gates,
    record_of,
    to_unit_length,
)
from model_specs.delta_record import TILE

_TILE, _HALVINGS = tl.constexpr(TILE), tl.constexpr(TILE.bit_length() - 1)


class Tiling(NamedTuple):
    values: int  # the state's columns in one program of the scan
    warps: int  # of the scan, like the stages
    stages: int
    # Limits for a thread, which let a multiprocessor hold a third program.
    convolve_registers: int | None = None
    solve_registers: int | None = None


HOPPER_TILING = Tiling(64, 4, 2, 80, 168)
_OTHER_TILING, _WIDE_TILING = Tiling(64, 4, 1), Tiling(32, 4, 1)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, added: tl.tensor = None) -> tl.tensor:
    """In float32 too it is on the tensor cores: plain multiplications take a minute to compile."""
    precision: tl.constexpr = "tf32x3" if left.dtype == tl.float32 else "ieee"
    return tl.dot(left, right, added, input_precision=precision)


@triton.jit
def _tile_of_program(
    firsts_ptr: tl.tensor, sizes_ptr: tl.tensor, tiles_ptr: tl.tensor, tile: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Its segment, that segment's first token and size, and the tile's offset within it."""
    segment, offset = tl.load(tiles_ptr + 2 * tile), tl.load(tiles_ptr + 2 * tile + 1)
    return segment, tl.load(firsts_ptr + segment).to(tl.int64), tl.load(sizes_ptr + segment), offset


@triton.jit
def _convolve_head(
    qkv_ptr: tl.tensor,  # at the segment's first token and the first of D channels
    conv_ptr: tl.tensor,
    source_ptr: tl.tensor,  # at these channels in a window, like the next
    target_ptr: tl.tensor,
    has_source: tl.tensor,
    has_target: tl.tensor,
    size: tl.tensor,
    offset: tl.tensor,
    D: tl.constexpr,
    COPIES: tl.constexpr,  # the neighbouring heads whose records have these channels
    COPY_STRIDE: tl.constexpr,
    WINDOW_STRIDE: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TAPS_PADDED: tl.constexpr,
) -> tl.tensor:
    """The activated outputs [TILE, D]. The first tile alone reads the window, so it also writes."""
    row, channel = tl.arange(0, _TILE)[:, None], tl.arange(0, D)[None, :]
    tile_ptr = qkv_ptr + offset.to(tl.int64) * QKV_STRIDE + channel
    mixed = tl.zeros((_TILE, D), tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = row + tap - (TAPS - 1)
        inside = (offset + earlier >= 0) & (offset + earlier < size)
        inputs = tl.load(tile_ptr + earlier * QKV_STRIDE, inside, 0.0)
        mixed += inputs.to(tl.float32) * tl.load(conv_ptr + tap * CHANNELS + channel).to(tl.float32)

    if offset == 0:
        place = tl.arange(0, TAPS_PADDED)[:, None]
        token = (size + place - (TAPS - 1)).to(tl.int64)
        inside_segment = (token >= 0) & (token < size)
        window = tl.load(qkv_ptr + token * QKV_STRIDE + channel, inside_segment, 0.0)
        if has_source:
            kept = tl.load(source_ptr + (token + TAPS - 1) * WINDOW_STRIDE + channel, token < 0)
            window = tl.where(token < 0, kept, window)
            for tap in tl.static_range(TAPS - 1):
                at = (row + tap) * WINDOW_STRIDE + channel
                old = tl.load(source_ptr + at, row + tap < TAPS - 1, 0.0).to(tl.float32)
                mixed += old * tl.load(conv_ptr + tap * CHANNELS + channel).to(tl.float32)
        tl.debug_barrier()  # the source may be the target
        if has_target:
            for copy in range(COPIES):
                at_copy = copy * COPY_STRIDE + place * WINDOW_STRIDE + channel
                tl.store(target_ptr + at_copy, window, place < TAPS - 1)
    return mixed * tl.sigmoid(mixed)


@triton.jit
def _convolve(
    qkv_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    records_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    AT: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    TAPS_PADDED: tl.constexpr,
) -> None:
    """A program has one tile of one head's q, k or v."""
    CHANNELS: tl.constexpr = 2 * G * K + H * V
    RECORD: tl.constexpr = AT.size * 32 // qkv_ptr.dtype.element_ty.primitive_bitwidth
    tile, part = tl.program_id(0) // (2 * G + H), tl.program_id(0) % (2 * G + H)
    segment, first, size, offset = _tile_of_program(firsts_ptr, sizes_ptr, tiles_ptr, tile)
    source, target = tl.load(sources_ptr + segment), tl.load(targets_ptr + segment)
    row = tl.arange(0, _TILE)[:, None]
    for is_value in tl.static_range(2):
        if (part >= 2 * G) == is_value:
            if is_value:
                head, within, at = part - 2 * G, 2 * K, 2 * G * K + (part - 2 * G) * V
            else:
                head, within, at = part % G * (H // G), part // G * K, part * K
            source_ptr = record_of(records_ptr, source, head, SLOT_STRIDE, AT.size) + AT.window
            target_ptr = record_of(records_ptr, target, head, SLOT_STRIDE, AT.size) + AT.window
            x = _convolve_head(
                qkv_ptr + first * QKV_STRIDE + at,
                conv_ptr + at,
                in_dtype_of(source_ptr, qkv_ptr) + within,
                in_dtype_of(target_ptr, qkv_ptr) + within,
                source >= 0,
                target >= 0,
                size,
                offset,
                V if is_value else K,
                1 if is_value else H // G,
                RECORD,
                2 * K + V,
                QKV_STRIDE,
                CHANNELS,
                TAPS,
                TAPS_PADDED,
            )
            if not is_value:
                x = to_unit_length(x) * tl.where(part < G, K**-0.5, 1.0)
            places = row * CHANNELS + tl.arange(0, x.shape[1])[None, :]
            tl.store(mixed_ptr + (first + offset) * CHANNELS + at + places, x, offset + row < size)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """The inverse of the identity plus `lower`, from blocks on the diagonal that double in size.

    Each product is a part of the inverse or nearly so, whose entries are at most 1 here. So float16
    holds them, and nothing cancels as it would in a series of powers.
    """
    row, column = tl.arange(0, _TILE)[:, None], tl.arange(0, _TILE)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, -lower, 0.0)).to(lower.dtype)
    for level in range(1, _HALVINGS):
        corners = tl.where((row ^ column) >> level == 1, lower, 0.0).to(lower.dtype)
        left = _dot(inverse, corners).to(lower.dtype)
        inverse -= _dot(left, inverse).to(lower.dtype)
    return inverse


@triton.jit(do_not_specialize_on_alignment=["gates_ptr"])
def _solve(
    mixed_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    fades_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    records_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    AT: tl.constexpr,
) -> None:
    """For one tile of one head: how far the state has faded at each token, and two matrices.

    The first gives the tokens' updates from what the tile's first state does not know of their
    values. The second gives what their queries find among those updates.
    """
    CHANNELS: tl.constexpr = 2 * G * K + H * V
    tile, head = tl.program_id(0) // H, tl.program_id(0) % H
    segment, first, size, offset = _tile_of_program(firsts_ptr, sizes_ptr, tiles_ptr, tile)
    first += offset
    token = tl.arange(0, _TILE)
    real, row, column = offset + token < size, token[:, None], token[None, :]

    gates_ptr += first * 2 * H + head + token * 2 * H
    b, a = tl.load(gates_ptr, real, 0.0), tl.load(gates_ptr + H, real, 0.0)
    beta, log_decay = open_gates(b, a, tl.load(rates_ptr + head), tl.load(biases_ptr + head))
    fades = tl.cumsum(log_decay, 0)
    tl.store(fades_ptr + first * H + head + token * H, fades, real)
    between = tl.exp(tl.where(row >= column, fades[:, None] - fades[None, :], -float("inf")))

    q_ptr = mixed_ptr + first * CHANNELS + head // (H // G) * K
    q_ptr += row * CHANNELS + tl.arange(0, K)[None, :]
    q, k = tl.load(q_ptr, real[:, None], 0.0), tl.load(q_ptr + G * K, real[:, None], 0.0)
    matrices_ptr += (first * H + head) * 2 * _TILE + row * H * 2 * _TILE + column
    found = _dot(q, tl.trans(k)) * between
    tl.store(matrices_ptr + _TILE, found, real[:, None])
    overlaps = _dot(k, tl.trans(k)) * between * beta[:, None]
    lower = tl.where(row > column, overlaps, 0.0).to(matrices_ptr.dtype.element_ty)
    tl.store(matrices_ptr, _invert(lower).to(tl.float32) * beta[None, :], real[:, None])

    if offset == 0:  # the scan has several programs for a head, so none of them could do this
        source, target = tl.load(sources_ptr + segment), tl.load(targets_ptr + segment)
        source_ptr = record_of(records_ptr, source, head, SLOT_STRIDE, AT.size)
        tl.store(pending_ptr + segment * H + head, tl.load(source_ptr + AT.pending, source >= 0, 0))
        tl.debug_barrier()
        target_ptr = record_of(records_ptr, target, head, SLOT_STRIDE, AT.size)
        tl.store(target_ptr + AT.pending, 0.0, target >= 0)


@triton.jit
def _scan(
    mixed_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    fades_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    out_ptr: tl.tensor,
    records_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    AT: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """A program has some columns of one head's state, for one segment.

    All that it computes is transposed, with a row for each value. So it is the left operand of the
    next product, which can stay in registers.
    """
    CHANNELS: tl.constexpr = 2 * G * K + H * V
    PARTS: tl.constexpr = V // VALUES
    segment, head = tl.program_id(0) // (H * PARTS), tl.program_id(0) // PARTS % H
    value = tl.program_id(0) % PARTS * VALUES + tl.arange(0, VALUES)
    key, token = tl.arange(0, K), tl.arange(0, _TILE)
    first, size = tl.load(firsts_ptr + segment).to(tl.int64), tl.load(sizes_ptr + segment)

    source, in_record = tl.load(sources_ptr + segment), value[:, None] + key[None, :] * V
    record = record_of(records_ptr, source, head, SLOT_STRIDE, AT.size)
    state = tl.load(record + in_record, key[None, :] < tl.where(source < 0, 0, K), 0.0)
    pending = tl.load(pending_ptr + segment * H + head)
    state *= tl.exp(tl.load(record + AT.fade, pending > 0, 0.0))
    for n in range(pending):
        left = tl.exp(tl.load(record + AT.fades + n))
        its_key = tl.load(in_dtype_of(record + AT.keys, mixed_ptr) + n * K + key).to(tl.float32)
        state += tl.load(record + AT.updates + n * V + value)[:, None] * (its_key * left)[None, :]

    dtype: tl.constexpr = mixed_ptr.dtype.element_ty
    row = token[:, None]
    of_q = row * CHANNELS + head // (H // G) * K + key[None, :]
    of_v = row * CHANNELS + 2 * G * K + head * V + value[None, :]
    of_matrix = (row * H + head) * 2 * _TILE + token[None, :]
    for offset in range(0, size, _TILE):
        at, count = first + offset, tl.minimum(size - offset, _TILE)
        q = tl.load(mixed_ptr + at * CHANNELS + of_q, row < count, 0.0)
        k = tl.load(mixed_ptr + at * CHANNELS + G * K + of_q, row < count, 0.0)
        v = tl.load(mixed_ptr + at * CHANNELS + of_v, row < count, 0.0)
        solved = tl.load(matrices_ptr + at * H * 2 * _TILE + of_matrix, row < count, 0.0)
        found = tl.load(matrices_ptr + (at * H * 2 + 1) * _TILE + of_matrix, row < count, 0.0)
        fades = tl.load(fades_ptr + at * H + head + token * H, token < count, 0.0)[None, :]
        fade = tl.load(fades_ptr + (at + count - 1) * H + head)

        narrow, kept = state.to(dtype), tl.exp(fades)
        known = _dot(narrow, tl.trans(k)) * kept
        out = _dot(narrow, tl.trans(q)) * kept
        unknown = (tl.trans(v).to(tl.float32) - known).to(solved.dtype)
        updates = _dot(unknown, tl.trans(solved))
        out = _dot(updates.to(found.dtype), tl.trans(found), out)
        lasting = (updates * tl.exp(fade - fades)).to(dtype)
        state = _dot(lasting, k, state * tl.exp(fade))
        of_out = (token[None, :] * H + head) * V + value[:, None]
        tl.store(out_ptr + at * H * V + of_out, out, token[None, :] < count)

    target = tl.load(targets_ptr + segment)
    if target >= 0:
        tl.store(record_of(records_ptr, target, head, SLOT_STRIDE, AT.size) + in_record, state)


def delta_prefill(
    qkv: Tensor,
    gates: Tensor,
    weights: DeltaWeights,
    records: Tensor,
    segments: Segments,
    sources: Tensor,
    targets: Tensor,
    out: Tensor,
) -> None:
    spec, shape, (firsts, sizes, tiles) = weights.spec, layout(qkv, weights, records), segments
    heads, tiling = shape["H"], _tiling(qkv)
    fine = torch.float32 if qkv.dtype == torch.float32 else torch.float16
    mixed, matrices = qkv.new_empty(qkv.shape), qkv.new_empty(len(qkv), heads, 2, TILE, dtype=fine)
    fades, pending = records.new_empty(len(qkv), heads), sizes.new_empty(len(sizes), heads)
    places = records, firsts, sizes, tiles, sources, targets
    _convolve[(len(tiles) * (2 * shape["G"] + heads),)](
        qkv,
        weights.conv,
        mixed,
        *places,
        **shape,
        QKV_STRIDE=qkv.stride(0),
        TAPS=spec.conv_size,
        TAPS_PADDED=1 << (spec.conv_size - 1).bit_length(),
        num_warps=8,
        maxnreg=tiling.convolve_registers,
    )
    _solve[(len(tiles) * heads,)](
        mixed,
        gates,
        weights.rates,
        weights.biases,
        matrices,
        fades,
        pending,
        *places,
        **shape,
        maxnreg=tiling.solve_registers,
    )
    values = min(tiling.values, spec.value_size)
    _scan[(len(sizes) * heads * spec.value_size // values,)](
        mixed,
        matrices,
        fades,
        pending,
        out,
        records,
        firsts,
        sizes,
        sources,
        targets,
        **shape,
        VALUES=values,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def _tiling(qkv: Tensor) -> Tiling:
    gpu = capability(qkv.device)
    if qkv.is_cuda and (qkv.dtype == torch.float32 or gpu < (8, 0)):
        return _WIDE_TILING
    return HOPPER_TILING if gpu == HOPPER else _OTHER_TILING
