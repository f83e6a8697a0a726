"""Products in FP8, and mixtures of experts. T is tokens and E experts."""

import operator

import torch
from torch import Tensor
from torch.nn import functional as F

from model_runtime.kernels.operands import (
    PER_BLOCK,
    Activations,
    Elementwise,
    GroupScales,
    Matrices,
    Product,
    Quantized,
    Routing,
    Scales,
)
from model_runtime.kernels.reference.four_bit import unpack
from model_runtime.kernels.reference.pointwise import dequantize, gated_activation, quantize
from model_specs.spec import SILU, Activation


def real_values(values: Tensor, scales: Scales) -> Tensor:
    """What matrices in FP8 or in 4 bits stand for: [..., outputs, inputs] in float32."""
    return unpack(values, scales) if isinstance(scales, GroupScales) else dequantize(values, scales)


def channel_product(
    x: Quantized,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    linear: Product = F.linear,
) -> Tensor:
    """x [T, inputs] times `weight` [outputs, inputs], both with a scale for each row."""
    product = linear(x.values.float(), weight.float()) * x.scales * scales.T
    return (product if bias is None else product + bias).to(x.dtype)


def block_product(
    x: Quantized, weight: Tensor, scales: Tensor, linear: Product = F.linear
) -> Tensor:
    """x [T, inputs] times `weight` [outputs, inputs], both with a scale for each block."""
    return linear(dequantize(x.values, x.scales), dequantize(weight, scales)).to(x.dtype)


def route(
    logits: Tensor, top_k: int, renormalize: bool, counts: Tensor, scales: Tensor | None = None
) -> Routing:
    """Each token's likeliest experts, by the router's logits [T, E]. Overwrites `counts` [E].

    An expert's weight is multiplied by its entry in `scales` [E], after any renormalising.
    """
    probabilities = logits.to(torch.promote_types(logits.dtype, torch.float32)).softmax(-1)
    weights, chosen = probabilities.topk(top_k)
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    if scales is not None:
        weights *= scales[chosen]
    counts.copy_(chosen.flatten().bincount(minlength=len(counts)))
    places = chosen.flatten().argsort().argsort().view_as(chosen)
    ranks = places - (counts.cumsum(0) - counts)[chosen]
    return Routing(chosen.int(), weights, ranks.int(), counts)


def experts(
    x: Activations,
    routing: Routing,
    gate_up: Matrices,
    down: Matrices,
    activation: Activation = SILU,
    linear: Product = F.linear,
    elementwise: Elementwise = operator.call,
) -> Tensor:
    """The weighted sum of each token's experts' gated MLPs, [T, hidden].

    With FP8 matrices x is quantised, and so is the input of `down`, by blocks in either format.
    """
    hidden = dequantize(x.values, x.scales) if isinstance(x, Quantized) else x
    slots = routing.experts.flatten().argsort()  # token * k + choice, by expert
    rows = hidden[slots // routing.experts.shape[1]]
    for expert, part in enumerate(torch.split(rows, routing.counts.tolist())):
        if len(part):
            both = _product(part, gate_up, expert, linear)
            gated = gated_activation(both, None, activation, elementwise)
            assert isinstance(gated, Tensor)
            if down.in_fp8:
                gated = dequantize(*quantize(gated, PER_BLOCK)[:2])
            part.copy_(_product(gated, down, expert, linear))
    outputs = rows[slots.argsort()].view(*routing.experts.shape, -1)
    return (outputs * routing.weights[:, :, None]).sum(1).to(x.dtype)


def _product(x: Tensor, matrices: Matrices, expert: int, linear: Product) -> Tensor:
    values, scales, bias = matrices
    weight = values[expert]
    if scales is not None:
        own = scales.of(expert) if isinstance(scales, GroupScales) else scales[expert]
        weight = real_values(weight, own).to(x.dtype)
    return linear(x, weight, None if bias is None else bias[expert].to(x.dtype))
