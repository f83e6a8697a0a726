"""What every layer of one rank's model is built with."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from model_runtime.kernels import Kernels
from model_runtime.layers.packed import suits_large_steps
from model_runtime.tensor_parallel import TensorParallel
from model_runtime.weights.declared import NumberFormat
from model_runtime.weights.formats import FORMATS
from model_specs.sparse_patterns import Pattern
from model_specs.spec import ModelSpec


class Build(NamedTuple):
    spec: ModelSpec
    tp: TensorParallel
    kernels: Kernels
    dtype: torch.dtype
    # Modules may pass each other quantised or partial results, skip each other and repack their
    # weights. Plugins need every module to be called whole, on plain tensors.
    fused: bool
    is_stored: Callable[[str], bool]  # whether the checkpoint has a tensor of this name
    patterns: list[list[Pattern]] | None  # for sparse prefill: [layer][head of the whole model]

    @property
    def format(self) -> NumberFormat:
        return FORMATS[self.spec.weight_format]

    @property
    def alignment(self) -> int:
        return self.format.alignment(self.tp.device)

    @property
    def repacks(self) -> bool:
        """Whether matrices may take a layout whose products round by the number of tokens."""
        pays = not self.spec.encoder or suits_large_steps()
        return pays and self.fused and not self.kernels.fixed_order
