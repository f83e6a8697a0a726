"""RoPE and paged attention.

T is tokens, S sequences, H query heads, G KV heads and D the head size.
`cache` is one layer of the pool: [2, block, G, token, D]. Its blocks may lie apart, by a whole
number of [token, D] tiles. With a `window`, a query sees so many tokens, itself included, and
the blocks before them must not be read. `sinks` [H] are scores that take a share of the softmax.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from model_runtime.kernels.operands import FP8, FP8_MAX, Flat, Pages, Splits, Tiles
from model_runtime.kernels.reference.padded_reads import padded_reads
from model_runtime.kernels.reference.pointwise import rms_norm


def rope_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    slots: Tensor,
    cache: Tensor | None,
    norms: tuple[Tensor, Tensor | None] | None,
    eps: float,
    q_scale: float = 1.0,
    v_norm: bool = False,
) -> Tensor:
    """Rotates q and k, writes k and v to the cache and returns q [T, H, D]. May overwrite qkv.

    qkv is [T, H + 2G, D]. cos_sin [position, R] holds the cosines and then the sines, for the first
    R values of a head; the others do not turn.
    A slot is block * block_size + token; -1 marks padding.
    `norms` are weights for an RMSNorm of q and of k.
    Attention divides its scores by sqrt(D), so a model with another scale has it in `q_scale`.
    `v_norm` is an RMSNorm of v, with no weight. Without a cache, G is 0.
    """
    groups = 0 if cache is None else cache.shape[2]
    heads = qkv.shape[1] - 2 * groups
    qk, v = qkv[:, : heads + groups], qkv[:, heads + groups :]
    q, k = qk[:, :heads], qk[:, heads:]
    if norms is not None:
        pairs = zip((q, k), norms, strict=True)
        qk = torch.cat([rms_norm(x, weight, eps) for x, weight in pairs if weight is not None], 1)
    cos, sin = cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
    low, high, still = qk.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    turned = low * cos - high * sin, high * cos + low * sin
    qkv[:, : heads + groups] = torch.cat([*turned, still], dim=-1)
    if q_scale != 1:
        q *= q_scale
    if cache is None:
        return q

    if v_norm:
        v[:] = F.rms_norm(v, v.shape[-1:], eps=eps)
    kv, block_size = qkv[:, heads:].view(len(qkv), 2, groups, -1), cache.shape[3]
    if slots.min() < 0:
        kv, slots = kv[slots >= 0], slots[slots >= 0]
    if cache.dtype == FP8:  # unscaled, so it saturates
        kv = kv.clamp(-FP8_MAX, FP8_MAX).to(FP8)
    cache[:, slots // block_size, :, slots % block_size] = kv
    return q


def _rows(half: Tensor) -> Tensor:
    """A layer's K or V as [rows, D], with whatever lies between its blocks."""
    blocks, groups, block_size, size = half.shape
    rows = ((blocks - 1) * half.stride(0) + (groups - 1) * half.stride(1)) // size + block_size
    return half.as_strided((rows, size), (size, 1))


def gather_blocks(cache: Tensor, blocks: Tensor) -> Tensor:
    """The KV of blocks [S, N], as [2, S, G, N * block_size, D]."""
    _, _, groups, block_size, size = cache.shape
    per_block, per_head = (stride // (block_size * size) for stride in cache.stride()[1:3])
    heads = torch.arange(groups, device=blocks.device)[:, None]
    tiles = blocks[:, None, :] * per_block + heads * per_head
    both = cache.new_empty(2, tiles.numel(), block_size, size)
    for half, target in zip(cache, both, strict=True):
        torch.index_select(_rows(half).view(-1, block_size, size), 0, tiles.flatten(), out=target)
    return both.view(2, len(blocks), groups, blocks.shape[1] * block_size, size)


def decode_attention(
    q: Tensor,
    cache: Tensor,
    pages: Pages,
    splits: Splits,
    out: Tensor,
    tiles: Tiles | None = None,
    meanwhile: Callable[[], None] | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Attention of each sequence's last token, q [S, H, D], into `out` of the same shape.

    `splits` is how a kernel should cut the contexts, and may list more sequences than q has.
    `tiles` is what it need read only once. Neither changes the result. `meanwhile` queues
    independent work, which a kernel should run beside its own.
    """
    if meanwhile is not None:
        meanwhile()
    groups, size = cache.shape[2], q.shape[2]
    k, v = _rows(cache[0]), _rows(cache[1])
    wide = q.to(torch.promote_types(q.dtype, torch.float32))  # 16 bits are too few for scores
    for reads in padded_reads(wide, cache, pages, window):
        shape = len(reads.rows) * groups, -1, size
        grouped = wide.index_select(0, reads.rows).view(shape)  # [S * G, H / G, D]
        keys = k.index_select(0, reads.at).view(shape).to(wide.dtype)
        scores = torch.baddbmm(reads.bias, grouped, keys.mT, alpha=size**-0.5)
        weights = softmax(scores.view(len(reads.rows), q.shape[1], 1, -1), sinks).view_as(scores)
        if v.dtype != wide.dtype:
            sums = weights @ v.index_select(0, reads.at).view(shape).to(wide.dtype)
        else:  # the same, without copying V out first
            sums = F.embedding_bag(
                reads.bags, v, reads.bag_starts, mode="sum", per_sample_weights=weights.view(-1)
            )
        out.index_copy_(0, reads.rows, sums.view(-1, *q.shape[1:]).to(out.dtype))


def prefill_attention(
    q: Tensor,
    cache: Tensor,
    pages: Pages,
    query_starts: Tensor,
    out: Tensor,
    flat: Flat | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    reach: Tensor | None = None,
) -> None:
    """Causal attention of chunks, each at the end of its sequence, into `out` [T, H, D].

    Sequence s has the rows query_starts[s] to query_starts[s + 1] of q [T, H, D]. `flat` tells
    a kernel that copying the KV out first will pay. It does not change the result.
    With `reach` [T], a query sees up to that position, its own or a later one in its chunk.
    """
    for rows, keys, kv in each_chunk(cache, pages, query_starts, window):
        positions = torch.arange(keys.start, keys.stop, device=q.device)
        k, v = kv.to(q.dtype)
        queries = positions[rows.start - rows.stop :, None]
        visible = positions <= (queries if reach is None else reach[rows, None])
        if window:
            visible &= positions > queries - window
        chunk = q[None, rows].transpose(1, 2)
        out[rows] = _attention(chunk, k, v, visible, sinks)[0].transpose(0, 1)


def each_chunk(
    cache: Tensor, pages: Pages, query_starts: Tensor, window: int | None
) -> Iterator[tuple[slice, range, Tensor]]:
    """Its rows of the queries, the positions whose KV it may read, and that KV [2, 1, G, N, D]."""
    bounds, block_size = query_starts.tolist(), cache.shape[3]
    for first, end, length, start in zip(
        bounds, bounds[1:], pages.lengths.tolist(), pages.starts.tolist(), strict=False
    ):
        before = length - (end - first)
        passed = max(before - window + 1, 0) // block_size if window else 0
        blocks = pages.blocks[None, start + passed : start - (-length // block_size)]
        keys = range(passed * block_size, length)
        yield slice(first, end), keys, gather_blocks(cache, blocks)[..., : len(keys), :]


def _attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, sinks: Tensor | None) -> Tensor:
    """q is [1, H, queries, D], and k and v are [1, G, keys, D]."""
    if sinks is None:
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    # A sink is a key and a value of zeros, whose score comes from the mask.
    mask = F.pad(torch.where(visible, 0, -torch.inf).to(q.dtype), (0, 1)).repeat(len(sinks), 1, 1)
    mask[..., -1] = sinks[:, None]
    k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask[None], enable_gqa=True)


def softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Of scores [S, H, 1, keys]."""
    if sinks is None:
        return scores.softmax(-1)
    total = torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks[:, None, None])
    return (scores - total).exp()
