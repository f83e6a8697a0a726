"""A rank's part of a linear layer, in the model's number format."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from model_runtime.kernels.operands import (
    FP8,
    Activations,
    GroupScales,
    Quantized,
    Rounding,
    Scales,
)
from model_runtime.kernels.reference.products import real_values
from model_runtime.layers.build import Build
from model_runtime.layers.packed import PackedWeight, can_pack
from model_runtime.weights.declared import Shard, Weight, Weighted, padding_to
from model_runtime.weights.formats.plain import PLAIN


class Linear(Weighted):
    """The weight may be padded for its format. Inputs and outputs never are."""

    weight: Tensor
    weight_scale: Scales | None
    bias: Tensor | None

    def __init__(self, build: Build, shards: Sequence[Shard], biases: Sequence[Shard]) -> None:
        super().__init__(
            weight=Weight(shards, build.format), bias=Weight(biases) if biases else None
        )
        self.kernels, self.format, self._fused = build.kernels, build.format, build.fused
        self._repacks = build.repacks
        self.is_padded = any(any(shard.padding) for shard in shards)
        self._input_padding = shards[0].padding if self.is_padded and shards[0].dim == -1 else None
        self._outputs: Tensor | None = None  # the rows of the weight that are not padding
        if self.is_padded and shards[0].dim == -2:
            real = [x.pad(torch.ones(len(x.part or ()), 1, device=build.tp.device)) for x in shards]
            self._outputs = torch.cat(real).nonzero()[:, 0]
        self._packed: PackedWeight | None = None

    @property
    def rounding(self) -> Rounding | None:
        """How the module before it should quantise its output, to spare this one a pass."""
        return self.format.rounding if self._fused and not self._input_padding else None

    def loaded(self) -> None:
        if self._repacks and not self.is_padded and can_pack(self.weight):
            self._packed = PackedWeight(self.weight)
            del self.weight

    def forward(self, x: Activations, first: int = 0) -> Tensor:
        """Leaves out the outputs before `first`, which must be where a shard starts."""
        if self._packed is not None:
            assert isinstance(x, Tensor)
            product = self._packed(x, self.bias)
            return product[:, first:].contiguous() if first else product
        if self._input_padding:
            assert isinstance(x, Tensor)
            x = F.pad(x, self._input_padding)
        weight, scales, bias = self.weight, self.weight_scale, self.bias
        if first and self._outputs is None:  # even an idle slice costs microseconds in every layer
            if isinstance(scales, GroupScales):  # whose outputs do not lie one after the other
                product = self.format.multiply(self.kernels, x, weight, scales, bias)
                return product[:, first:].contiguous()
            scales = None if scales is None else scales[first * len(scales) // len(weight) :]
            weight, bias = weight[first:], None if bias is None else bias[first:]
        product = self.format.multiply(self.kernels, x, weight, scales, bias)
        return product if self._outputs is None else product[:, self._outputs[first:]]

    def widen(self) -> None:
        """Gives up its format, and the inputs' padding, for a plain weight of the same values."""
        if self.format is not PLAIN:
            (before, after), scales = self._input_padding or (0, 0), self.weight_scale
            weight = self.weight if scales is None else real_values(self.weight, scales)
            self.weight = nn.Parameter(weight[:, before : weight.shape[1] - after], False)
            self.format, self.weight_scale, self._input_padding = PLAIN, None, None


def column_parallel(build: Build, parts: Sequence[tuple[str, int, range]], bias: bool) -> Linear:
    """From the hidden state to this rank's outputs of one or more stored layers, side by side.

    Each part is such a layer's name, its number of outputs, and those of this rank.
    """
    shards, biases = [], []
    for name, outputs, part in parts:
        padding = padding_to(build.alignment, part)
        shards.append(Shard(f"{name}.weight", (outputs, build.spec.hidden_size), -2, part, padding))
        biases.append(Shard(f"{name}.bias", (outputs,), -1, part, padding))
    return Linear(build, shards, biases if bias else ())


def row_parallel(build: Build, name: str, inputs: int, part: range, bias: bool) -> Linear:
    """From this rank's `part` of the inputs to one term of the ranks' sum, a hidden state."""
    hidden, padding = build.spec.hidden_size, padding_to(build.alignment, part)
    biases = [Shard(f"{name}.bias", (hidden,))] if bias and build.tp.rank == 0 else []
    return Linear(build, [Shard(f"{name}.weight", (hidden, inputs), -1, part, padding)], biases)


def pick_tokens(x: Activations, tokens: Tensor) -> Activations:
    if isinstance(x, Tensor):
        return x[tokens]
    return Quantized(x.values.view(torch.uint8)[tokens].view(FP8), x.scales[tokens], x.dtype)
