"""Norms, the gated activation and quantising. T is tokens."""

import operator
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from model_runtime.kernels.operands import (
    FP8,
    FP8_MAX,
    PER_TOKEN,
    Activations,
    Elementwise,
    NormOutput,
    Quantized,
    Rounding,
)
from model_specs.formats.quantization import BLOCK
from model_specs.spec import SILU, Activation


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


def quantize(x: Tensor, rounding: Rounding = PER_TOKEN) -> Quantized:
    """Scales each row of x [T, size], or each block of a row, to fill FP8's range."""
    size = x.shape[-1]
    blocks = x.abs()[..., None, :]
    if rounding.per_block:
        blocks = F.pad(x.abs(), (0, -size % BLOCK)).view(*x.shape[:-1], -1, BLOCK)
    scales = blocks.amax(-1).float().clamp(min=1e-12) / FP8_MAX
    values = (x / spread(scales, size)).to(FP8)
    return Quantized(values, scales, x.dtype, x if rounding.keeps_exact else None)


def spread(scales: Tensor, size: int, dim: int = -1) -> Tensor:
    """Repeats the scales of blocks along `dim`, so that they broadcast to `size` values."""
    if scales.shape[dim] in (1, size):
        return scales
    return scales.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    """In float32. Along each of the last two dimensions there is one scale, one for each value,
    or one for each block."""
    rows, columns = values.shape[-2:]
    return values.float() * spread(spread(scales, rows, -2), columns)


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    rounding: Rounding | None = None,
    scale: float = 1.0,
) -> tuple[Activations, Tensor]:
    """Adds x [T, hidden] times `scale` to the residual, in place. Gives its norm, and itself."""
    # Not by `alpha`, with which torch rounds a tensor's last few values in another way.
    residual = x if residual is None else residual.add_(x if scale == 1 else x * scale)
    normed = rms_norm(residual, weight, eps)
    return quantize(normed, rounding) if rounding else normed, residual


def add_normed(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    outputs: Sequence[NormOutput] = (),
    beside: tuple[Tensor, Tensor, Tensor] | None = None,
    scalar: Tensor | None = None,
) -> list[Activations]:
    """Adds the norm of x to the residual and scales that by `scalar`, in place. Gives its norms.

    `beside` is a second branch, the weight of x's own norm and that of the branch's. The sum of
    those two norms then stands for x.
    """
    if beside is not None:
        x = rms_norm(x, beside[1], eps) + rms_norm(beside[0], beside[2], eps)
    residual.add_(rms_norm(x, weight, eps))
    if scalar is not None:
        residual.mul_(scalar)
    return [add_rms_norm(residual, None, own, eps, rounding)[0] for own, rounding in outputs]


def gated_activation(
    gate_up: Tensor,
    rounding: Rounding | None = None,
    activation: Activation = SILU,
    elementwise: Elementwise = operator.call,
) -> Activations:
    """[T, 2 * size] to [T, size]."""
    gate, up = gate_up.chunk(2, dim=-1)
    match activation:
        case Activation("silu"):
            product = elementwise(F.silu, gate) * up
        case Activation("gelu_tanh"):
            product = elementwise(partial(F.gelu, approximate="tanh"), gate) * up
        case Activation("clamped", alpha, limit):
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            product = gate * elementwise(torch.sigmoid, alpha * gate) * (up + 1)
    return quantize(product, rounding) if rounding else product


def gate_heads(
    x: Tensor,
    gate: Tensor,
    rounding: Rounding | None = None,
    norm: Tensor | None = None,
    eps: float = 0.0,
    elementwise: Elementwise = operator.call,
) -> Activations:
    """Heads' outputs x [T, H, D] times the sigmoid of gate [T, H * D], whose rows may lie apart.

    With the weight of a `norm` [D], it is each head's RMSNorm times the SiLU of the gate.
    """
    if norm is None:
        product = x.flatten(1) * elementwise(torch.sigmoid, gate)
    else:
        product = rms_norm(x, norm, eps).flatten(1) * elementwise(F.silu, gate)
    return quantize(product, rounding) if rounding else product


def cap_logits(logits: Tensor, cap: float) -> None:
    """Replaces [rows, vocabulary] by `cap` times its tanh."""
    logits.tanh_().mul_(cap)
