"""One token of the gated delta rule for each sequence, from the convolution to the output.

Its time is that of reading the state. Only one step in `PENDING` also writes it, as
`model_specs.delta_record` describes. A program has one head of one sequence, and so owns a record.
"""

import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.operands import DeltaWeights
from model_runtime.kernels.recurrent.delta_rule import (
    in_dtype_of,
    layout,
    open_gates,
    record_of,
    to_unit_length,
)
from model_specs.delta_record import PENDING

# Of the state, read at one time. A program is one warp, which spans a row of 128 values, so the
# sums over rows stay within threads. A multiprocessor's programs cover each other's waits.
_ROWS = 32


@triton.jit
def _convolve_token(
    new_ptr: tl.tensor,  # at the first of D channels, like the next two
    window_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    D: tl.constexpr,
    WINDOW_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TAPS_PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The activated output [D], and the inputs [TAPS_PADDED, D]."""
    tap, channel = tl.arange(0, TAPS_PADDED)[:, None], tl.arange(0, D)[None, :]
    old = tl.load(window_ptr + tap * WINDOW_STRIDE + channel, tap < TAPS - 1, 0.0)
    inputs = tl.where(tap == TAPS - 1, tl.load(new_ptr + channel), old)
    weights = tl.load(conv_ptr + tap * CHANNELS + channel, tap < TAPS, 0.0)
    mixed = tl.sum(inputs.to(tl.float32) * weights.to(tl.float32), 0)
    return mixed * tl.sigmoid(mixed), inputs


@triton.jit
def _slide(
    window_ptr: tl.tensor, inputs: tl.tensor, WINDOW_STRIDE: tl.constexpr, TAPS: tl.constexpr
) -> None:
    tap, channel = tl.arange(0, inputs.shape[0])[:, None], tl.arange(0, inputs.shape[1])[None, :]
    tl.store(window_ptr + (tap - 1) * WINDOW_STRIDE + channel, inputs, (tap > 0) & (tap < TAPS))


@triton.jit
def _delta_decode(
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    records_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    scratch_ptr: tl.tensor,  # [T, H, 2, K]
    out_ptr: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    AT: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    TAPS_PADDED: tl.constexpr,
    PENDING: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token, head = (tl.program_id(0) // H).to(tl.int64), tl.program_id(0) % H
    key, value, entry = tl.arange(0, K), tl.arange(0, V), tl.arange(0, PENDING)
    out_ptr += (token * H + head) * V
    scratch_ptr += (token * H + head) * 2 * K
    slot = tl.load(slots_ptr + token)
    if slot < 0:
        tl.store(out_ptr + value, 0.0)
        return
    record = record_of(records_ptr, slot, head, SLOT_STRIDE, AT.size)
    keys_ptr = in_dtype_of(record + AT.keys, qkv_ptr)
    window_ptr = in_dtype_of(record + AT.window, qkv_ptr)
    # A row that has ended may run once more in a slot of arbitrary bits.
    pending = tl.maximum(tl.load(record + AT.pending).to(tl.int32), 0)
    fade, fades = tl.load(record + AT.fade), tl.load(record + AT.fades + entry)
    folds = pending >= PENDING
    pending = tl.where(folds, 0, pending)

    gates_ptr += token * 2 * H + head
    rate, bias = tl.load(rates_ptr + head), tl.load(biases_ptr + head)
    beta, log_decay = open_gates(tl.load(gates_ptr), tl.load(gates_ptr + H), rate, bias)
    OWN: tl.constexpr = 2 * K + V
    CHANNELS: tl.constexpr = 2 * G * K + H * V
    qkv_ptr += token * QKV_STRIDE
    at = head // (H // G) * K
    q, q_inputs = _convolve_token(
        qkv_ptr + at, window_ptr, conv_ptr + at, K, OWN, CHANNELS, TAPS, TAPS_PADDED
    )
    at += G * K
    k, k_inputs = _convolve_token(
        qkv_ptr + at, window_ptr + K, conv_ptr + at, K, OWN, CHANNELS, TAPS, TAPS_PADDED
    )
    at = 2 * G * K + head * V
    v, v_inputs = _convolve_token(
        qkv_ptr + at, window_ptr + 2 * K, conv_ptr + at, V, OWN, CHANNELS, TAPS, TAPS_PADDED
    )
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    q = (to_unit_length(q) * K**-0.5).to(dtype).to(tl.float32)
    k, v = to_unit_length(k).to(dtype).to(tl.float32), v.to(dtype).to(tl.float32)

    # What k and q find among the updates that go on waiting.
    waits = entry < pending
    keys = tl.load(keys_ptr + entry[:, None] * K + key[None, :], waits[:, None], 0.0)
    updates = tl.load(
        record + AT.updates + entry[:, None] * V + value[None, :], waits[:, None], 0.0
    )
    fades = tl.where(waits, fades + log_decay, 0.0)
    keys = keys.to(tl.float32) * tl.exp(fades)[:, None]
    known = tl.sum(updates * tl.sum(keys * k[None, :], 1)[:, None], 0)
    out = tl.sum(updates * tl.sum(keys * q[None, :], 1)[:, None], 0)
    # Every thread needs all of q and k, which the cache hands out faster than shuffles would.
    tl.store(scratch_ptr + key, q)
    tl.store(scratch_ptr + K + key, k)
    tl.debug_barrier()  # and all threads have read the window
    _slide(window_ptr, q_inputs, OWN, TAPS)
    _slide(window_ptr + K, k_inputs, OWN, TAPS)
    _slide(window_ptr + 2 * K, v_inputs, OWN, TAPS)

    # And what they find in the state. A full list is folded in on the way, so one read serves both.
    by_q, by_k = tl.zeros((V,), tl.float32), tl.zeros((V,), tl.float32)
    for first in range(0, K, ROWS):
        row = first + tl.arange(0, ROWS)
        state_ptr = record + row[:, None] * V + value[None, :]
        state = tl.load(state_ptr)
        q_part, k_part = tl.load(scratch_ptr + row), tl.load(scratch_ptr + K + row)
        if folds:
            state *= tl.exp(fade)
            for n in range(PENDING):
                left = tl.exp(tl.load(record + AT.fades + n))
                waiting = tl.load(record + AT.updates + n * V + value) * left
                state += tl.load(keys_ptr + n * K + row).to(tl.float32)[:, None] * waiting[None, :]
            tl.store(state_ptr, state)
        by_q += tl.sum(state * q_part.to(tl.float32)[:, None], 0)
        by_k += tl.sum(state * k_part.to(tl.float32)[:, None], 0)

    fade = tl.where(pending > 0, fade, 0.0) + log_decay
    update = beta * (v - known - by_k * tl.exp(fade))
    tl.store(out_ptr + value, out + by_q * tl.exp(fade) + tl.sum(q * k) * update)
    tl.debug_barrier()  # all threads have read the list
    tl.store(keys_ptr + pending * K + key, k)
    tl.store(record + AT.updates + pending * V + value, update)
    tl.store(record + AT.fades + entry, fades)
    tl.store(record + AT.fade, fade)
    tl.store(record + AT.pending, pending + 1.0)


def delta_decode(
    qkv: Tensor, gates: Tensor, weights: DeltaWeights, records: Tensor, slots: Tensor, out: Tensor
) -> None:
    spec = weights.spec
    _delta_decode[(len(qkv) * len(weights.rates),)](
        qkv,
        gates,
        weights.conv,
        weights.rates,
        weights.biases,
        records,
        slots,
        qkv.new_empty(len(qkv), len(weights.rates), 2, spec.key_size),
        out,
        **layout(qkv, weights, records),
        QKV_STRIDE=qkv.stride(0),
        TAPS=spec.conv_size,
        TAPS_PADDED=1 << (spec.conv_size - 1).bit_length(),
        PENDING=PENDING,
        ROWS=min(_ROWS, spec.key_size),
        num_warps=1,
    )
