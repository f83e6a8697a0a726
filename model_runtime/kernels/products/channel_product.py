"""A linear layer's product in FP8 for a few tokens on Hopper, where it only waits for its weights.

The weights are the tensor cores' tall operand, which has 64 rows or more, and the tokens are the
narrow one. A matrix with few outputs would then leave most multiprocessors without a tile, so it is
folded: [N, K] is read as [2N, K / 2], and the tokens likewise. A tile multiplies every half of its
outputs' weights by every half of a token, and adds up the pairs that belong together. That splits
K without a second kernel, and without partial sums in memory.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from model_runtime.kernels.early_launch import prefetch, starts_early, take_turn
from model_runtime.kernels.gpu import multiprocessors
from model_runtime.kernels.operands import Quantized

_SHARED_BYTES = 216 << 10  # of a multiprocessor, less what programs need besides
_DEEPEST = 1536  # inputs in the pipeline
_PREFETCH_BYTES = 8 << 20  # about what memory delivers while the kernel before it runs


class Tiling(NamedTuple):
    height: int  # rows of the folded weights
    fold: int
    step: int  # inputs in each iteration
    stages: int
    prefetched: int  # bytes of the whole matrix


@triton.jit(do_not_specialize=["tokens"])
def _channel_product(
    x: tl.tensor_descriptor,  # [tokens * FOLD, length]
    weight: tl.tensor_descriptor,  # [outputs * FOLD, length]
    weight_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    weight_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # or None
    out_ptr: tl.tensor,
    tokens: int,
    outputs: int,
    length: int,
    ahead: int,  # bytes to prefetch of each folded row, a multiple of 32
    FOLD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = weight.block_shape[0]
    WIDTH: tl.constexpr = x.block_shape[0]
    STEP: tl.constexpr = x.block_shape[1]
    first = tl.program_id(0) * HEIGHT
    if EARLY and ahead > 0:
        thread = tl.arange(0, 2 * HEIGHT)
        row = tl.minimum(first + thread // 2, outputs * FOLD - 1).to(tl.int64)
        prefetch(weight_ptr + row * length + thread % 2 * (ahead // 2), ahead // 2)
    take_turn(EARLY)

    output = first // FOLD + tl.arange(0, HEIGHT // FOLD)[:, None]
    token = tl.arange(0, WIDTH // FOLD)[None, :]
    weight_scales = tl.load(weight_scale_ptr + output, output < outputs)
    x_scales = tl.load(x_scale_ptr + token, token < tokens)
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for k in range(0, length, STEP):
        sums = tl.dot(weight.load([first, k]), x.load([0, k]).T, sums)
    if FOLD > 1:
        together = tl.arange(0, HEIGHT)[:, None] % FOLD == tl.arange(0, WIDTH)[None, :] % FOLD
        sums = tl.sum(tl.where(together, sums, 0.0).reshape(HEIGHT, WIDTH // FOLD, FOLD), 2)
        sums = tl.sum(sums.reshape(HEIGHT // FOLD, FOLD, WIDTH // FOLD), 1)
    sums = sums * x_scales * weight_scales
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + output, output < outputs).to(tl.float32)
    tl.store(out_ptr + token * outputs + output, sums, (token < tokens) & (output < outputs))


@cache
def choose_tiling(outputs: int, inputs: int, rows: int, device: torch.device) -> Tiling:
    """The tallest tile that keeps two thirds of the GPU busy, since each tile reads all the tokens.

    Its pipeline is as deep as lets all programs run at once: a last few would find no others to
    keep the memory busy.
    """
    processors = multiprocessors(device)
    enough = processors * 2 // 3
    height = 128 if outputs >= 128 * enough else 64
    fold = 2 if outputs < 64 * enough and inputs % 32 == 0 else 1
    side_by_side = -(-outputs * fold // (height * processors))
    depth = min(_SHARED_BYTES // (side_by_side * (height + rows * fold)), _DEEPEST)
    step = 256 if depth >= 3 * 256 else 128
    return Tiling(height, fold, step, max(depth // step, 3), _PREFETCH_BYTES)


def tile_rows(tokens: int) -> int:
    return max(1 << (tokens - 1).bit_length(), 16)


def channel_product(
    x: Quantized,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    tokens, (outputs, inputs) = len(x.values), weight.shape
    rows, early = tile_rows(tokens), starts_early(x.values)
    height, fold, step, stages, prefetched = tiling or choose_tiling(
        outputs, inputs, rows, weight.device
    )
    length, out = inputs // fold, weight.new_empty((tokens, outputs), dtype=x.dtype)
    _channel_product[(-(-outputs * fold // height),)](
        TensorDescriptor.from_tensor(x.values.view(-1, length), [rows * fold, step]),
        TensorDescriptor.from_tensor(weight.view(-1, length), [height, step]),
        weight,
        x.scales,
        scales,
        bias,
        out,
        tokens,
        outputs,
        length,
        ahead=min(prefetched // (outputs * fold), length) // 128 * 128,
        FOLD=fold,
        EARLY=early,
        launch_pdl=early,
        num_warps=height // 16,
        num_stages=stages,
    )
    return out
