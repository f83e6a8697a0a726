"""Builds a tower, and reads its weights as the decoder's are read, with any adapter merged in."""

from collections.abc import Callable

import torch
from msgspec.structs import replace
from torch import Tensor
from transformers import AutoConfig
from transformers.initialization import no_init_weights

from model_runtime.vision.towers import TOWERS, Tower
from model_runtime.weights.adapter import Adapter
from model_runtime.weights.checkpoint import Checkpoint
from model_runtime.weights.declared import Shard
from model_runtime.weights.formats.plain import widen
from model_specs.checkpoint.files import find_model
from model_specs.checkpoint.multimodal import text_name
from model_specs.spec import ModelSpec
from model_specs.vision import processor_settings
from protocol.config import Config

Read = Callable[[str, Tensor], Tensor]  # from a name, and an empty tensor of that shape


def load_tower(config: Config, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> Tower:
    """Steps may run meanwhile, so it leaves torch's default dtype and device alone."""
    files = find_model(config)
    whole = AutoConfig.from_pretrained(files.base.folder, attn_implementation="sdpa")
    with no_init_weights():
        tower = TOWERS[whole.model_type](whole, processor_settings(files))
    if config.weights == "random":
        _fill(tower, _random, device, dtype)
        return tower
    spec = replace(spec, unused_tensors=(), tied_embeddings=False)
    base = Checkpoint(files, spec, device)
    adapter = Adapter(files, spec, base, device) if files.adapter else None

    def read(name: str, like: Tensor) -> Tensor:
        return widen((adapter or base).read(Shard(text_name(name), tuple(like.shape))))

    _fill(tower, read, device, dtype)
    if adapter:
        adapter.check_all_read(tuple(f"{name}." for name, _ in tower.named_children()))
    return tower


def _random(name: str, like: Tensor) -> Tensor:
    if like.ndim > 1:
        return like.normal_(0, like[0].numel() ** -0.5, generator=torch.Generator().manual_seed(0))
    return like.fill_(0 if name.endswith("bias") else -1 if name.endswith("min") else 1)


def _fill(tower: Tower, read: Read, device: torch.device, dtype: torch.dtype) -> None:
    """What is not stored, such as RoPE's frequencies, stays in float32."""
    weights = {
        name: read(name, like).to(device, dtype) for name, like in tower.state_dict().items()
    }
    tower.load_state_dict(weights, assign=True)
    tower.to(device).requires_grad_(False).eval()
