"""The gated delta rule a token at a time, for prompts and for decode alike.

A state then does not depend on where its prompt was cut, or on which tokens were decoded. A program
has one head of one segment, and keeps its state in registers. No update is left pending.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.operands import DeltaWeights, Segments
from model_runtime.kernels.recurrent.delta_rule import (
    in_dtype_of,
    layout,
    open_gates,
    record_of,
    to_unit_length,
)

_PLACES = ["gates_ptr", "firsts_ptr", "sizes_ptr", "sources_ptr", "targets_ptr"]


@triton.jit
def _load_if(condition: tl.tensor, pointers: tl.tensor) -> tl.tensor:
    """Or else zeros. Triton's interpreter takes no scalar as a mask."""
    return tl.load(pointers, tl.zeros(pointers.shape, tl.int32) < tl.where(condition, 1, 0), 0.0)


@triton.jit
def _input_at(
    token: tl.tensor,  # in the segment; those before it are in the window
    channels: tl.tuple,  # pointers into the segment's first token, the window and the weights
    has_source: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    WINDOW_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    at = tl.cast(token, tl.int64)
    old, new = channels[1] + (at + TAPS - 1) * WINDOW_STRIDE, channels[0] + at * QKV_STRIDE
    return tl.where(token < 0, _load_if((token < 0) & has_source, old), _load_if(token >= 0, new))


@triton.jit
def _convolved(
    token: tl.tensor,
    channels: tl.tuple,
    has_source: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    WINDOW_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    mixed = tl.zeros(channels[0].shape, tl.float32)
    for tap in tl.static_range(TAPS):
        x = _input_at(
            token + tap - (TAPS - 1), channels, has_source, QKV_STRIDE, WINDOW_STRIDE, TAPS
        )
        mixed += x.to(tl.float32) * tl.load(channels[2] + tap * CHANNELS).to(tl.float32)
    return mixed * tl.sigmoid(mixed)


@triton.jit(do_not_specialize_on_alignment=_PLACES)  # so that both stages run the same code
def _delta_by_token(
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    records_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    AT: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    OWN: tl.constexpr = 2 * K + V
    CHANNELS: tl.constexpr = 2 * G * K + H * V
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    segment, head = tl.program_id(0) // H, tl.program_id(0) % H
    first, size = tl.load(firsts_ptr + segment).to(tl.int64), tl.load(sizes_ptr + segment)
    source, target = tl.load(sources_ptr + segment), tl.load(targets_ptr + segment)
    key, value, resumes = tl.arange(0, K), tl.arange(0, V), source >= 0
    record = record_of(records_ptr, source, head, SLOT_STRIDE, AT.size)
    in_record = key[:, None] * V + value[None, :]
    state = _load_if(resumes, record + in_record)

    qkv_ptr += first * QKV_STRIDE
    window_ptr, keys = in_dtype_of(record + AT.window, qkv_ptr), head // (H // G) * K + key
    values = 2 * G * K + head * V + value
    of_q = qkv_ptr + keys, window_ptr + key, conv_ptr + keys
    of_k = qkv_ptr + G * K + keys, window_ptr + K + key, conv_ptr + G * K + keys
    of_v = qkv_ptr + values, window_ptr + 2 * K + value, conv_ptr + values
    rate, bias = tl.load(rates_ptr + head), tl.load(biases_ptr + head)
    for token in range(size):
        q = _convolved(token, of_q, resumes, QKV_STRIDE, OWN, CHANNELS, TAPS)
        k = _convolved(token, of_k, resumes, QKV_STRIDE, OWN, CHANNELS, TAPS)
        v = _convolved(token, of_v, resumes, QKV_STRIDE, OWN, CHANNELS, TAPS)
        q = (to_unit_length(q) * K**-0.5).to(dtype).to(tl.float32)
        k, v = to_unit_length(k).to(dtype).to(tl.float32), v.to(dtype).to(tl.float32)
        gates = gates_ptr + (first + token) * 2 * H + head
        beta, log_decay = open_gates(tl.load(gates), tl.load(gates + H), rate, bias)
        state *= tl.exp(log_decay)
        update = beta * (v - tl.sum(state * k[:, None], 0))
        state = tl.fma(k[:, None], update[None, :], state)
        tl.store(out_ptr + ((first + token) * H + head) * V + value, tl.sum(state * q[:, None], 0))

    if target >= 0:
        record = record_of(records_ptr, target, head, SLOT_STRIDE, AT.size)
        tl.store(record + in_record, state)
        tl.store(record + AT.pending, 0.0)
        window_ptr = in_dtype_of(record + AT.window, qkv_ptr)
        for place in tl.static_range(TAPS - 1):  # the oldest first, as the source may be the target
            earlier = size + place - (TAPS - 1)
            last_q = _input_at(earlier, of_q, resumes, QKV_STRIDE, OWN, TAPS)
            last_k = _input_at(earlier, of_k, resumes, QKV_STRIDE, OWN, TAPS)
            last_v = _input_at(earlier, of_v, resumes, QKV_STRIDE, OWN, TAPS)
            tl.debug_barrier()
            tl.store(window_ptr + place * OWN + key, last_q)
            tl.store(window_ptr + place * OWN + K + key, last_k)
            tl.store(window_ptr + place * OWN + 2 * K + value, last_v)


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
    spec = weights.spec
    _delta_by_token[(len(segments.sizes) * len(weights.rates),)](
        qkv,
        gates,
        weights.conv,
        weights.rates,
        weights.biases,
        records,
        segments.firsts,
        segments.sizes,
        sources,
        targets,
        out,
        **layout(qkv, weights, records),
        QKV_STRIDE=qkv.stride(0),
        TAPS=spec.conv_size,
        num_warps=8 if spec.key_size * spec.value_size > 64 * 128 else 4,
        enable_fp_fusion=False,  # or a first iteration, if it is peeled off, might round otherwise
    )


def delta_decode(
    qkv: Tensor, gates: Tensor, weights: DeltaWeights, records: Tensor, slots: Tensor, out: Tensor
) -> None:
    firsts = torch.arange(len(qkv), dtype=torch.int32, device=qkv.device)
    segments = Segments(firsts, torch.ones_like(firsts), firsts[:0])
    delta_prefill(qkv, gates, weights, records, segments, slots, slots, out)
