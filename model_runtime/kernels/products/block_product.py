"""A linear layer's product in FP8, with a scale for each block of weights and of activations."""

import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.gpu import HOPPER, capability
from model_runtime.kernels.operands import FEWEST_FP8_ROWS, Quantized
from model_runtime.kernels.products.tile_product import (
    Tiling,
    group_size,
    multiply_tile,
    tile_of_program,
    weight_tiles,
)

# By a tile's rows. Few tokens take narrow tiles, so that every multiprocessor reads weights.
_HOPPER = {16: Tiling(32, 4, 6), 64: Tiling(64, 4, 4), 128: Tiling(128, 4, 3)}
_OTHERS = {16: Tiling(32, 4, 4), 64: Tiling(64, 4, 3), 128: Tiling(128, 8, 2)}


@triton.jit(do_not_specialize=["tokens"])
def _block_product(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    weight: tl.tensor_descriptor,
    weight_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = weight.block_shape[1]
    tile, column = tile_of_program(N, COLUMNS, GROUP)
    if tile * ROWS < tokens:
        rows, columns = tile * ROWS + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)[None, :]
        real = rows < tokens
        sums = multiply_tile(
            x_ptr, x_scale_ptr, rows, real, weight, weight_scale_ptr, 0, column, N, K, True, True
        )
        at = rows.to(tl.int64)[:, None] * N + columns
        tl.store(out_ptr + at, sums, real[:, None] & (columns < N))


def block_product(
    x: Quantized, weight: Tensor, scales: Tensor, fixed_order: bool = False
) -> Tensor:
    tokens, (outputs, inputs) = len(x.values), weight.shape
    rows = 16 if tokens <= 32 else 64 if tokens <= 512 else 128
    if fixed_order:
        rows = max(rows, FEWEST_FP8_ROWS)
    tiling = (_HOPPER if capability(weight.device) == HOPPER else _OTHERS)[rows]
    group = group_size(weight.nbytes) if rows == 128 else 1
    out = weight.new_empty((tokens, outputs), dtype=x.dtype)
    _block_product[(-(-tokens // (rows * group)) * group * -(-outputs // tiling.columns),)](
        x.values,
        x.scales,
        weight_tiles(weight, 1, tiling.columns),
        scales,
        out,
        tokens,
        N=outputs,
        K=inputs,
        ROWS=rows,
        GROUP=group,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out
