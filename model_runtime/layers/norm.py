"""RMSNorm, together with the addition to the residual stream that comes before it."""

import torch
from torch import Tensor, nn

from model_runtime.kernels.operands import Activations, NormOutput, Rounding
from model_runtime.layers.build import Build
from model_runtime.weights.declared import Shard, Weight, Weighted


def norm_factors(weight: Tensor, offset: float) -> Tensor:
    """What a norm multiplies by. In 16 bits, 1 + weight would lose the weight's last digits."""
    if not offset:
        return weight
    return nn.Parameter(weight.to(torch.promote_types(weight.dtype, torch.float32)) + offset, False)


class Norm(Weighted):
    weight: Tensor
    stored_as = "weight"

    def __init__(self, build: Build, name: str, rounding: Rounding | None = None) -> None:
        """`rounding` is what the module after it asks for."""
        spec = build.spec
        super().__init__(weight=Weight([Shard(f"{name}.{self.stored_as}", (spec.hidden_size,))]))
        self.kernels, self.eps, self._rounding = build.kernels, spec.norm_eps, rounding
        self._scale, self._offset = spec.multipliers.residual, spec.norm_offset

    def loaded(self) -> None:
        self.weight = norm_factors(self.weight, self._offset)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Activations, Tensor]:
        return self.kernels.add_rms_norm(
            x, residual, self.weight, self.eps, self._rounding, self._scale
        )

    @property
    def output(self) -> NormOutput:
        return NormOutput(self.weight, self._rounding)

    def alone(self, x: Tensor) -> Tensor:
        """Of x itself, for a norm that has no rounding."""
        normed: Tensor = self(x, None)[0]
        return normed
