"""Every kernel in plain PyTorch: the CPU path, and the oracle for the Triton versions.

T is tokens, S sequences, H query heads, G KV heads, D the head size and V the vocabulary.
`cache` is one layer of the pool: [2, block, G, token, D].
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from model_runtime.kernels.padded_reads import padded_reads

# Multipliers of a 32-bit mixing function, as signed integers.
MIX_A, MIX_B = 0x21F0AAAD, 0x735A2D97
FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
TILE_ROWS = 16
FLAT_PIECE = 64


class Quantized(NamedTuple):
    values: Tensor  # [T, size] in FP8
    scales: Tensor  # [T, 1] in float32
    dtype: torch.dtype  # of what it stands for


Activations = Tensor | Quantized


class Tiles(NamedTuple):
    """Runs of at most TILE_ROWS neighbouring sequences whose first tokens have the same KV."""

    rows: Tensor  # [tiles, 2]: the first sequence, and how many; none marks padding
    common: Tensor  # [S]: the tokens that its tile has in common; 0 outside a tile


class Flat(NamedTuple):
    """The layout of a copy of S sequences' KV, end to end, each in whole pieces of FLAT_PIECE."""

    starts: Tensor  # [S], in tokens
    owners: Tensor  # [pieces]: the sequence of each


class Pages(NamedTuple):
    """Where S sequences keep their KV. Sequence s has blocks[starts[s]:], as many as it needs."""

    lengths: Tensor  # [S], this step's tokens included; 0 marks padding
    starts: Tensor  # [S]
    blocks: Tensor

    def part(self, rows: slice) -> "Pages":
        return Pages(self.lengths[rows], self.starts[rows], self.blocks)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


def quantize(x: Tensor) -> Quantized:
    """Scales each row of x [T, size] to fill FP8's range."""
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    return Quantized((x / scales).to(FP8), scales, x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, fp8: bool = False
) -> tuple[Activations, Tensor]:
    """Adds x [T, hidden] to the residual, in place. Returns the norm of the sum, and the sum."""
    residual = x if residual is None else residual.add_(x)
    normed = _rms_norm(residual, weight, eps)
    return quantize(normed) if fp8 else normed, residual


def gated_silu(gate_up: Tensor, fp8: bool = False) -> Activations:
    """[T, 2 * size] to [T, size]."""
    gate, up = gate_up.chunk(2, dim=-1)
    product = F.silu(gate) * up
    return quantize(product) if fp8 else product


def rope_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    slots: Tensor,
    cache: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
) -> Tensor:
    """Rotates q and k, writes k and v to the cache and returns q [T, H, D]. May overwrite qkv.

    qkv is [T, H + 2G, D], and cos_sin [position, D] holds the cosines and then the sines. A slot is
    block * block_size + token; -1 marks padding. `norms` are weights for an RMSNorm of q and of k.
    """
    groups, block_size = cache.shape[2:4]
    heads = qkv.shape[1] - 2 * groups
    q, k, qk = qkv[:, :heads], qkv[:, heads:-groups], qkv[:, :-groups]
    if norms is not None:
        qk = torch.cat([_rms_norm(q, norms[0], eps), _rms_norm(k, norms[1], eps)], dim=1)
    cos, sin = cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
    low, high = qk.chunk(2, dim=-1)
    qkv[:, :-groups] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    kv = qkv[:, heads:].view(len(qkv), 2, groups, -1)
    if slots.min() < 0:
        kv, slots = kv[slots >= 0], slots[slots >= 0]
    if cache.dtype == FP8:  # unscaled, so it saturates
        kv = kv.clamp(-FP8_MAX, FP8_MAX).to(FP8)
    cache[:, slots // block_size, :, slots % block_size] = kv
    return q


def gather_blocks(cache: Tensor, blocks: Tensor) -> Tensor:
    """The KV of blocks [S, N], as [2, S, G, N * block_size, D]."""
    _, _, groups, block_size, size = cache.shape
    tiles = blocks[:, None, :] * groups + torch.arange(groups, device=blocks.device)[:, None]
    both = cache.new_empty(2, tiles.numel(), block_size, size)
    for half, target in zip(cache, both, strict=True):
        torch.index_select(half.flatten(0, 1), 0, tiles.flatten(), out=target)
    return both.view(2, len(blocks), groups, blocks.shape[1] * block_size, size)


def decode_attention(
    q: Tensor,
    cache: Tensor,
    pages: Pages,
    splits: int,
    out: Tensor,
    tiles: Tiles | None = None,
    meanwhile: Callable[[], None] | None = None,
) -> None:
    """Attention of each sequence's last token, q [S, H, D], into `out` of the same shape.

    `splits` is how many parts a kernel should cut each context into, and `tiles` what it need
    read only once. Neither changes the result. `meanwhile` queues independent work, which a kernel
    should run beside its own.
    """
    if meanwhile is not None:
        meanwhile()
    groups, size = cache.shape[2], q.shape[2]
    k, v = cache[0].view(-1, size), cache[1].view(-1, size)
    wide = q.to(torch.promote_types(q.dtype, torch.float32))  # 16 bits are too few for scores
    for reads in padded_reads(wide, cache, *pages):
        shape = len(reads.rows) * groups, -1, size
        grouped = wide.index_select(0, reads.rows).view(shape)  # [S * G, H / G, D]
        keys = k.index_select(0, reads.at).view(shape).to(wide.dtype)
        weights = torch.baddbmm(reads.bias, grouped, keys.mT, alpha=size**-0.5).softmax(-1)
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
) -> None:
    """Causal attention of chunks, each at the end of its sequence, into `out` [T, H, D].

    Sequence s has the rows query_starts[s] to query_starts[s + 1] of q [T, H, D]. `flat` tells
    a kernel that copying the KV out first will pay. It does not change the result.
    """
    bounds = query_starts.tolist()
    for first, end, length, start in zip(
        bounds, bounds[1:], pages.lengths.tolist(), pages.starts.tolist(), strict=False
    ):
        blocks = pages.blocks[None, start : start - (-length // cache.shape[3])]
        k, v = gather_blocks(cache, blocks)[..., :length, :].to(q.dtype)
        index = torch.arange(length, device=q.device)
        visible = index <= index[length - (end - first) :, None]
        chunk = q[None, first:end].transpose(1, 2)
        attended = F.scaled_dot_product_attention(chunk, k, v, visible, enable_gqa=True)
        out[first:end] = attended[0].transpose(0, 1)


def mask_logits(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """Rules out, in logits[rows[i]], each token whose bit is clear in masks[i] (int32 words)."""
    bits = masks[:, :, None] >> torch.arange(32, device=masks.device, dtype=torch.int32) & 1
    allowed = bits.flatten(1)[:, : logits.shape[1]].bool()
    logits[rows] = logits[rows].where(allowed, -torch.inf)


def _mix(x: Tensor) -> Tensor:
    # The masks make torch's signed shifts act as unsigned ones.
    x = (x ^ (x >> 16 & 0xFFFF)) * MIX_A
    x = (x ^ (x >> 15 & 0x1FFFF)) * MIX_B
    return x ^ (x >> 15 & 0x1FFFF)


def _gumbel_noise(keys: Tensor, vocabulary: int) -> Tensor:
    ids = torch.arange(vocabulary, device=keys.device, dtype=torch.int32)
    bits = _mix(_mix(ids + keys[:, :1]) ^ keys[:, 1:]) & 0x7FFFFFFF
    # Large noise comes from values near 0, where floats are dense, so rare tokens get their due.
    uniform = ((bits.float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def sample(
    logits: Tensor, rows: Tensor, temperature: Tensor, top_p: Tensor, floor: Tensor, keys: Tensor
) -> Tensor:
    """Draws token i from logits[rows[i]], by the Gumbel-max trick. Returns int32 [draws].

    Temperature 0 is greedy. Logits under `floor` are left out, and `top_p` applies to the rest:
    a token stays if those strictly likelier weigh less. keys [draws, 2] (int32) fix the noise.
    """
    tokens = logits.argmax(-1)[rows]
    for warm in torch.split(temperature.nonzero()[:, 0], 64):  # in parts, to bound memory
        values = logits[rows[warm]].float()
        scaled = values.where(values >= floor[warm, None], -torch.inf) / temperature[warm, None]
        narrow = (top_p[warm] < 1).nonzero()[:, 0]
        ordered = scaled[narrow].sort(descending=True).values
        inside = (ordered.softmax(-1).cumsum(-1)[:, :-1] < top_p[warm[narrow], None]).sum(-1)
        least = ordered.gather(1, inside[:, None])
        scaled[narrow] = scaled[narrow].where(scaled[narrow] >= least, -torch.inf)
        tokens[warm] = (scaled + _gumbel_noise(keys[warm], logits.shape[1])).argmax(-1)
    return tokens.int()
