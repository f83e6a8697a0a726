"""An encoder's attention in both directions, and its LayerNorm with the residual.

An encoder keeps no KV, so attention reads keys and values where the projection has left them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.attention.softmax_loop import (
    begin,
    is_wide,
    is_widest,
    log2_scale,
    weigh,
)

# Rows per tile, tokens of KV per iteration, warps and pipeline stages. Most texts are short, and
# a taller tile would mostly hold rows past their end.
TILING = (64, 64, 4, 2)
_WIDE_TILING = (64, 32, 4, 1)
_WIDEST_TILING = (32, 16, 4, 1)


@triton.jit(do_not_specialize=["tiles"])
def _encoder_attention(
    qkv_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tiles: int,  # for each sequence; those past a shorter one's end have nothing to do
    scale: float,
    H: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # The tiles of one head are neighbours, so that they find its keys and values in the cache.
    offset = tl.program_id(0) % tiles * ROWS
    head, sequence = tl.program_id(0) // tiles % H, tl.program_id(0) // tiles // H
    start = tl.load(starts_ptr + sequence)
    count = tl.load(starts_ptr + sequence + 1) - start
    if offset >= count:
        return
    token, column = offset + tl.arange(0, ROWS)[:, None], head * D + tl.arange(0, D)[None, :]
    own = qkv_ptr + start.to(tl.int64) * (3 * H * D)
    q = tl.load(own + token * (3 * H * D) + column, token < count, 0.0)
    sums, top, total = begin(ROWS, D)
    for first in range(0, count, STEP):
        position = first + tl.arange(0, STEP)
        # Past the end, read the last token again: it gets no weight.
        at = own + tl.minimum(position, count - 1)[:, None] * (3 * H * D) + column
        scores = tl.dot(q, tl.trans(tl.load(at + H * D)), input_precision="ieee")
        scores = tl.where(position[None, :] < count, scores, -float("inf"))
        weights, fade, top = weigh(scores, top, scale)
        total = total * fade + tl.sum(weights, 1)
        v = tl.load(at + 2 * H * D)
        sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
    out = out_ptr + start.to(tl.int64) * (H * D)
    tl.store(out + token * (H * D) + column, sums / total[:, None], token < count)


def encoder_attention(qkv: Tensor, starts: Tensor, longest: int) -> Tensor:
    tokens, _, heads, size = qkv.shape
    rows, step, warps, stages = TILING
    if is_wide(qkv):
        rows, step, warps, stages = _WIDEST_TILING if is_widest(qkv) else _WIDE_TILING
    out, tiles = qkv.new_empty(tokens, heads, size), triton.cdiv(longest, rows)
    _encoder_attention[((len(starts) - 1) * heads * tiles,)](
        qkv,
        starts,
        out,
        tiles,
        log2_scale(size),
        H=heads,
        D=size,
        ROWS=rows,
        STEP=step,
        num_warps=warps,
        num_stages=stages,
    )
    return out


@triton.jit
def _add_layer_norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.arange(0, WIDTH)
    inside = column < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    x, residual = tl.load(x_ptr + at, inside, 0.0), tl.load(residual_ptr + at, inside, 0.0)
    wide = (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype).to(tl.float32)
    centred = tl.where(inside, wide - tl.sum(wide) / SIZE, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / SIZE + eps)
    weight = tl.load(weight_ptr + column, inside, 0.0).to(tl.float32)
    bias = tl.load(bias_ptr + column, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + at, centred * scale * weight + bias, inside)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    tokens, size = x.shape
    out, width = torch.empty_like(x), triton.next_power_of_2(size)
    # One warp sums a short row without shared memory.
    warps = min(max(width // 1024, 1), 8)
    _add_layer_norm[(tokens,)](x, residual, weight, bias, out, eps, size, width, num_warps=warps)
    return out
