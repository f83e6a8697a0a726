"""A linear layer's product with 4-bit weights, and the passes that experts share with it.

A small step unpacks the weights in the product's registers. A large one would do that again for
each tile of tokens, so it widens them into a scratch matrix once, and leaves the rest to cuBLAS.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.gpu import HOPPER, capability
from model_runtime.kernels.operands import GroupScales
from model_runtime.kernels.products.four_bit_tile import STEP, multiply_four_bit_tile, unpack_tile
from model_runtime.kernels.products.tile_product import Tiling, load_for_outputs
from model_specs.formats.four_bit import MOST_WIDENED, WIDEN_FROM_TOKENS

# By a tile's rows. Few tokens take narrow tiles, so that more multiprocessors read weights.
HOPPER_TILINGS = {16: Tiling(64, 4, 8), 64: Tiling(64, 4, 6), 128: Tiling(128, 4, 4)}
_OTHER_TILINGS = {16: Tiling(64, 4, 6), 64: Tiling(128, 4, 4)}
_WIDE_TILINGS = {16: Tiling(32, 4, 2)}  # without tensor cores
_FEW_TILES = 132  # then no multiprocessor has a second, to multiply while the first unpacks
_WIDENED_OUTPUTS, _REORDERED = 128, 1024  # of one program


@triton.jit(do_not_specialize=["tokens"])
def _four_bit_product(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS
    real, columns = rows < tokens, column + tl.arange(0, COLUMNS)[None, :]
    sums = multiply_four_bit_tile(
        x_ptr,
        rows,
        real,
        words_ptr,
        scales_ptr,
        row_scales_ptr,
        0,
        column,
        N,
        K,
        GROUP_SIZE,
        1,
        COLUMNS,
    )
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + columns, columns < N).to(tl.float32)
    tl.store(
        out_ptr + rows.to(tl.int64)[:, None] * N + columns, sums, real[:, None] & (columns < N)
    )


@triton.jit(do_not_specialize=["first_tile", "count"])
def _widen(
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [M, count, K]
    first_tile: int,
    count: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    step, matrix = tl.program_id(0), tl.program_id(2)
    column = (first_tile + tl.program_id(1)) * COLUMNS
    tile = unpack_tile(
        words_ptr,
        scales_ptr,
        matrix,
        column,
        step,
        N,
        K,
        GROUP_SIZE,
        1,
        COLUMNS,
        row_scales_ptr is not None,
        out_ptr.dtype.element_ty,
    )
    if row_scales_ptr is not None:
        tile = tile * load_for_outputs(row_scales_ptr, matrix, column, N, 1, COLUMNS).T
    rows = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    inputs = step * STEP + tl.arange(0, STEP)[None, :]
    at = (matrix * count + rows).to(tl.int64) * K + inputs
    tl.store(out_ptr + at, tile, (rows < count) & (inputs < K))


@triton.jit
def _reorder(
    x_ptr: tl.tensor,
    order_ptr: tl.tensor,  # [M, K]
    matrices_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SIZE: tl.constexpr,  # of x's rows
    K: tl.constexpr,
    REPEATS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    if matrices_ptr is not None:
        order_ptr += tl.load(matrices_ptr + row) * K
    source = tl.load(order_ptr + column, column < K, -1)
    values = tl.load(x_ptr + row // REPEATS * SIZE + source, source >= 0, 0.0)
    tl.store(out_ptr + row * K + column, values, column < K)


def four_bit_product(
    x: Tensor, words: Tensor, scales: GroupScales, bias: Tensor | None, fixed_order: bool = False
) -> Tensor:
    x = x.contiguous() if scales.order is None else reorder(x, scales.order)
    if len(x) >= WIDEN_FROM_TOKENS and not fixed_order:
        return multiply_widened(x, words, scales, bias)
    return multiply_packed(x, words, scales, bias, fixed_order)


def multiply_packed(
    x: Tensor, words: Tensor, scales: GroupScales, bias: Tensor | None, fixed_order: bool = False
) -> Tensor:
    (tokens, inputs), outputs = x.shape, words.shape[1]
    tilings = HOPPER_TILINGS if capability(x.device) == HOPPER else _OTHER_TILINGS
    if x.is_cuda and x.dtype == torch.float32:
        tilings = _WIDE_TILINGS
    rows = min(16 if tokens <= 32 else 64 if tokens <= 192 else 128, max(tilings))
    tiling, out = tilings[rows], x.new_empty(tokens, outputs)
    if rows == 128 and -(-tokens // rows) * outputs <= _FEW_TILES * tiling.columns:
        tiling = tiling._replace(columns=tiling.columns // 2)
    _four_bit_product[(-(-tokens // rows), -(-outputs // tiling.columns))](
        x,
        words,
        scales.scales,
        scales.row_scales,
        bias,
        out,
        tokens,
        N=outputs,
        K=inputs,
        GROUP_SIZE=scales.group,
        ROWS=rows,
        COLUMNS=tiling.columns,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        enable_fp_fusion=not fixed_order,  # only some tiles might fuse a row's scale with its bias
    )
    return out


def multiply_widened(x: Tensor, words: Tensor, scales: GroupScales, bias: Tensor | None) -> Tensor:
    """In as few equal slabs of outputs as keep the scratch matrix within MOST_WIDENED."""
    outputs, out = words.shape[1], x.new_empty(len(x), words.shape[1])
    slabs = -(-outputs * x.shape[1] // MOST_WIDENED)
    size = -(-outputs // (slabs * _WIDENED_OUTPUTS)) * _WIDENED_OUTPUTS
    for first in range(0, outputs, size):
        slab = slice(first, first + size)
        weight = widen(words, scales, x.dtype, slab).T
        if bias is None:
            torch.mm(x, weight, out=out[:, slab])
        else:
            torch.addmm(bias[slab], x, weight, out=out[:, slab])
        del weight  # so that the next slab gets the same memory
    return out


def widen(
    words: Tensor, scales: GroupScales, dtype: torch.dtype, slab: slice = slice(None)
) -> Tensor:
    """[..., the slab's outputs, inputs], with the inputs in the codes' order. Unless it ends with
    the matrix, a slab is whole tiles."""
    *matrices, height, outputs, _ = words.shape
    wanted, inputs = range(outputs)[slab], 32 * height
    out = words.new_empty((*matrices, len(wanted), inputs), dtype=dtype)
    tiles = -(-inputs // STEP.value), -(-len(wanted) // _WIDENED_OUTPUTS)
    _widen[(*tiles, *matrices)](
        words,
        scales.scales,
        scales.row_scales,
        out,
        wanted.start // _WIDENED_OUTPUTS,
        len(wanted),
        N=outputs,
        K=inputs,
        GROUP_SIZE=scales.group,
        COLUMNS=_WIDENED_OUTPUTS,
    )
    return out


def reorder(x: Tensor, order: Tensor, matrices: Tensor | None = None) -> Tensor:
    """x's columns in the codes' order. With `matrices`, the output has a row for each of its
    entries, in that matrix's order, and each row of x serves as many of them in turn."""
    rows, inputs = len(x if matrices is None else matrices), order.shape[-1]
    out = x.new_empty(rows, inputs)
    _reorder[(rows, -(-inputs // _REORDERED))](
        x.contiguous(), order, matrices, out, x.shape[1], inputs, rows // len(x), _REORDERED
    )
    return out
