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
from model_runtime.kernels.operands import Activations, Quantized
from model_specs.spec import SILU, Activation

_TILE = 128  # tokens, outputs, and bytes of input in each iteration
_GROUP = 16  # rows of tiles that run together, and so share weights in the L2 cache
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
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    GROUP: tl.constexpr,
    PROGRAMS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    down, across = tl.cdiv(tokens, TILE), tl.cdiv(N, TILE)
    # Flattened, so that a tile's first loads overlap the end of the tile before.
    for tile in tl.range(tl.program_id(0), down * across, PROGRAMS, flatten=True):
        first, place = tile // (GROUP * across) * GROUP, tile % (GROUP * across)
        height = tl.minimum(down - first, GROUP)
        row, column = (first + place % height) * TILE, place // height * TILE
        sums = tl.zeros((TILE, 2 * TILE), tl.float32)
        for k in range(tl.cdiv(K, STEP)):
            both = weight.load([0, column, k * STEP]).reshape(2 * TILE, STEP)
            sums = tl.dot(x.load([row, k * STEP]), both.T, sums)
        gate, up = sums.reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        if x_scale_ptr is not None:
            rows, columns = row + tl.arange(0, TILE), column + tl.arange(0, TILE)
            scale = tl.load(x_scale_ptr + rows, rows < tokens)[:, None]
            inside = None if N % TILE == 0 else columns < N
            gate = gate * scale * tl.load(weight_scale_ptr + columns, inside)[None, :]
            up = up * scale * tl.load(weight_scale_ptr + N + columns, inside)[None, :]
        active = activate(gate, up, ACTIVATION, ALPHA, LIMIT, ROUGH=True)
        out.store([row, column], active.to(tl.bfloat16))


class GatedProduct:
    """`gated_activation` of a product with `weight` [2 * size, hidden], in bf16."""

    def __init__(self, weight: Tensor, scale: Tensor | None, activation: Activation = SILU) -> None:
        self._activation = activation
        self._size, self._hidden = len(weight) // 2, weight.shape[1]
        self._scale, self._step = scale, _TILE // weight.element_size()
        halves = weight.view(2, self._size, self._hidden)
        self._weight = TensorDescriptor.from_tensor(halves, [2, _TILE, self._step])
        self._programs = torch.cuda.get_device_properties(weight.device).multi_processor_count

    def __call__(self, x: Activations) -> Tensor:
        values, scales = x[:2] if isinstance(x, Quantized) else (x, None)
        out = values.new_empty((len(values), self._size), dtype=torch.bfloat16)
        _gated_product[(self._programs,)](
            TensorDescriptor.from_tensor(values, [_TILE, self._step]),
            self._weight,
            TensorDescriptor.from_tensor(out, [_TILE, _TILE]),
            scales,
            self._scale,
            tokens=len(values),
            N=self._size,
            K=self._hidden,
            TILE=_TILE,
            STEP=self._step,
            GROUP=_GROUP,
            PROGRAMS=self._programs,
            ACTIVATION=self._activation.kind,
            ALPHA=self._activation.alpha,
            LIMIT=self._activation.limit,
            num_warps=8,
            num_stages=4,
        )
        return out

    def where_faster(self, x: Activations) -> Tensor | None:
        tokens = len(x.values if isinstance(x, Quantized) else x)
        if tokens < _FEWEST_TOKENS:
            return None
        tiles = -(-tokens // _TILE) * -(-self._size // _TILE)
        room = -(-tiles // self._programs) * self._programs * _TILE**2
        return self(x) if tokens * self._size >= (1 - _MOST_IDLE) * room else None


def gated_product(
    weight: Tensor, scale: Tensor | None, activation: Activation = SILU
) -> Callable[[Activations], Tensor | None] | None:
    """Compiled and ready, or None if rows do not start at multiples of 16 bytes."""
    if len(weight) % 16 or weight[0].nbytes % 16:
        return None
    product, row = GatedProduct(weight, scale, activation), weight[:1]
    product(row if scale is None else Quantized(row, scale, torch.bfloat16))
    return product.where_faster
