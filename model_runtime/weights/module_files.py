"""Reads the weights that sentence-transformers' Dense modules keep in folders of their own."""

from collections.abc import Callable

import torch

from model_runtime.layers.pooler import module_tensor
from model_runtime.weights.declared import Shard, Stored
from model_runtime.weights.tensor_files import TensorFiles
from model_specs.checkpoint.files import Repository
from model_specs.checkpoint.sentence_files import projection_weights
from model_specs.pooling import Projection
from model_specs.spec import ModelSpec
from protocol.errors import UsageError

Read = Callable[[Shard], Stored]


def with_module_files(read: Read, model: Repository, spec: ModelSpec, device: torch.device) -> Read:
    """A reader of those weights, which leaves all others to `read`."""
    steps = spec.pooling.steps if spec.pooling else ()
    folders = [x.folder for x in steps if isinstance(x, Projection) and x.folder is not None]
    tensors: dict[str, torch.Tensor] = {}
    for folder in folders:
        files = TensorFiles(projection_weights(model, folder), device)
        tensors |= {module_tensor(folder, name): files.read(name) for name in files.tensors}

    def read_either(shard: Shard) -> Stored:
        if shard.name not in tensors:
            return read(shard)
        if (shape := tuple(tensors[shard.name].shape)) != shard.shape:
            raise UsageError(
                f"{shard.name} of {model.name} has the shape {shape}, but its config.json "
                f"implies {shard.shape}"
            )
        return Stored(tensors[shard.name])

    return read_either
