"""The dense gated MLP. Ranks share its units."""

from collections.abc import Callable

import torch
from torch import Tensor

from model_runtime.kernels.operands import Activations, GroupScales, Rounding
from model_runtime.layers.build import Build
from model_runtime.layers.linear import column_parallel, row_parallel
from model_runtime.weights.declared import Weighted
from model_specs.sharding import share
from model_specs.spec import DenseSpec


class Mlp(Weighted):
    def __init__(self, build: Build, spec: DenseSpec, layer: str) -> None:
        super().__init__()
        self.tp, self.kernels, self._activation = build.tp, build.kernels, spec.activation
        name, units = f"{layer}.{spec.name}", share(spec.size, build.tp.size, build.tp.rank)
        halves = [(f"{name}.{half}_proj", spec.size, units) for half in ("gate", "up")]
        self.gate_up_proj = column_parallel(build, halves, spec.bias)
        self.down_proj = row_parallel(build, f"{name}.down_proj", spec.size, units, spec.bias)
        self._output_rounding = self.down_proj.rounding
        self._may_fuse_gate = (
            build.fused
            and build.kernels.on_hopper
            and build.dtype == torch.bfloat16
            and build.spec.weight_format in ("plain", "fp8")
            and not (spec.bias or self.gate_up_proj.is_padded)
        )
        self._gated_product: Callable[[Activations], Tensor | None] | None = None

    @property
    def rounding(self) -> Rounding | None:
        return self.gate_up_proj.rounding

    def loaded(self) -> None:
        if self._may_fuse_gate:
            from model_runtime.kernels.products.gated_product import gated_product

            gate_up = self.gate_up_proj
            assert not isinstance(gate_up.weight_scale, GroupScales)
            self._gated_product = gated_product(
                gate_up.weight, gate_up.weight_scale, self._activation, self.kernels.fixed_order
            )

    def forward(self, x: Activations) -> Tensor:
        return self.tp.sum(self.term(x))

    def term(self, x: Activations) -> Tensor:
        """This rank's term of the ranks' sum."""
        # The fused product declines the steps for which it would be slower.
        gated: Activations | None = self._gated_product(x) if self._gated_product else None
        if gated is None:
            gate_up = self.gate_up_proj(x)
            gated = self.kernels.gated_activation(gate_up, self._output_rounding, self._activation)
        term: Tensor = self.down_proj(gated)
        return term
