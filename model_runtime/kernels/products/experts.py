"""The experts' MLPs as two grouped products, and the weighted sum of their outputs.

The first product gathers its tokens, and writes the activation in the order of `ExpertTiles.slots`.
In FP8 it quantises that by blocks, which a tile holds whole, so quantising takes no pass of its
own. The second product scatters its rows to their slots. Every grid is sized for the most tiles
that there can be, so nothing depends on the routing that the host would have to read.

4-bit weights are unpacked in the products' registers.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.activation import activate
from model_runtime.kernels.gpu import HOPPER, capability
from model_runtime.kernels.operands import (
    FEWEST_FP8_ROWS,
    Activations,
    GroupScales,
    Matrices,
    Quantized,
    Routing,
)
from model_runtime.kernels.pointwise import to_fp8_range
from model_runtime.kernels.products.four_bit_product import reorder
from model_runtime.kernels.products.four_bit_tile import multiply_four_bit_tile
from model_runtime.kernels.products.routing import ExpertTiles, sort_into_tiles
from model_runtime.kernels.products.tile_product import (
    Tiling,
    group_size,
    load_for_outputs,
    multiply_tile,
    tile_of_program,
    weight_tiles,
)
from model_specs.formats.quantization import BLOCK
from model_specs.spec import SILU, Activation

# By a tile's rows: the tilings of the two products. In FP8 the first must have BLOCK columns.
HOPPER_TILINGS = {
    16: (Tiling(128, 4, 4), Tiling(128, 4, 4)),
    64: (Tiling(128, 4, 5), Tiling(128, 4, 3)),
    128: (Tiling(128, 8, 4), Tiling(128, 4, 3)),
}
# These fit the 99 KB of shared memory that the smallest of the other GPUs have.
_OTHER_TILINGS = {
    16: (Tiling(128, 4, 2), Tiling(128, 4, 3)),
    64: (Tiling(128, 8, 2), Tiling(128, 4, 3)),
}
_WIDE_TILINGS = {16: (Tiling(32, 4, 2), Tiling(64, 4, 2))}  # without tensor cores
HOPPER_FOUR_BIT_TILINGS = {
    16: (Tiling(64, 4, 6), Tiling(128, 4, 6)),
    64: (Tiling(64, 4, 4), Tiling(128, 4, 4)),
    128: (Tiling(64, 4, 4), Tiling(128, 4, 4)),
}
_OTHER_FOUR_BIT_TILINGS = {
    16: (Tiling(64, 4, 4), Tiling(128, 4, 4)),
    64: (Tiling(64, 4, 3), Tiling(128, 4, 3)),
}
_SUMMED = 2048  # columns of one program


@triton.jit
def _expert_tile(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    weight: tl.tensor_descriptor | tl.tensor,
    weight_scale_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scale_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    WEIGHT_BLOCKS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    GATED: tl.constexpr = PARTS == 2
    rows, real = first + tl.arange(0, ROWS), tl.arange(0, ROWS) < count
    slots = tl.load(slots_ptr + rows, real, 0)
    sources, targets = (slots // TOP_K, rows) if GATED else (rows, slots)
    if GROUP_SIZE is not None:
        result = multiply_four_bit_tile(
            x_ptr,
            sources,
            real,
            weight,
            weight_scale_ptr,
            row_scales_ptr,
            expert,
            column,
            N,
            K,
            GROUP_SIZE,
            PARTS,
            COLUMNS,
        )
    else:
        result = multiply_tile(
            x_ptr,
            x_scale_ptr,
            sources,
            real,
            weight,
            weight_scale_ptr,
            expert,
            column,
            N,
            K,
            X_BLOCKS,
            WEIGHT_BLOCKS,
        )
    if bias_ptr is not None:
        result += load_for_outputs(bias_ptr, expert, column, N, PARTS, COLUMNS).to(tl.float32)
    columns = column + tl.arange(0, COLUMNS)[None, :]
    if GATED:
        gate, up = result.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        ROUGH: tl.constexpr = out_ptr.dtype.element_ty == tl.bfloat16 or out_scale_ptr is not None
        result = activate(gate, up, ACTIVATION, ALPHA, LIMIT, ROUGH)
    if out_scale_ptr is not None:
        if N % COLUMNS != 0:
            result = tl.where(columns < N, result, 0.0)
        result, scales = to_fp8_range(result)
        tl.store(out_scale_ptr + rows * tl.cdiv(N, COLUMNS) + column // COLUMNS, scales, real)
    inside = real[:, None] if N % COLUMNS == 0 else real[:, None] & (columns < N)
    tl.store(out_ptr + targets.to(tl.int64)[:, None] * N + columns, result, inside)


@triton.jit
def _grouped_product(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    weight: tl.tensor_descriptor | tl.tensor,  # a pointer for 4-bit codes
    weight_scale_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scale_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    WEIGHT_BLOCKS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # of 4-bit codes, and otherwise None
    PARTS: tl.constexpr,  # two for gate and up, and one for down
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    tile, column = tile_of_program(N, COLUMNS, GROUP)
    entry = tiles_ptr + 4 * tile
    expert, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    # An expert's last tile is half full on average, so a tall one has a version of half its height.
    VERSIONS: tl.constexpr = 2 if ROWS > 64 else 1
    for halved in tl.static_range(VERSIONS):
        fewest = 0 if halved == VERSIONS - 1 else ROWS // 2
        if (count > fewest) & (count <= ROWS >> halved):
            _expert_tile(
                x_ptr,
                x_scale_ptr,
                weight,
                weight_scale_ptr,
                row_scales_ptr,
                bias_ptr,
                out_ptr,
                out_scale_ptr,
                slots_ptr,
                expert,
                first,
                count,
                column,
                N,
                K,
                TOP_K,
                X_BLOCKS,
                WEIGHT_BLOCKS,
                GROUP_SIZE,
                PARTS,
                COLUMNS,
                ROWS >> halved,
                ACTIVATION,
                ALPHA,
                LIMIT,
            )


@triton.jit
def _weighted_sum(
    outputs_ptr: tl.tensor,  # [T, TOP_K, SIZE]
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    token = (tl.program_id(0) // ACROSS).to(tl.int64)
    column = tl.program_id(0) % ACROSS * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        output = tl.load(outputs_ptr + slot * SIZE + column, column < SIZE)
        total += output.to(tl.float32) * tl.load(weights_ptr + slot)
    tl.store(out_ptr + token * SIZE + column, total, column < SIZE)


def experts(
    x: Activations,
    routing: Routing,
    gate_up: Matrices,
    down: Matrices,
    activation: Activation = SILU,
    fixed_order: bool = False,
) -> Tensor:
    (tokens, top_k), hidden, size = routing.experts.shape, down.outputs, gate_up.outputs // 2
    slots, weight = tokens * top_k, down.values
    rows = tile_rows(slots / len(weight))
    if fixed_order and isinstance(x, Quantized):
        rows = max(rows, FEWEST_FP8_ROWS)
    rows = min(rows, max(_tilings(down, x.dtype)))
    group = group_size(gate_up.values.nbytes // len(weight)) if rows > 16 else 1
    tiles = sort_into_tiles(routing, rows, group)

    def multiply(x: Activations, matrices: Matrices, out: Activations, parts: int) -> None:
        repeats = top_k
        if isinstance(scales := matrices.scales, GroupScales):
            assert isinstance(x, Tensor)
            if scales.order is not None:  # each expert has its own, so each slot needs a row
                chosen = routing.experts.flatten()
                x = reorder(x, scales.order, chosen if parts == 2 else chosen[tiles.slots])
                repeats = 1
        tiling = _tilings(matrices, x.dtype)[rows][2 - parts]
        gate = activation if parts == 2 else SILU  # which the second product does not apply
        _multiply(x, matrices, out, tiles, parts, repeats, rows, group, tiling, gate, fixed_order)

    gated: Activations
    if isinstance(x, Quantized):
        scales = x.scales.new_empty(slots, -(-size // BLOCK))
        gated = Quantized(weight.new_empty(slots, size), scales, x.dtype)
    else:
        gated = x.new_empty(slots, size)
    outputs = weight.new_empty((slots, hidden), dtype=x.dtype)
    multiply(x, gate_up, gated, 2)
    multiply(gated, down, outputs, 1)

    out = outputs.new_empty(tokens, hidden)
    grid = (tokens * -(-hidden // _SUMMED),)
    _weighted_sum[grid](outputs, routing.weights, out, hidden, top_k, _SUMMED)
    return out


def tile_rows(per_expert: float) -> int:
    """Tall enough that an expert with few tokens seldom needs its weights for a second tile."""
    return 16 if per_expert <= 8 else 64 if per_expert <= 44 else 128


def _tilings(matrices: Matrices, dtype: torch.dtype) -> dict[int, tuple[Tiling, Tiling]]:
    gpu = capability(matrices.values.device)
    if matrices.values.is_cuda and (dtype == torch.float32 or gpu < (8, 0)):
        return _WIDE_TILINGS
    if isinstance(matrices.scales, GroupScales):
        return HOPPER_FOUR_BIT_TILINGS if gpu == HOPPER else _OTHER_FOUR_BIT_TILINGS
    return HOPPER_TILINGS if gpu == HOPPER else _OTHER_TILINGS


def _multiply(
    x: Activations,
    matrices: Matrices,
    out: Activations,
    tiles: ExpertTiles,
    parts: int,
    top_k: int,
    rows: int,
    group: int,
    tiling: Tiling,
    activation: Activation,
    fixed_order: bool,
) -> None:
    x_values, x_scales = x[:2] if isinstance(x, Quantized) else (x.contiguous(), None)
    out_values, out_scales = out[:2] if isinstance(out, Quantized) else (out, None)
    outputs, (values, scales, bias) = out_values.shape[1], matrices
    weight: tuple[Any, ...]  # with its scales, and its rows' scales
    if isinstance(scales, GroupScales):
        weight = values, scales.scales, scales.row_scales
    else:
        weight = weight_tiles(values, parts, tiling.columns), scales, None
    _grouped_product[(len(tiles.tiles) * -(-outputs // tiling.columns),)](
        x_values,
        x_scales,
        *weight,
        bias,
        out_values,
        out_scales,
        tiles.slots,
        tiles.tiles,
        N=outputs,
        K=x_values.shape[1],
        TOP_K=top_k,
        X_BLOCKS=x_scales is not None and (parts == 1 or matrices.per_block),
        WEIGHT_BLOCKS=matrices.per_block,
        GROUP_SIZE=scales.group if isinstance(scales, GroupScales) else None,
        PARTS=parts,
        COLUMNS=tiling.columns,
        ROWS=rows,
        GROUP=group,
        ACTIVATION=activation.kind,
        ALPHA=activation.alpha,
        LIMIT=activation.limit,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        enable_fp_fusion=not fixed_order,  # each height of tile might fuse other operations
    )
