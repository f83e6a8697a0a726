"""The layout of 4-bit matrices that `GroupScales` describes, and their product."""

import torch
from torch import Tensor
from torch.nn import functional as F

from model_runtime.kernels.operands import GroupScales, Product

_E2M1 = [sign * x for sign in (1, -1) for x in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
_BYTE_SCALE = 2.0**14


def float_values(codes: Tensor) -> Tensor:
    values = torch.tensor(_E2M1, device=codes.device)
    return values.index_select(0, codes.flatten().int()).view(codes.shape)


def pack_codes(codes: Tensor) -> Tensor:
    """From [..., inputs] in uint8 to [..., inputs / 8] in int32."""
    low, high = codes.reshape(-1, 2, 2, 4, 2).unbind(2)  # each [any, p // 2, t, h]
    pairs = (low | high << 4).permute(0, 2, 3, 1)
    return pairs.reshape(*codes.shape[:-1], -1).view(torch.int32)


def arrange_words(words: Tensor) -> Tensor:
    """A view of [..., outputs, inputs / 8] in the shape that is kept."""
    return words.view(*words.shape[:-1], -1, 4).transpose(-3, -2)


def integer_scales(group: int, scales: Tensor, zeros: Tensor) -> GroupScales:
    """Both are [..., outputs, groups], and the scales are in float32, which is rounded."""
    return GroupScales(group, ((scales.view(torch.int32) + 8) & -16 | zeros).mT)


def float_scales(group: int, scales: Tensor, row_scales: Tensor) -> GroupScales:
    """From [..., outputs, groups] and [..., outputs], both in float32."""
    unit = (scales.amax(-1, keepdim=True).view(torch.int32) & 0x7F800000).view(torch.float32)
    relative = torch.where(unit > 0, scales / unit, 0) * _BYTE_SCALE
    own = (relative.half().view(torch.int16) >> 7).to(torch.uint8)
    (*matrices, outputs, groups), each = own.shape, 64 // group
    own = F.pad(own, (0, -groups % each)).view(
        -1, outputs * each // 32, 4 // each, 8, -(-groups // each), each
    )
    words = own.permute(0, 4, 1, 3, 2, 5).flatten().view(torch.int32)
    return GroupScales(
        group, words.view(*matrices, -1, outputs * each // 4), row_scales * unit[..., 0]
    )


def unpack(words: Tensor, scales: GroupScales) -> Tensor:
    """The matrices [..., outputs, inputs] in float32, with the inputs in the activations' order."""
    *matrices, _, outputs, _ = words.shape
    nibbles = torch.arange(8, dtype=torch.int32, device=words.device).view(2, 4).T
    codes = words.mT.reshape(-1, 1, 4, 1, outputs).contiguous() >> 4 * nibbles[:, None, :, None]
    codes = codes.bitwise_and_(15).reshape(*matrices, -1, scales.group, outputs)
    if scales.row_scales is None:
        values = codes.sub_(scales.scales[..., None, :] & 15).float()
        factors = (scales.scales & -16).view(torch.float32)
    else:
        values, each = float_values(codes), 64 // scales.group
        own = scales.scales.view(torch.uint8).reshape(-1, outputs * each // 32, 8, 4 // each, each)
        own = own.permute(0, 4, 1, 3, 2).reshape(*matrices, -1, outputs)[..., : codes.shape[-3], :]
        factors = (own.short() << 7).view(torch.float16).float() / _BYTE_SCALE
        factors *= scales.row_scales[..., None, :]
    values = values.mul_(factors[..., None, :]).flatten(-3, -2)
    if scales.order is not None:
        # The places that take no activation come first.
        places = scales.order.argsort()[..., -1 - int(scales.order.max()) :]
        values = values.take_along_dim(places[..., None], -2)
    return values.mT


def four_bit_product(
    x: Tensor, words: Tensor, scales: GroupScales, bias: Tensor | None, linear: Product = F.linear
) -> Tensor:
    return linear(x, unpack(words, scales).to(x.dtype), bias)
