"""Builds one rank's model, and fills in the weights that its layers declare."""

from collections.abc import Callable
from typing import TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from model_runtime.kernels import Kernels
from model_runtime.kernels.operands import GroupScales
from model_runtime.layers.build import Build
from model_runtime.tensor_parallel import TensorParallel
from model_runtime.weights.adapter import Adapter
from model_runtime.weights.checkpoint import Checkpoint
from model_runtime.weights.declared import Weighted
from model_runtime.weights.formats.plain import PLAIN
from model_runtime.weights.module_files import Read, with_module_files
from model_runtime.weights.random_weights import RandomWeights
from model_specs.checkpoint.files import find_model
from model_specs.sparse_patterns import Pattern
from model_specs.spec import ModelSpec
from protocol.config import Config

_Module = TypeVar("_Module", bound=nn.Module)


def load_model(
    make: Callable[[Build], _Module],
    config: Config,
    spec: ModelSpec,
    tp: TensorParallel,
    kernels: Kernels,
    dtype: torch.dtype,
    *,
    fused: bool,
    patterns: list[list[Pattern]] | None = None,
) -> _Module:
    """`make` is the model's class. See `Build` for the last two."""

    def build(tied: bool, is_stored: Callable[[str], bool], read: Read) -> _Module:
        own = replace(spec, tied_embeddings=tied)
        model = make(Build(own, tp, kernels, dtype, fused, is_stored, patterns))
        _load(model, read, dtype)
        return model.requires_grad_(False).eval()

    if config.weights == "random":
        random = RandomWeights(spec, tp.device)
        return build(spec.tied_embeddings, random.__contains__, random.read)
    files = find_model(config)
    base = Checkpoint(files, spec, tp.device)
    adapter = Adapter(files, spec, base, tp.device) if files.adapter else None
    tied = base.tied and not (adapter and adapter.changes_vocabulary)
    read = with_module_files((adapter or base).read, files.base, spec, tp.device)
    model = build(tied, base.__contains__, read)
    if tp.rank == 0:  # only rank 0 reads every tensor
        base.check_all_read(spec)
        if adapter:
            adapter.check_all_read()
    return model


def _load(module: nn.Module, read: Read, dtype: torch.dtype) -> None:
    for child in module.children():
        _load(child, read, dtype)
    if isinstance(module, Weighted):
        for name, weight in module.declared.items():
            if weight is None:
                module.register_parameter(name, None)
                continue
            parts = map(read, weight.shards)
            kept_as = torch.float32 if weight.in_float32 else dtype
            values, scales = (weight.format or PLAIN).assemble(weight, parts, kept_as)
            module.register_parameter(name, _parameter(values))
            if isinstance(scales, GroupScales):
                setattr(module, f"{name}_scale", scales)
            elif weight.format is not None:
                module.register_parameter(f"{name}_scale", _parameter(scales))
        module.loaded()


def _parameter(tensor: Tensor | None) -> nn.Parameter | None:
    return None if tensor is None else nn.Parameter(tensor, requires_grad=False)
