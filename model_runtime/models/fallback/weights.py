"""The whole model with its weights, on the CPU, before a rank takes its share."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from model_runtime.models.fallback.architecture import (
    Pretrained,
    empty_model,
    failure_means,
    read_config,
    set_parameters,
)
from model_runtime.weights.checkpoint import some_of
from model_runtime.weights.random_weights import RandomWeights
from model_runtime.weights.tensor_files import TensorFiles
from model_specs.checkpoint.files import find_model
from model_specs.spec import ModelSpec
from protocol.config import Config
from protocol.errors import UsageError


def whole_model(
    config: Config, spec: ModelSpec, dtype: torch.dtype, device: torch.device
) -> Pretrained:
    """Random weights are drawn on `device`, as those of our own layers are."""
    files = find_model(config)
    model = empty_model(read_config(files.base.folder), dtype)
    if config.weights == "random":
        draw = RandomWeights(spec, device).parameter
        named = model.named_parameters()
        set_parameters(model, {x: draw(name, x.shape).to(x.dtype).cpu() for name, x in named})
        return model
    # Given tensors and no folder, transformers converts their names and layouts, and finds nothing
    # that it could download or run.
    with failure_means("transformers cannot load its weights"):
        model, report = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=_tensors(files.weights()),
            generation_config=transformers.GenerationConfig(),
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    _check_report(files.base.name, spec, report)
    return model.requires_grad_(False)


def _tensors(paths: list[Path]) -> dict[str, Tensor]:
    """Safetensors are mapped, so that all ranks share one copy."""
    files = TensorFiles(paths, torch.device("cpu"))  # which refuses damaged ones
    tensors: dict[str, Tensor] = {}
    for path in paths:
        if path.suffix == ".safetensors":
            tensors |= load_file(path)
    tensors |= {name: files.read(name) for name in files.tensors if name not in tensors}
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.itemsize < 2:
            raise UsageError(
                f"{name} is stored as {tensor.dtype}, which only our own families read"
            )
    return tensors


def _check_report(model: str, spec: ModelSpec, report: dict[str, Any]) -> None:
    """transformers would go on with random values, or without a tensor."""
    if mismatched := report["mismatched_keys"]:
        name, found, wanted = min(mismatched)
        raise UsageError(
            f"{name} of {model} has the shape {tuple(found)}, "
            f"but its config.json implies {tuple(wanted)}"
        )
    if missing := report["missing_keys"]:
        raise UsageError(f"the weights of {model} lack {some_of(missing)}")
    if unread := [name for name in report["unexpected_keys"] if not spec.ignores(name)]:
        raise UsageError(
            f"the weights of {model} hold {some_of(unread)}, for which "
            "the model that its config.json describes has no use"
        )
