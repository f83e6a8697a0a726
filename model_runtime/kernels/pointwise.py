"""RMSNorms with the residual, activations and the logits' cap: one pass over memory each.

All but the cap can leave their output in FP8, so that quantising costs no pass of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.activation import activate
from model_runtime.kernels.early_launch import starts_early, take_turn
from model_runtime.kernels.operands import (
    FP8,
    FP8_MAX,
    PER_TOKEN,
    Activations,
    NormOutput,
    Quantized,
    Rounding,
)
from model_specs.formats.quantization import BLOCK
from model_specs.spec import SILU, Activation

_FP8_MAX, _BLOCK = tl.constexpr(FP8_MAX), tl.constexpr(BLOCK)


@triton.jit
def to_fp8_range(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row of x [rows, size] scaled to fill FP8's range, and the scales that undo that."""
    scales = tl.maximum(tl.max(tl.abs(x), 1), 1e-12) / _FP8_MAX
    return x * (1 / scales)[:, None], scales


@triton.jit
def _store_row(
    pointers: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
    scale_ptr: tl.tensor,
    SCALES: tl.constexpr,  # for each row
) -> None:
    """With `scale_ptr`, the program must hold the whole row, with zeros beyond its end."""
    if scale_ptr is not None:
        if SCALES == 1:
            scale = tl.maximum(tl.max(tl.abs(row)), 1e-12) / _FP8_MAX
            tl.store(scale_ptr + tl.program_id(0), scale)
            row *= 1 / scale
        else:
            blocks, scales = to_fp8_range(row.reshape(row.shape[0] // _BLOCK, _BLOCK))
            number = tl.arange(0, blocks.shape[0])
            tl.store(scale_ptr + tl.program_id(0) * SCALES + number, scales, number < SCALES)
            row = blocks.reshape(row.shape)
    tl.store(pointers, row, inside)


class _Output(NamedTuple):
    result: Activations
    values: Tensor
    scales: Tensor | None = None
    exact: Tensor | None = None
    scales_per_row: int = 0
    early: bool = False  # it is for `channel_product`, which can fetch weights meanwhile


def _output(like: Tensor, size: int, rounding: Rounding | None) -> _Output:
    values = like.new_empty((len(like), size), dtype=FP8 if rounding else None)
    if rounding is None:
        return _Output(values, values)
    count = -(-size // BLOCK) if rounding.per_block else 1
    scales = like.new_empty((len(like), count), dtype=torch.float32)
    exact = torch.empty_like(like) if rounding.keeps_exact else None
    result = Quantized(values, scales, like.dtype, exact)
    early = rounding == PER_TOKEN and starts_early(like)
    return _Output(result, values, scales, exact, count, early)


def _warps(block: int) -> int:
    return min(max(block // 1024, 4), 32)


@triton.jit
def _add_rms_norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,  # None in the first layer
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    exact_ptr: tl.tensor,
    eps: float,
    X_SCALE: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    column = tl.arange(0, WIDTH)
    inside = column < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    x = tl.load(x_ptr + at, inside, 0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + at, inside, 0.0)
        x = (x.to(tl.float32) * X_SCALE + residual.to(tl.float32)).to(residual.dtype)
        tl.store(residual_ptr + at, x, inside)
    wide = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / SIZE + eps)
    weight = tl.load(weight_ptr + column, inside, 0.0).to(tl.float32)
    normed = wide * scale * weight
    if exact_ptr is not None:
        tl.store(exact_ptr + at, normed, inside)
    _store_row(out_ptr + at, normed, inside, scale_ptr, SCALES)


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    rounding: Rounding | None = None,
    scale: float = 1.0,
) -> tuple[Activations, Tensor]:
    x = x.contiguous()
    tokens, size = x.shape
    out = _output(x, size, rounding)
    block = triton.next_power_of_2(size)
    _add_rms_norm[(tokens,)](
        x,
        residual,
        weight,
        out.values,
        out.scales,
        out.exact,
        eps,
        X_SCALE=scale,
        SIZE=size,
        WIDTH=block,
        SCALES=out.scales_per_row,
        EARLY=out.early,
        launch_pdl=out.early,
        num_warps=_warps(2 * block),
    )
    return out.result, x if residual is None else residual


@triton.jit
def _unit(x: tl.tensor, eps: float, SIZE: tl.constexpr) -> tl.tensor:
    wide = x.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide) / SIZE + eps)


@triton.jit
def _add_normed(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    beside: tl.tuple,  # or None, like scalar_ptr
    scalar_ptr: tl.tensor,
    weights: tl.tuple,  # for each output, like the next two and SCALES
    outs: tl.tuple,
    scales: tl.tuple,
    eps: float,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALES: tl.constexpr,
) -> None:
    column = tl.arange(0, WIDTH)
    inside = column < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    x, residual = tl.load(x_ptr + at, inside, 0.0), tl.load(residual_ptr + at, inside, 0.0)
    if beside is not None:
        other = tl.load(beside[0] + at, inside, 0.0)
        x = _unit(x, eps, SIZE) * tl.load(beside[1] + column, inside, 0.0)
        x += _unit(other, eps, SIZE) * tl.load(beside[2] + column, inside, 0.0)
    total = residual + _unit(x, eps, SIZE) * tl.load(weight_ptr + column, inside, 0.0)
    if scalar_ptr is not None:
        total *= tl.load(scalar_ptr)
    total = total.to(residual.dtype)
    tl.store(residual_ptr + at, total, inside)
    unit = _unit(total, eps, SIZE)
    for n in tl.static_range(len(outs)):
        normed = unit * tl.load(weights[n] + column, inside, 0.0)
        _store_row(outs[n] + at, normed, inside, scales[n], SCALES[n])


def add_normed(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    outputs: Sequence[NormOutput] = (),
    beside: tuple[Tensor, Tensor, Tensor] | None = None,
    scalar: Tensor | None = None,
) -> list[Activations]:
    tokens, size = x.shape
    outs = [_output(residual, size, each.rounding) for each in outputs]
    block = triton.next_power_of_2(size)
    _add_normed[(tokens,)](
        x.contiguous(),
        residual,
        weight,
        beside,
        scalar,
        tuple(each.weight for each in outputs),
        tuple(out.values for out in outs),
        tuple(out.scales for out in outs),
        eps,
        SIZE=size,
        WIDTH=block,
        SCALES=tuple(out.scales_per_row for out in outs),
        num_warps=_warps(block),
    )
    return [out.result for out in outs]


@triton.jit
def _gated_activation(
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    blocks: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * WIDTH + tl.arange(0, WIDTH)
    inside = column < SIZE
    gate = tl.load(gate_up_ptr + row * 2 * SIZE + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + row * 2 * SIZE + SIZE + column, inside, 0.0).to(tl.float32)
    active = activate(gate, up, ACTIVATION, ALPHA, LIMIT, ROUGH=scale_ptr is not None)
    _store_row(out_ptr + row * SIZE + column, active, inside, scale_ptr, SCALES)


def gated_activation(
    gate_up: Tensor, rounding: Rounding | None = None, activation: Activation = SILU
) -> Activations:
    tokens, size = len(gate_up), gate_up.shape[1] // 2
    out = _output(gate_up, size, rounding)
    block = triton.next_power_of_2(size) if rounding else 2048
    grid = (tokens * triton.cdiv(size, block),)
    _gated_activation[grid](
        gate_up,
        out.values,
        out.scales,
        size,
        block,
        out.scales_per_row,
        *activation,
        EARLY=out.early,
        launch_pdl=out.early,
        num_warps=_warps(block),
    )
    return out.result


@triton.jit
def _quantize(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    inside = tl.arange(0, WIDTH) < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, WIDTH)
    _store_row(
        out_ptr + at, tl.load(x_ptr + at, inside, 0.0).to(tl.float32), inside, scale_ptr, SCALES
    )


def quantize(x: Tensor, rounding: Rounding = PER_TOKEN) -> Quantized:
    tokens, size = x.shape
    out = _output(x, size, Rounding(rounding.per_block))
    block = triton.next_power_of_2(size)
    _quantize[(tokens,)](
        x.contiguous(),
        out.values,
        out.scales,
        size,
        block,
        out.scales_per_row,
        EARLY=out.early,
        launch_pdl=out.early,
        num_warps=_warps(block),
    )
    assert isinstance(out.result, Quantized)
    return out.result._replace(exact=x) if rounding.keeps_exact else out.result


@triton.jit
def _gate_heads(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    eps: float,
    GATE_STRIDE: tl.constexpr,
    D: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALES: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    inside = column < SIZE
    x = tl.load(x_ptr + token * SIZE + column, inside, 0.0).to(tl.float32)
    gate = tl.load(gate_ptr + token * GATE_STRIDE + column, inside, 0.0).to(tl.float32)
    if norm_ptr is not None:
        heads = x.reshape(WIDTH // D, D)
        heads *= tl.rsqrt(tl.sum(heads * heads, 1) / D + eps)[:, None]
        x = heads.reshape(WIDTH) * tl.load(norm_ptr + column % D).to(tl.float32) * gate
    gated = tl.where(inside, x * tl.sigmoid(gate), 0.0)
    _store_row(out_ptr + token * SIZE + column, gated, inside, scale_ptr, SCALES)


def gate_heads(
    x: Tensor,
    gate: Tensor,
    rounding: Rounding | None = None,
    norm: Tensor | None = None,
    eps: float = 0.0,
) -> Activations:
    tokens, size = gate.shape
    out, block = _output(x, size, rounding), triton.next_power_of_2(size)
    _gate_heads[(tokens,)](
        x,
        gate,
        norm,
        out.values,
        out.scales,
        eps,
        GATE_STRIDE=gate.stride(0),
        D=x.shape[2],
        SIZE=size,
        WIDTH=block,
        SCALES=out.scales_per_row,
        num_warps=_warps(2 * block),
    )
    return out.result


@triton.jit
def _cap_logits(logits_ptr: tl.tensor, size: int, CAP: tl.constexpr, WIDTH: tl.constexpr) -> None:
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    at = logits_ptr + tl.program_id(0).to(tl.int64) * size + column
    x = tl.load(at, column < size).to(tl.float32)
    tl.store(at, CAP * (2 * tl.sigmoid(2 * x) - 1), column < size)


def cap_logits(logits: Tensor, cap: float) -> None:
    rows, size = logits.shape
    _cap_logits[(rows, triton.cdiv(size, 4096))](logits, size, cap, 4096)
