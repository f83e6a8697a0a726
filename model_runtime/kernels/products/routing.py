"""From a router's logits to tiles of tokens that go to one expert, without a wait for the host.

A slot is one of a token's k choices, numbered token * k + choice.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.operands import Routing

_TOKENS, _SLOTS = 4, 256  # of one program


class ExpertTiles(NamedTuple):
    slots: Tensor  # [T * k], sorted by expert. A row is an index into it
    tiles: Tensor  # [the most tiles that there can be, 4]: expert, first row, rows; 0 rows for none


@triton.jit(do_not_specialize=["tokens"])
def _top_k(
    logits_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    tokens: int,
    E: tl.constexpr,
    K: tl.constexpr,
    E_PADDED: tl.constexpr,
    K_PADDED: tl.constexpr,
    COUNT_STRIDE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    expert, choice = tl.arange(0, E_PADDED)[None, :], tl.arange(0, K_PADDED)[None, :]
    real = (token < tokens) & (expert < E)
    logits = tl.load(logits_ptr + token * E + expert, real, -float("inf")).to(tl.float32)
    top = tl.max(logits, 1, keep_dims=True)
    total = tl.sum(tl.exp(logits - top), 1, keep_dims=True)
    # A row of NaN, as padding may be, still chooses k experts that exist. Its weights are NaN.
    left = tl.where(expert < E, tl.where(logits > -1e38, logits, -1e38), -float("inf"))
    chosen = tl.zeros((TOKENS, K_PADDED), tl.int32)
    weights = tl.zeros((TOKENS, K_PADDED), tl.float32)
    for number in tl.static_range(K):
        best = tl.max(left, 1, keep_dims=True)
        index = tl.min(tl.where(left == best, expert, E_PADDED), 1, keep_dims=True)
        chosen = tl.where(choice == number, index, chosen)
        weights = tl.where(choice == number, tl.exp(best - top) / total, weights)
        left = tl.where(expert == index, -float("inf"), left)
    if RENORMALIZE:
        weights /= tl.sum(weights, 1, keep_dims=True)
    if scales_ptr is not None:
        weights *= tl.load(scales_ptr + chosen).to(tl.float32)

    # The order of an expert's tokens varies from run to run, but no token's result depends on it.
    slot, wanted = token * K + choice, (token < tokens) & (choice < K)
    ranks = tl.atomic_add(counts_ptr + chosen * COUNT_STRIDE, 1, wanted, sem="relaxed")
    tl.store(experts_ptr + slot, chosen, wanted)
    tl.store(weights_ptr + slot, weights, wanted)
    tl.store(ranks_ptr + slot, ranks, wanted)


def route(
    logits: Tensor, top_k: int, renormalize: bool, counts: Tensor, scales: Tensor | None = None
) -> Routing:
    tokens, count = logits.shape
    experts = logits.new_empty((tokens, top_k), dtype=torch.int32)
    ranks, weights = torch.empty_like(experts), torch.empty_like(experts, dtype=torch.float32)
    _top_k[(-(-tokens // _TOKENS),)](
        logits,
        scales,
        experts,
        weights,
        ranks,
        counts.zero_(),
        tokens,
        E=count,
        K=top_k,
        E_PADDED=1 << (count - 1).bit_length(),
        K_PADDED=1 << (top_k - 1).bit_length(),
        COUNT_STRIDE=counts.stride(0),
        RENORMALIZE=renormalize,
        TOKENS=_TOKENS,
    )
    return Routing(experts, weights, ranks, counts)


@triton.jit(do_not_specialize=["slots", "most_tiles"])
def _sort(
    experts_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    slots: int,
    most_tiles: int,
    E: tl.constexpr,
    E_PADDED: tl.constexpr,
    COUNT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    chosen = tl.load(experts_ptr + slot, slot < slots, 0)
    rank = tl.load(ranks_ptr + slot, slot < slots, 0)
    expert = tl.arange(0, E_PADDED)
    counts = tl.load(counts_ptr + expert * COUNT_STRIDE, expert < E, 0)
    starts = tl.cumsum(counts, 0) - counts
    tl.store(slots_ptr + tl.gather(starts, chosen, 0) + rank, slot, slot < slots)

    # The programs share the list of tiles too: each writes every expert's nth, and some of the end.
    tiles = (counts + ROWS - 1) // ROWS
    first_tiles = tl.cumsum(tiles, 0) - tiles
    for nth in range(tl.program_id(0), tl.max(tiles), tl.num_programs(0)):
        entry, exists = tiles_ptr + (first_tiles + nth) * 4, nth < tiles
        tl.store(entry, expert, exists)
        tl.store(entry + 1, starts + nth * ROWS, exists)
        tl.store(entry + 2, tl.minimum(counts - nth * ROWS, ROWS), exists)
    first_spare = tl.sum(tiles) + tl.program_id(0) * SLOTS
    for first in range(first_spare, most_tiles, tl.num_programs(0) * SLOTS):
        spare = first + tl.arange(0, SLOTS)
        tl.store(tiles_ptr + spare * 4 + 2, 0, spare < most_tiles)


def sort_into_tiles(routing: Routing, rows: int, multiple: int) -> ExpertTiles:
    """Tiles have at most `rows` rows. Their list is as long as a multiple of `multiple`."""
    slots, count = routing.experts.numel(), len(routing.counts)
    most_tiles = min((slots + count * (rows - 1)) // rows, slots)
    most_tiles += -most_tiles % multiple
    order, tiles = routing.experts.new_empty(slots), routing.experts.new_empty(most_tiles, 4)
    _sort[(-(-slots // _SLOTS),)](
        routing.experts,
        routing.ranks,
        routing.counts,
        order,
        tiles,
        slots,
        most_tiles,
        E=count,
        E_PADDED=1 << (count - 1).bit_length(),
        COUNT_STRIDE=routing.counts.stride(0),
        ROWS=rows,
        SLOTS=_SLOTS,
    )
    return ExpertTiles(order, tiles)
