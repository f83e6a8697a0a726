"""Users' functions that reach into a rank's model."""

import importlib
import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
from torch import nn

from model_specs.checkpoint.files import find_model
from protocol.config import Config, Role
from protocol.errors import UsageError
from protocol.messages import RankAnswer
from tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Function = Callable[[nn.Module, "Context"], Any]


@dataclass
class Context:
    """The second argument of a plugin's functions."""

    role: Role
    tp_rank: int
    tp_size: int
    config: Config
    _exposed: dict[str, Function] = field(default_factory=dict)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(find_model(self.config), self.config.reply_format)

    def expose(self, name: str, function: Function) -> None:
        """Makes `function(model, context)` callable through `splitbatch apply NAME`."""
        self._exposed[name] = function


def load_plugins(model: nn.Module, context: Context) -> None:
    for plugin in context.config.plugin:
        log.info("running the plugin %s", plugin)
        module, _, name = plugin.partition(":")
        try:
            function = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"cannot load the plugin {plugin}: {error}") from error
        function(model, context)


def call_exposed(name: str, model: nn.Module, context: Context) -> RankAnswer:
    if name not in context._exposed:
        known = ", ".join(context._exposed) or "nothing"
        return RankAnswer(context.tp_rank, error=f"no plugin exposes {name}; exposed: {known}")
    try:
        result = context._exposed[name](model, context)
        as_json = msgspec.json.encode(result, enc_hook=_array_as_list)
        return RankAnswer(context.tp_rank, msgspec.json.decode(as_json))
    except Exception:
        return RankAnswer(context.tp_rank, error=traceback.format_exc())


def _array_as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"the answer holds a {type(value).__name__}, which is not JSON")
    return value.tolist()
