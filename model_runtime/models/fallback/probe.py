"""Runs a model that has no weights on a few tokens, and watches what it asks of attention."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from model_runtime.models.fallback.architecture import (
    Pretrained,
    Unsupported,
    choose,
    failure_means,
    set_parameters,
)

_NAME = "splitbatch_probe"
TOKENS = 11  # a number that is unlikely to be any of the model's sizes
OWN_MASK = "its attention has a bias or a mask of its own making"
_CONVOLUTIONS = (torch.conv1d, torch.conv2d)


@dataclass(frozen=True)
class Mask:
    """Stands in for a mask's tensor, so that its rule can be tried at any position."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (row, head, query, key) to bool

    def _used_as_a_tensor(self, *_: Any) -> NoReturn:
        raise Unsupported(OWN_MASK)

    __getitem__ = __add__ = __radd__ = _used_as_a_tensor
    dtype = shape = to = property(_used_as_a_tensor)


class Call(NamedTuple):
    """Of transformers' attention interface."""

    module: str
    heads: int
    kv_heads: int
    head_size: int  # the larger of those of keys and values
    mask: Any
    options: dict[str, Any]


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    # Each takes positions [1, N] to what a rotary embedding makes of them.
    rotaries: list[Callable[[Tensor], Any]] = field(default_factory=list)
    body: str = ""
    hidden_size: int = 0
    vocab_size: int = 0
    widest: int = 0  # of the outputs of the body's matrices
    most_experts: int = 1  # that a token uses
    counts_positions: bool = False  # it numbers a step's tokens, in spite of `position_ids`


@torch.no_grad()
def trace(model: Pretrained) -> Trace:
    """Takes an `empty_model`, and leaves it fit only to be looked at."""
    set_parameters(
        model, {x: torch.zeros(()).to(x.dtype).expand(x.shape) for x in model.parameters()}
    )
    found, names = Trace(), {module: name for name, module in model.named_modules()}
    positions = torch.arange(TOKENS)[None]

    def attention(
        module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        if any(x.shape[::2] != (1, TOKENS) for x in (q, k, v)) or k.shape[1] != v.shape[1]:
            raise Unsupported("its attention does not have one key and one value for each token")
        size = max(k.shape[3], v.shape[3])
        found.calls.append(
            Call(names[module], q.shape[1], k.shape[1], size, attention_mask, options)
        )
        return q.new_zeros(1, TOKENS, q.shape[1], v.shape[3]), None

    def after(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if "Rotary" in type(module).__name__:
            found.rotaries.append(partial(_call_at, module, args, kwargs))
        hidden = getattr(output, "last_hidden_state", None)
        if hidden is not None and module is not model:  # the outermost returns last
            found.body, found.hidden_size, found.widest = (
                names[module],
                hidden.shape[-1],
                mode.widest,
            )

    transformers.AttentionInterface.register(_NAME, attention)
    transformers.AttentionMaskInterface.register(_NAME, _mask)
    choose(model, attention=_NAME, experts="eager")
    for module in names:
        module.register_forward_hook(after, with_kwargs=True)
    with failure_means("a trial of its forward pass fails"), _Watch(found) as mode:
        output = model(
            input_ids=torch.ones_like(positions), position_ids=positions, use_cache=False
        )
    found.vocab_size = output.logits.shape[-1]
    return found


def _mask(*, mask_function: Any, **_: Any) -> Mask:
    return Mask(mask_function)


def _call_at(module: nn.Module, args: Any, kwargs: dict[str, Any], positions: Tensor) -> Any:
    """Repeats a call, with other positions. They may have a copy for each axis of an image."""

    def swap(x: Any) -> Any:
        is_positions = isinstance(x, Tensor) and x.dtype == torch.int64
        return positions.expand(*x.shape[:-1], -1) if is_positions else x

    return module.forward(*map(swap, args), **{key: swap(x) for key, x in kwargs.items()})


class _Watch(TorchFunctionMode):
    """Skips the products, which would give the weights memory, and notes what else is called."""

    def __init__(self, found: Trace) -> None:
        super().__init__()
        self._found, self.widest = found, 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _CONVOLUTIONS:
            raise Unsupported("it mixes tokens outside attention, in a convolution")
        if function is F.linear:
            return self._product(args[0], len(args[1]))
        if function in (torch.addmm, torch.bmm) and 0 in args[-1].stride():
            return self._product(args[-2], args[-1].shape[-1])
        result = function(*args, **kwargs or {})
        if function in (torch.topk, Tensor.topk):
            self._found.most_experts = max(self._found.most_experts, result.indices.shape[-1])
        if function is torch.arange and len(result) == TOKENS:
            caller = sys._getframe(1).f_globals["__name__"]
            self._found.counts_positions |= caller.startswith("transformers.models.")
        return result

    def _product(self, x: Tensor, outputs: int) -> Tensor:
        self.widest = max(self.widest, outputs)
        return x.new_zeros(*x.shape[:-1], outputs)
