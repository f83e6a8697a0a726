"""A linear layer's product that sums a token's terms in one order, however many tokens there are.

cuBLAS splits the sums of some shapes, by rules of its own. Here one program takes each sum from its
first term to its last, so the tile may follow the step's size without changing a bit.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.tools.tensor_descriptor import TensorDescriptor

from model_runtime.kernels.gpu import HOPPER, capability, multiprocessors

GROUP = 16  # rows of tiles that run together, and so share weights in the L2 cache


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    time: float  # estimated: its arithmetic, or for a small tile its operands, against the largest


# The fused gate takes these too, so none is lower than FEWEST_FP8_ROWS.
HOPPER_TILES = (
    Tile(128, 256, 8, 4, 1.0),
    Tile(128, 128, 8, 5, 0.57),
    Tile(64, 128, 4, 6, 0.43),
    Tile(64, 64, 4, 8, 0.28),
    Tile(64, 32, 4, 8, 0.21),
)
_OTHER_TILES = (Tile(128, 128, 8, 3, 1.0), Tile(64, 64, 4, 4, 0.4), Tile(16, 32, 4, 6, 0.15))
_WIDE_TILES = (Tile(32, 32, 4, 2, 1.0),)  # without tensor cores


@triton.jit
def corner_of(
    tile: tl.tensor, down: tl.tensor, across: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row and the column of a tile, among `down` by `across`."""
    first, place = tile // (GROUP * across) * GROUP, tile % (GROUP * across)
    height = tl.minimum(down - first, GROUP)
    return first + place % height, place // height


@triton.jit(do_not_specialize=["tokens", "steps"])
def _plain_product(
    x: tl.tensor_descriptor,  # [tokens, K]
    weight: tl.tensor_descriptor,  # [outputs, K]
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    outputs: int,
    steps: int,
    GROUP: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = x.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[0]
    STEP: tl.constexpr = x.block_shape[1]
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(outputs, COLUMNS)
    # Flattened, so that a tile's first loads overlap the end of the tile before.
    for tile in tl.range(tl.program_id(0), down * across, PROGRAMS, flatten=True):
        row, column = corner_of(tile, down, across, GROUP)
        row, column = row * ROWS, column * COLUMNS
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            weights = weight.load([column, step * STEP])
            sums = tl.dot(x.load([row, step * STEP]), weights.T, sums, input_precision="ieee")
        rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        if bias_ptr is not None:
            sums += tl.load(bias_ptr + columns, columns < outputs).to(tl.float32)
        inside = (rows < tokens) & (columns < outputs)
        tl.store(out_ptr + rows.to(tl.int64) * outputs + columns, sums, inside)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if spare := -x.shape[1] % (16 // x.itemsize):  # rows must start at multiples of 16 bytes
        x, weight = F.pad(x, (0, spare)), F.pad(weight, (0, spare))
    (tokens, inputs), outputs, step = x.shape, len(weight), 128 // x.itemsize
    programs, out = multiprocessors(x.device), x.new_empty(tokens, outputs)
    tile = quickest_tile(_tiles(x), tokens, outputs, programs)
    _plain_product[(programs,)](
        TensorDescriptor.from_tensor(x.contiguous(), [tile.rows, step]),
        TensorDescriptor.from_tensor(weight, [tile.columns, step]),
        bias,
        out,
        tokens,
        outputs,
        steps=-(-inputs // step),
        GROUP=GROUP,
        PROGRAMS=programs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@cache
def quickest_tile(tiles: tuple[Tile, ...], tokens: int, outputs: int, programs: int) -> Tile:
    def time(tile: Tile) -> float:
        count = -(-tokens // tile.rows) * -(-outputs // tile.columns)
        return -(-count // programs) * tile.time

    return min(tiles, key=time)


def _tiles(x: Tensor) -> tuple[Tile, ...]:
    gpu = capability(x.device)
    if x.is_cuda and (x.dtype == torch.float32 or gpu < (8, 0)):
        return _WIDE_TILES
    return HOPPER_TILES if gpu == HOPPER else _OTHER_TILES
