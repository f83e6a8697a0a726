"""The MLP's first product and its activation in one kernel, so gate and up never reach memory.

The tiles are sized for Hopper's shared memory, and are loaded by its tensor copy engine.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from model_runtime.kernels.activation import activate
from model_runtime.kernels.gpu import multiprocessors
from model_runtime.kernels.operands import Activations, Quantized
from model_runtime.kernels.products.plain_product import (
    GROUP,
    HOPPER_TILES,
    Tile,
    corner_of,
    quickest_tile,
)
from model_specs.spec import SILU, Activation

_LARGEST = HOPPER_TILES[0]  # half of a tile's columns are the gate's
# cuBLAS fits its tiles to the shape, and wins when ours leave more of the GPU idle than this.
_MOST_IDLE, _FEWEST_TOKENS = 0.04, 1024


@triton.jit(do_not_specialize=["tokens"])
def _gated_product(
    x: tl.tensor_descriptor,  # [tokens, K]
    weight: tl.tensor_descriptor,  # [2 (gate, up), N, K]
    out: tl.tensor_descriptor,  # [tokens, N]
    x_scale_ptr: tl.tensor,  # None unless the operands are FP8, like the next
    weight_scale_ptr: tl.tensor,
    tokens: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    PROGRAMS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = out.block_shape[0]
    COLUMNS: tl.constexpr = out.block_shape[1]
    STEP: tl.constexpr = x.block_shape[1]
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(N, COLUMNS)
    # Flattened, so that a tile's first loads overlap the end of the tile before.
    for tile in tl.range(tl.program_id(0), down * across, PROGRAMS, flatten=True):
        row, column = corner_of(tile, down, across, GROUP)
        row, column = row * ROWS, column * COLUMNS
        sums = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for k in range(tl.cdiv(K, STEP)):
            both = weight.load([0, column, k * STEP]).reshape(2 * COLUMNS, STEP)
            sums = tl.dot(x.load([row, k * STEP]), both.T, sums)
        gate, up = sums.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        if x_scale_ptr is not None:
            rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
            scale = tl.load(x_scale_ptr + rows, rows < tokens)[:, None]
            inside = None if N % COLUMNS == 0 else columns < N
            gate = gate * scale * tl.load(weight_scale_ptr + columns, inside)[None, :]
            up = up * scale * tl.load(weight_scale_ptr + N + columns, inside)[None, :]
        active = activate(gate, up, ACTIVATION, ALPHA, LIMIT, ROUGH=True)
        out.store([row, column], active.to(tl.bfloat16))


class GatedProduct:
    """`gated_activation` of a product with `weight` [2 * size, hidden], in bf16."""

    def __init__(
        self,
        weight: Tensor,
        scale: Tensor | None,
        activation: Activation = SILU,
        fixed_order: bool = False,
    ) -> None:
        self._activation, self._fixed_order = activation, fixed_order
        self._size, self._hidden = len(weight) // 2, weight.shape[1]
        self._scale, self._step = scale, 128 // weight.element_size()
        halves = weight.view(2, self._size, self._hidden)
        self._weights = {
            tile: TensorDescriptor.from_tensor(halves, [2, tile.columns // 2, self._step])
            for tile in HOPPER_TILES
        }
        self._programs = multiprocessors(weight.device)

    def __call__(self, x: Activations, tile: Tile = _LARGEST) -> Tensor:
        values, scales = x[:2] if isinstance(x, Quantized) else (x, None)
        out = values.new_empty((len(values), self._size), dtype=torch.bfloat16)
        _gated_product[(self._programs,)](
            TensorDescriptor.from_tensor(values, [tile.rows, self._step]),
            self._weights[tile],
            TensorDescriptor.from_tensor(out, [tile.rows, tile.columns // 2]),
            scales,
            self._scale,
            tokens=len(values),
            N=self._size,
            K=self._hidden,
            GROUP=GROUP,
            PROGRAMS=self._programs,
            ACTIVATION=self._activation.kind,
            ALPHA=self._activation.alpha,
            LIMIT=self._activation.limit,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=not self._fixed_order,  # each tile might fuse other operations
        )
        return out

    def where_suitable(self, x: Activations) -> Tensor | None:
        """It rounds unlike the two kernels that it replaces, so a fixed order always takes it."""
        tokens, outputs = len(x.values if isinstance(x, Quantized) else x), 2 * self._size
        if self._fixed_order:
            return self(x, quickest_tile(HOPPER_TILES, tokens, outputs, self._programs))
        if tokens < _FEWEST_TOKENS:
            return None
        tiles = -(-tokens // _LARGEST.rows) * -(-outputs // _LARGEST.columns)
        room = -(-tiles // self._programs) * self._programs * _LARGEST.rows * _LARGEST.columns
        return self(x) if tokens * outputs >= (1 - _MOST_IDLE) * room else None


def gated_product(
    weight: Tensor, scale: Tensor | None, activation: Activation = SILU, fixed_order: bool = False
) -> Callable[[Activations], Tensor | None] | None:
    """Compiled and ready, or None if rows do not start at multiples of 16 bytes."""
    if len(weight) % 16 or weight[0].nbytes % 16:
        return None
    product, row = GatedProduct(weight, scale, activation, fixed_order), weight[:1]
    product(row if scale is None else Quantized(row, scale, torch.bfloat16))
    return product.where_suitable
