"""The gated delta rule, with the convolution, the norms and the gates that come before it.

T is tokens, H heads, G key heads, K and V the sizes of a key and a value. `qkv` is [T, 2GK + HV],
as projected, and its rows may lie apart. `gates` is [T, 2H]: each head's b, and then each head's a.
`records` is one layer of the pool: [slot, H, record] in float32, whose slots may lie apart. For
each token, a head's state [K, V] changes and is read like this:

    state *= exp(-rate * softplus(a + bias))
    state += outer(k, sigmoid(b) * (v - k @ state))
    out = q @ state

These functions read pending updates (`model_specs.delta_record`), but leave none.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from model_runtime.kernels.operands import L2_EPS, DeltaWeights, Segments
from model_specs.delta_record import PENDING, TILE
from model_specs.spec import DeltaNetSpec


def delta_decode(
    qkv: Tensor, gates: Tensor, weights: DeltaWeights, records: Tensor, slots: Tensor, out: Tensor
) -> None:
    """One token each for T sequences, into out [T, H, V]. Slot -1 marks padding, which gets 0."""
    real = slots >= 0
    own = records[slots[real]]
    state, window = read_records(own, weights.spec, qkv.dtype)
    inputs = torch.cat([window, _by_head(qkv[real][:, None], weights)], dim=-2)
    q, k, v = _convolve(inputs, weights)
    beta, log_decay = _open(gates[real][:, None], weights)
    state *= log_decay.exp()[..., None]
    state.addcmul_(k.mT, beta[..., None] * (v - k @ state))
    out.zero_()
    out[real] = (q @ state).squeeze(-2).to(out.dtype)
    _write_records(own, weights.spec, state, inputs[..., 1:, :])
    records[slots[real]] = own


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
    """Writes the segments' rows of out [T, H, V].

    Segment n goes on from the slot sources[n], or from nothing if that is -1, and leaves its state
    in targets[n] unless that is -1. No segment's source may be the target of another.
    """
    each = torch.stack([segments.firsts, segments.sizes, sources, targets], dim=1)
    for first, size, source, target in each.tolist():
        rows = slice(first, first + size)
        before = records[source].clone() if source >= 0 else records.new_zeros(records.shape[1:])
        state, window = read_records(before, weights.spec, qkv.dtype)
        inputs = torch.cat([window, _by_head(qkv[rows], weights)], dim=-2)
        operands = *_convolve(inputs, weights), *_open(gates[rows], weights)
        tiles = zip(*(torch.split(x, TILE, dim=1) for x in operands), strict=True)
        out[rows] = torch.cat([_add_tile(state, *x) for x in tiles], dim=1).transpose(0, 1)
        if target >= 0:
            _write_records(records[target], weights.spec, state, inputs[:, size:])


def _add_tile(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """Moves state [H, K, V] past some tokens, and gives their outputs [H, tokens, V].

    Each update depends on the earlier ones through its key, so together they solve a triangular
    system.
    """
    since_start = log_decay.cumsum(-1)[..., None]
    between = (since_start - since_start.mT).clamp(max=0).exp().tril()  # [H, later, earlier]
    surprises = beta[..., None] * (v - since_start.exp() * (k @ state))
    system = beta[..., None] * (k @ k.mT) * between
    updates = torch.linalg.solve_triangular(system, surprises, upper=False, unitriangular=True)
    out: Tensor = since_start.exp() * (q @ state) + (q @ k.mT * between) @ updates
    state.mul_(since_start[:, -1:].exp()).add_(k.mT * between[:, -1:] @ updates)
    return out


def _by_head(rows: Tensor, weights: DeltaWeights) -> Tensor:
    """From [..., tokens, 2GK + HV] to each head's own q, k and v: [..., H, tokens, 2K + V]."""
    heads, groups = len(weights.rates), weights.key_heads
    keys = groups * weights.spec.key_size
    q, k, v = rows.tensor_split([keys, 2 * keys], dim=-1)
    q, k = (x.reshape(*x.shape[:-1], groups, keys // groups) for x in (q, k))
    q, k = (x.repeat_interleave(heads // groups, dim=-2) for x in (q, k))
    v = v.reshape(*v.shape[:-1], heads, weights.spec.value_size)
    return torch.cat([q, k, v], dim=-1).transpose(-2, -3)


def _convolve(inputs: Tensor, weights: DeltaWeights) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v of the tokens after the window, rounded to the dtype but in float32."""
    size, taps = weights.spec.key_size, _by_head(weights.conv, weights).float()
    tokens = inputs.shape[-2] - taps.shape[1] + 1
    mixed = inputs[..., :tokens, :] * taps[:, :1]
    for n in range(1, taps.shape[1]):
        mixed.addcmul_(inputs[..., n : n + tokens, :], taps[:, n : n + 1])
    q, k, v = F.silu(mixed).tensor_split([size, 2 * size], dim=-1)
    q, k = (x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt() for x in (q, k))
    q, k, v = (x.to(inputs.dtype).float() for x in (q * size**-0.5, k, v))
    return q, k, v


def _open(gates: Tensor, weights: DeltaWeights) -> tuple[Tensor, Tensor]:
    """Beta and the logarithm of the decay, from [..., tokens, 2H] to [..., H, tokens] each."""
    b, a = gates.float().chunk(2, dim=-1)
    return b.sigmoid().mT, (-weights.rates * F.softplus(a + weights.biases)).mT


class _Parts(NamedTuple):
    state: Tensor
    updates: Tensor
    keys: Tensor
    window: Tensor


def _parts(records: Tensor, spec: DeltaNetSpec, dtype: torch.dtype) -> _Parts:
    def part(start: int, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        values = records[..., start:].view(dtype)[..., : rows * columns]
        return values.view(*records.shape[:-1], rows, columns)

    at, keys, values = spec.record(dtype.itemsize), spec.key_size, spec.value_size
    return _Parts(
        part(0, keys, values),
        part(at.updates, PENDING, values),
        part(at.keys, PENDING, keys, dtype),
        part(at.window, spec.conv_size - 1, 2 * keys + values, dtype),
    )


def read_records(records: Tensor, spec: DeltaNetSpec, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The states that records [..., size] stand for, and their windows. Both may be views."""
    at, (state, updates, keys, window) = spec.record(dtype.itemsize), _parts(records, spec, dtype)
    pending = records[..., at.pending, None, None]
    if pending.any():
        waits = torch.arange(PENDING, device=records.device)[:, None] < pending
        left = records[..., at.fades : at.fades + PENDING, None].exp()
        state = state * records[..., at.fade, None, None].exp().where(pending > 0, 1)
        state += (keys * left).where(waits, 0).mT @ updates.where(waits, 0)
    return state, window


def _write_records(records: Tensor, spec: DeltaNetSpec, state: Tensor, window: Tensor) -> None:
    parts = _parts(records, spec, window.dtype)
    parts.state.copy_(state)
    parts.window.copy_(window)
    records[..., spec.record(window.itemsize).pending] = 0
