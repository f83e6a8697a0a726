"""The loop that the products of experts and of block FP8 share."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from model_specs.formats.quantization import BLOCK

_BLOCK = tl.constexpr(BLOCK)
# A scale is raised to this, so that the sums stay finite when they are divided by it. What a block
# with a smaller scale adds is negligible either way.
_LEAST_SCALE = tl.constexpr(1e-24)


class Tiling(NamedTuple):
    columns: int
    warps: int
    stages: int


def weight_tiles(weight: Tensor, parts: int, columns: int) -> TensorDescriptor:
    """For matrices [M, parts * N, K]. A tile has `columns` of each part, and 128 bytes of K.

    Hopper's tensor copy engine fetches them. For older GPUs Triton turns that into plain loads.
    """
    rows, size = weight.shape[-2] // parts, weight.shape[-1]
    shape, strides = [weight.numel() // (rows * size), rows, size], [rows * size, size, 1]
    return TensorDescriptor(weight, shape, strides, [parts, columns, 128 // weight.element_size()])


@triton.jit
def multiply_tile(
    x_ptr: tl.tensor,  # [any, K]
    x_scale_ptr: tl.tensor,  # None unless the operands are FP8, like weight_scale_ptr
    rows: tl.tensor,  # of x
    real: tl.tensor,  # which of them exist
    weight: tl.tensor_descriptor,
    weight_scale_ptr: tl.tensor,
    matrix: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    X_BLOCKS: tl.constexpr,  # x has a scale for each block, and not for each row
    WEIGHT_BLOCKS: tl.constexpr,  # likewise; it needs X_BLOCKS
) -> tl.tensor:
    """x's rows times one tile of `weight_tiles`: [rows, parts * columns] in float32.

    With block scales the sums are kept in units of the current block's scale, and converted before
    each block. Adding up scaled products would take twice the registers, and so half the tile.
    """
    ROWS: tl.constexpr = rows.shape[0]
    PARTS: tl.constexpr = weight.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[1]
    STEP: tl.constexpr = weight.block_shape[2]
    STEPS: tl.constexpr = (K + STEP - 1) // STEP
    inner = tl.arange(0, STEP)[None, :]
    x_ptrs = x_ptr + rows.to(tl.int64)[:, None] * K + inner
    sums = tl.zeros((ROWS, PARTS * COLUMNS), tl.float32)
    if X_BLOCKS:
        x_scale_ptrs, unit = x_scale_ptr + rows * STEPS, tl.full((ROWS, PARTS), 1.0, tl.float32)
        x_scale = tl.load(x_scale_ptrs, real, 1.0)
        weight_scale = tl.full((PARTS,), 1.0, tl.float32)
    if WEIGHT_BLOCKS:
        block = (matrix * PARTS + tl.arange(0, PARTS)) * tl.cdiv(N, _BLOCK) + column // _BLOCK
        weight_scale_ptrs = weight_scale_ptr + block * STEPS
        weight_scale = tl.load(weight_scale_ptrs)

    for step in range(STEPS):
        inside = real[:, None] if K % STEP == 0 else real[:, None] & (step * STEP + inner < K)
        x = tl.load(x_ptrs + step * STEP, inside, 0.0)
        tile = weight.load([matrix * PARTS, column, step * STEP]).reshape(PARTS * COLUMNS, STEP)
        if X_BLOCKS:
            scale = tl.maximum(x_scale[:, None] * weight_scale[None, :], _LEAST_SCALE)
            sums, unit = _scale_parts(sums, unit / scale), scale
            # The next block's scales arrive while this one is multiplied.
            following = tl.minimum(step + 1, STEPS - 1)
            x_scale = tl.load(x_scale_ptrs + following, real, 1.0)
            if WEIGHT_BLOCKS:
                weight_scale = tl.load(weight_scale_ptrs + following)
        sums = tl.dot(x, tile.T, sums, input_precision="ieee")

    if X_BLOCKS:
        sums = _scale_parts(sums, unit)
    elif x_scale_ptr is not None:
        sums *= tl.load(x_scale_ptr + rows, real, 1.0)[:, None]
    if weight_scale_ptr is not None and not WEIGHT_BLOCKS:
        sums *= load_for_outputs(weight_scale_ptr, matrix, column, N, PARTS, COLUMNS)
    return sums


@triton.jit
def load_for_outputs(
    values_ptr: tl.tensor,  # [M, PARTS * N]
    matrix: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A value for each column of a tile, [1, parts * columns]."""
    lane = tl.arange(0, PARTS * COLUMNS)
    output = column + lane % COLUMNS
    at = (matrix * PARTS + lane // COLUMNS) * N + output
    return tl.load(values_ptr + at, None if N % COLUMNS == 0 else output < N)[None, :]


@triton.jit
def _scale_parts(sums: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """[rows, parts * columns] times [rows, parts]."""
    if factors.shape[1] == 1:
        scaled = sums * factors
    else:
        parts = sums.reshape(sums.shape[0], factors.shape[1], sums.shape[1] // factors.shape[1])
        scaled = (parts * factors[:, :, None]).reshape(sums.shape)
    return scaled


@triton.jit
def tile_of_program(N: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """A tile of rows, and a first column. GROUP tiles of rows run together and share weights."""
    ACROSS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    group, place = tl.program_id(0) // (GROUP * ACROSS), tl.program_id(0) % (GROUP * ACROSS)
    return group * GROUP + place % GROUP, place // GROUP * COLUMNS


def group_size(matrix_bytes: int) -> int:
    """A small matrix stays in the L2 cache by itself."""
    return 8 if matrix_bytes > 8 << 20 else 1
