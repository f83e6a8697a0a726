"""Builds a model from its config.json, always with a class that is part of transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from protocol.errors import UsageError

Pretrained = Any  # one of transformers' models, whose attributes differ by architecture


class Unsupported(Exception):
    """Says why a model cannot run, in a clause about "it"."""


@contextmanager
def failure_means(cause: str) -> Iterator[None]:
    """A model's code can raise anything."""
    try:
        yield
    except (Unsupported, UsageError):
        raise
    except Exception as error:
        if isinstance(error, torch.distributed.DistError) or "/gloo/" in str(error):
            raise  # another rank has died
        detail = " ".join(str(error).split())[:300]
        raise Unsupported(f"{cause} ({type(error).__name__}: {detail})") from error


def read_config(folder: Path) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with failure_means("transformers cannot read its config.json"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Unsupported(f"transformers has no causal language model of type {config.model_type}")
    for each in (config, config.get_text_config(decoder=True)):
        each.return_dict = True
        each.output_attentions = each.output_hidden_states = False
        if getattr(each, "output_router_logits", False):
            each.output_router_logits = False
    return config


def empty_model(config: Any, dtype: torch.dtype) -> Pretrained:
    """Its parameters are on the meta device, and its buffers are real."""
    with failure_means("transformers cannot build it from its config.json"):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config,
                dtype=dtype,
                attn_implementation="eager",
                experts_implementation="eager",
                trust_remote_code=False,
            )
        for parameter in model.parameters():
            parameter._is_hf_initialized = True
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        model.initialize_weights()
    return model.requires_grad_(False).eval()


def set_parameters(model: Pretrained, values: dict[nn.Parameter, Tensor]) -> None:
    """Those that are tied stay so."""
    new = {old: nn.Parameter(tensor, requires_grad=False) for old, tensor in values.items()}
    for module in model.modules():
        for name, old in module.named_parameters(recurse=False, remove_duplicate=False):
            setattr(module, name, new[old])


def tensors_of(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(), module.buffers())


def choose(model: Pretrained, *, attention: str, experts: str) -> None:
    """By the names in transformers' registries. A module may have a config of its own."""
    configs = (getattr(module, "config", None) for module in model.modules())
    for config in {id(each): each for each in configs}.values():
        if isinstance(config, transformers.PreTrainedConfig):
            config._attn_implementation, config._experts_implementation = attention, experts
