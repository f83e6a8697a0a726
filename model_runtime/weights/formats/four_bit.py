"""4-bit integers or floats with a scale for each group of inputs, times 16-bit activations.

Whatever the checkpoint's format, a matrix is kept as `GroupScales` describes. Its groups are the
largest that the checkpoint's own divide into on this rank, so the stored scales hold at every TP
size. Where a group's inputs are scattered (activation order), they are sorted. A matrix that the
checkpoint does not have in 4 bits is kept in the model's dtype.
"""

import logging
import math
import re
from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from model_runtime.kernels import Kernels
from model_runtime.kernels.operands import Activations, GroupScales, Scales
from model_runtime.kernels.reference.four_bit import (
    arrange_words,
    float_scales,
    integer_scales,
    pack_codes,
)
from model_runtime.weights.allocation import allocate
from model_runtime.weights.declared import Stored, Weight
from model_runtime.weights.formats.plain import PLAIN
from model_specs.formats.four_bit import ALIGNMENT, LARGEST_GROUP, SMALLEST_GROUP

log = logging.getLogger(__name__)


class FourBit:
    rounding = None

    def alignment(self, device: torch.device) -> int:
        return ALIGNMENT

    def assemble(
        self, weight: Weight, parts: Iterable[Stored], dtype: torch.dtype
    ) -> tuple[Tensor, GroupScales | None]:
        parts = list(parts)
        groupings = [part.grouping for part in parts if part.grouping]
        if len(groupings) < len(parts) or len({x.zeros is None for x in groupings}) > 1:
            if groupings:
                _warn(weight, "their number formats differ")
            return PLAIN.assemble(weight, parts, dtype)

        size, orders = _plan([x.groups for x in groupings])
        order = None
        if orders is not None:
            if (order := _common_order(weight, orders)) is None:
                _warn(weight, "their activation orders differ")
                return PLAIN.assemble(weight, parts, dtype)
            order = _keep(order.to(parts[0].values.device, torch.int32))
        laid = (
            _lay_out(x, size, None if orders is None else orders[n]) for n, x in enumerate(parts)
        )
        words, scales, third = (weight.stack(torch.cat(x, -2)) for x in zip(*laid, strict=True))
        if groupings[0].zeros is not None:
            kept = integer_scales(size, scales, third)
        else:
            kept = float_scales(size, scales, third[..., 0])
        row_scales = None if kept.row_scales is None else _keep(kept.row_scales)
        return _keep(arrange_words(words)), GroupScales(size, _keep(kept.scales), row_scales, order)

    def multiply(
        self,
        kernels: Kernels,
        x: Activations,
        weight: Tensor,
        scales: Scales | None,
        bias: Tensor | None,
    ) -> Tensor:
        if scales is None:
            return PLAIN.multiply(kernels, x, weight, None, bias)
        return kernels.four_bit_product(x, weight, scales, bias)


def _plan(groups: Sequence[Tensor]) -> tuple[int, Tensor | None]:
    """From the group of each column of each part: the size of the kept groups, and each part's
    column for every kept place, or -1. There are no orders if all columns can stay in place."""
    counts = [each.bincount() for each in groups]
    size = math.gcd(LARGEST_GROUP, *set(torch.cat(counts).tolist()))
    if size >= SMALLEST_GROUP and all((each.diff() >= 0).all() for each in groups):
        return size, None
    size = max(size, SMALLEST_GROUP)
    gaps = [-count % size for count in counts]  # after each group's columns
    length = len(groups[0]) + max(int(gap.sum()) for gap in gaps)
    orders = torch.full((len(groups), length + -length % ALIGNMENT), -1)
    for order, each, gap in zip(orders, groups, gaps, strict=True):
        in_order, columns = each.sort(stable=True)
        order[torch.arange(len(each)) + (gap.cumsum(0) - gap)[in_order]] = columns
    return size, orders


def _common_order(weight: Weight, orders: Tensor) -> Tensor | None:
    """For each of the weight's matrices, the order of all its parts, if they agree."""
    count = weight.matrices or 1
    stacked = len(weight.shards[0].shape) == 3  # each part has some rows of every matrix
    by_matrix = orders.expand(count, -1, -1) if stacked else orders.view(count, -1, orders.shape[1])
    if (by_matrix != by_matrix[:, :1]).any():
        return None
    return by_matrix[:, 0] if weight.matrices else orders[0]


def _lay_out(part: Stored, size: int, order: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Its packed codes, a scale for each `size` of them, and as many zeros or the rows' scales."""
    codes, scales, _, grouping = part
    assert scales is not None and grouping is not None
    groups, zeros, row_scales = grouping
    if order is not None:  # a place without a column gets an activation of zero
        codes, groups = codes[..., order.to(codes.device)], groups[order]
    own = groups[::size].to(codes.device)
    third = row_scales if zeros is None else zeros[..., own]
    assert third is not None
    return pack_codes(codes), scales[..., own], third


def _keep(values: Tensor) -> Tensor:
    return allocate(values.shape, values).copy_(values)


def _warn(weight: Weight, cause: str) -> None:
    _warn_once(re.sub(r"\.\d+\.", ".*.", weight.shards[0].name), cause)


@cache
def _warn_once(name: str, cause: str) -> None:
    log.warning("%s and the matrices that are fused with it are widened, since %s", name, cause)
