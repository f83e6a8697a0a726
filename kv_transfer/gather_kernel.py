"""Copies scattered KV blocks from one pool to another on the GPU."""

import torch
import triton
import triton.language as tl

TILE = 4096


# Every integer is declared 64-bit whatever its value, and is a multiple of 16, as block sizes are
# (and head sizes are even). So one compiled kernel, with 128-bit accesses, serves every pool.
@triton.jit
def gather_kernel(
    source: tl.tensor,
    target: tl.tensor,
    pairs: tl.tensor,
    source_plane_stride: tl.int64,
    source_block_stride: tl.int64,
    target_plane_stride: tl.int64,
    target_block_stride: tl.int64,
    run: tl.int64,  # the contiguous elements of one block in one plane (a layer's K or V)
    TILE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(run, TILE).to(tl.int32)
    pair = tl.program_id(0) // tiles
    plane = tl.program_id(1).to(tl.int64)
    source += plane * source_plane_stride + tl.load(pairs + 2 * pair) * source_block_stride
    target += plane * target_plane_stride + tl.load(pairs + 2 * pair + 1) * target_block_stride
    offsets = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    inside = offsets < run
    tl.store(target + offsets, tl.load(source + offsets, mask=inside), mask=inside)


def gather(source: torch.Tensor, target: torch.Tensor, pairs: torch.Tensor) -> None:
    """The kernel for `kv_transfer.copier.gather`."""
    source, target = source.view(torch.int16), target.view(torch.int16)  # any dtype, as bits
    layers, halves, _, heads, block_size, head_size = source.shape
    run = heads * block_size * head_size
    grid = (len(pairs) * triton.cdiv(run, TILE), layers * halves)
    strides = (*source.stride()[1:3], *target.stride()[1:3])
    gather_kernel[grid](source, target, pairs, *strides, run, TILE=TILE)
