"""The attention kernels at Llama-3.1-8B's shape, beside cuDNN: python -m benchmarks.kernels"""

import numpy as np
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from model_runtime.cache.pool import KvPool
from model_runtime.kernels.attention.decode_attention import decode_attention
from model_runtime.kernels.attention.prefill_attention import prefill_attention
from model_runtime.kernels.operands import FP8, Flat, Pages, Splits
from model_runtime.step.context_splits import count_parts, list_parts
from model_runtime.step.inputs import lay_flat

HEADS, KV_HEADS, SIZE, PAGE = 32, 8, 128, 32


def _randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def paged(sequences: int, length: int, dtype: torch.dtype) -> tuple[torch.Tensor, Pages]:
    each = -(-length // PAGE)
    starts = torch.arange(sequences, dtype=torch.int32, device="cuda") * each
    blocks = torch.randperm(sequences * each, dtype=torch.int32, device="cuda")
    pages = Pages(torch.full_like(starts, length), starts, blocks)
    return _randn(2, len(blocks), KV_HEADS, PAGE, SIZE).to(dtype), pages


def splits_of(cache: torch.Tensor, pages: Pages) -> Splits:
    lengths, pool = pages.lengths.cpu().numpy(), KvPool(cache[None], range(KV_HEADS))
    lists = list_parts(lengths, count_parts(lengths, pool))
    parts, merges = (torch.from_numpy(x).to(pages.lengths) for x in lists)
    return Splits(parts, merges if len(merges) else None)


def decode_terabytes(sequences: int, length: int, dtype: torch.dtype = torch.bfloat16) -> float:
    (cache, pages), q = paged(sequences, length, dtype), _randn(sequences, HEADS, SIZE)
    splits, out = splits_of(cache, pages), torch.empty_like(q)
    milliseconds: float = do_bench(lambda: decode_attention(q, cache, pages, splits, out), 5, 30)
    return sequences * length * KV_HEADS * SIZE * 2 * dtype.itemsize / milliseconds / 1e9


def flat_layout(sizes: list[int], lengths: list[int]) -> Flat | None:
    parts = lay_flat(np.array(sizes), np.array(lengths), room=1 << 30)
    return Flat(*(torch.from_numpy(x).int().cuda() for x in parts)) if len(parts[0]) else None


def prefill_teraflops(sequences: int, length: int, dtype: torch.dtype = torch.bfloat16) -> float:
    (cache, pages), q = paged(sequences, length, dtype), _randn(sequences * length, HEADS, SIZE)
    starts = torch.arange(sequences + 1, dtype=torch.int32, device="cuda") * length
    flat, out = flat_layout([length] * sequences, [length] * sequences), torch.empty_like(q)
    milliseconds: float = do_bench(
        lambda: prefill_attention(q, cache, pages, starts, out, flat), 5, 30
    )
    return 2 * sequences * length**2 * HEADS * SIZE / milliseconds / 1e9


def cudnn_teraflops(sequences: int, length: int) -> float:
    """Of contiguous tensors, with a plan for this one length."""
    q, k, v = (_randn(sequences, heads, length, SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        milliseconds: float = do_bench(
            lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), 5, 30
        )
    return 2 * sequences * length**2 * HEADS * SIZE / milliseconds / 1e9


if __name__ == "__main__":
    for shape in [(1024, 192), (256, 1500), (4, 65536)]:
        plain, fp8 = decode_terabytes(*shape), decode_terabytes(*shape, FP8)
        print(f"decode {shape[0]} x {shape[1]}: {plain:.2f} TB/s, FP8 KV {fp8:.2f}")
    for shape in [(64, 128), (8, 1024), (4, 2048), (1, 8192)]:
        plain, fp8 = prefill_teraflops(*shape), prefill_teraflops(*shape, FP8)
        print(
            f"prefill {shape[0]} x {shape[1]}: {plain:.0f} TFLOP/s, FP8 KV {fp8:.0f}, "
            f"cuDNN {cudnn_teraflops(*shape):.0f}"
        )
