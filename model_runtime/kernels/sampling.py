"""Sampling without sorting, and grammar masks. One program draws one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda.libdevice import fast_logf

from model_runtime.kernels.gpu import INTERPRETED
from model_runtime.kernels.reference import sampling as reference
from protocol.requests import NO_TOKEN

_MIX_A, _MIX_B = tl.constexpr(reference.MIX_A), tl.constexpr(reference.MIX_B)
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_BLOCK = 4096


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX_A
    x = (x ^ (x >> 15)) * _MIX_B
    return x ^ (x >> 15)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    """The hardware's. It moves the noise by about 1e-5, and saves 47 instructions a logit."""
    return tl.log(x) if INTERPRETED else fast_logf(x)


@triton.jit
def _gumbel_noise(ids: tl.tensor, key_ptr: tl.tensor) -> tl.tensor:
    low, high = tl.load(key_ptr).to(tl.uint32), tl.load(key_ptr + 1).to(tl.uint32)
    bits = _mix(_mix(ids.to(tl.uint32) + low) ^ high) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u), by its series where 1 - u would lose the digits of u.
    exponential = tl.where(u < 1 / 64, u * (1 + u * (1 / 2 + u / 3)), -_log(1 - u))
    return -_log(exponential)


@triton.jit
def _best(
    logits_ptr: tl.tensor,
    key_ptr: tl.tensor,  # None for greedy
    coldness: tl.tensor,
    floor: tl.tensor,
    above: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The first token with the best score, among logits at least `floor` and more than `above`.

    NaN counts as infinity, and there is no token unless the best score is finite.
    """
    best = tl.full((BLOCK,), -float("inf"), tl.float32)
    best_ids = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, V, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        scores = tl.load(logits_ptr + ids, ids < V, -float("inf")).to(tl.float32)
        scores = tl.where(scores == scores, scores, float("inf"))
        if key_ptr is not None:
            noisy = scores * coldness + _gumbel_noise(ids, key_ptr)
            scores = tl.where((scores >= floor) & (scores > above), noisy, -float("inf"))
        best_ids = tl.where(scores > best, ids, best_ids)
        best = tl.where(scores > best, scores, best)
    top = tl.max(best)
    token = tl.min(tl.where(best == top, best_ids, V))
    return tl.where(tl.abs(top) < float("inf"), token, _NO_TOKEN)


@triton.jit
def _share_above(
    logits_ptr: tl.tensor,
    pivot: tl.tensor,
    coldness: tl.tensor,
    floor: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The probability of the logits over `pivot`. A drawn pivot is near the top: no overflow."""
    total = tl.zeros((BLOCK,), tl.float32)
    above = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, V, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + ids, ids < V, -float("inf")).to(tl.float32)
        weights = tl.where(logits >= floor, tl.exp((logits - pivot) * coldness), 0.0)
        total += weights
        above += tl.where(logits > pivot, weights, 0.0)
    return tl.sum(above) / tl.sum(total)


@triton.jit(
    do_not_specialize_on_alignment=["rows_ptr", "temperature_ptr", "top_p_ptr", "floor_ptr"]
)
def _sample(
    logits_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    top_p_ptr: tl.tensor,
    floor_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride: int,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    draw = tl.program_id(0)
    logits = logits_ptr + tl.load(rows_ptr + draw).to(tl.int64) * stride
    temperature, top_p = tl.load(temperature_ptr + draw), tl.load(top_p_ptr + draw)
    floor, key = tl.load(floor_ptr + draw), keys_ptr + 2 * draw
    if temperature == 0:
        token = _best(logits, None, 1.0, floor, floor, V, BLOCK)
    else:
        # The winner among a superset of the nucleus is the nucleus's winner if it lies inside.
        # If not, the nucleus lies wholly above it, so look again there, with the same noise.
        coldness = 1 / temperature
        above = tl.full((), -float("inf"), tl.float32)
        token = tl.zeros((), tl.int32)
        searching = temperature > 0
        while searching:
            token = _best(logits, key, coldness, floor, above, V, BLOCK)
            searching = (top_p < 1) & (token != _NO_TOKEN)
            if searching:
                above = tl.load(logits + token).to(tl.float32)
                share = _share_above(logits, above, coldness, floor, V, BLOCK)
                searching = (share >= top_p) & (share > 0)
    tl.store(out_ptr + draw, token)


def sample(
    logits: Tensor, rows: Tensor, temperature: Tensor, top_p: Tensor, floor: Tensor, keys: Tensor
) -> Tensor:
    out = torch.empty_like(rows, dtype=torch.int32)
    _sample[(len(rows),)](
        logits,
        rows,
        temperature,
        top_p,
        floor,
        keys,
        out,
        stride=logits.stride(0),
        V=logits.shape[1],
        BLOCK=_BLOCK,
        num_warps=16,
    )
    return out


@triton.jit
def _mask_logits(
    logits_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    stride: int,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(masks_ptr + index * ((V + 31) // 32) + ids // 32, ids < V, -1)
    logits = logits_ptr + tl.load(rows_ptr + index).to(tl.int64) * stride + ids
    tl.store(logits, -float("inf"), (words >> (ids % 32)) & 1 == 0)


def mask_logits(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    size = logits.shape[1]
    grid = (len(rows), triton.cdiv(size, _BLOCK))
    _mask_logits[grid](logits, rows, masks, logits.stride(0), size, _BLOCK)
