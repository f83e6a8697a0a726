"""References in which a token's result does not depend on the other tokens, on one CPU thread.

A library picks its order of summation by the operands' shapes, so here the shapes follow from the
token alone. Each function has the signature and meaning of the reference of its name.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from model_runtime.kernels.operands import DeltaWeights, Flat, Pages, Segments, Splits, Tiles
from model_runtime.kernels.reference import delta_rule
from model_runtime.kernels.reference.attention import each_chunk, softmax

_TOKENS = 16  # of one product, in which each has a lane of the processor's vectors
_VECTORS = 64  # values in torch's widest pair of vectors; it has other code for those left over


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    blocks = torch.split(F.pad(x, (0, 0, 0, -len(x) % _TOKENS)), _TOKENS)
    product = torch.cat([(weight @ block.T.contiguous()).T for block in blocks])
    product = product[: len(x)].contiguous()
    return product if bias is None else product.add_(bias)


def elementwise(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(F.pad(x.flatten(), (0, -x.numel() % _VECTORS)))[: x.numel()].view_as(x)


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
    if meanwhile is not None:
        meanwhile()
    prefill_attention(q, cache, pages, torch.arange(len(q) + 1), out, None, window, sinks)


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
    """Each query by itself, with just the keys that it sees."""
    groups, size = cache.shape[2], cache.shape[4]
    scaled = q.float() * size**-0.5
    for rows, keys, stored in each_chunk(cache, pages, query_starts, window):
        kv, gone = stored[:, 0].float(), keys.start
        for row, position in enumerate(keys[rows.start - rows.stop :], rows.start):
            oldest = max(position - window + 1, 0) if window else 0
            last = position if reach is None else int(reach[row])
            k, v = kv[:, :, oldest - gone : last + 1 - gone]  # each [G, keys, D]
            # A copy, since a library may sum in another order at another alignment.
            scores = scaled[row].clone().view(groups, -1, size) @ k.mT
            weights = softmax(scores.view(1, q.shape[1], 1, -1), sinks).view_as(scores)
            out[row] = (weights @ v).flatten(0, 1)


def delta_decode(
    qkv: Tensor, gates: Tensor, weights: DeltaWeights, records: Tensor, slots: Tensor, out: Tensor
) -> None:
    for row in (slice(n, n + 1) for n in range(len(qkv))):
        delta_rule.delta_decode(qkv[row], gates[row], weights, records, slots[row], out[row])


def delta_prefill(
    qkv: Tensor,
    gates: Tensor,
    weights: DeltaWeights,
    records: Tensor,
    segments: Segments,
    sources: Tensor,
    targets: Tensor,
    out: Tensor,
) -> None:
    each = torch.stack([segments.firsts, segments.sizes, sources, targets], dim=1)
    for first, size, source, target in each.tolist():
        own = records[None, source].clone() if source >= 0 else torch.zeros_like(records[:1])
        rows = slice(first, first + size)
        delta_decode(qkv[rows], gates[rows], weights, own, sources.new_zeros(size), out[rows])
        if target >= 0:
            records[target] = own[0]
