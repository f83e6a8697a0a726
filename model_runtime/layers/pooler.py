"""From the hidden states of a step's sequences to a vector or a score for each, in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from model_runtime.layers.build import Build
from model_runtime.step.inputs import upload
from model_runtime.weights.declared import EMBEDDINGS, HEAD, Shard, Weight, Weighted
from model_specs.pooling import LabelLogits, Mode, Projection, Step


class Spans(NamedTuple):
    """Sequences whose tokens lie end to end."""

    starts: Tensor  # [S + 1], in int32
    longest: int

    @classmethod
    def of(cls, sizes: Sequence[int], device: torch.device) -> "Spans":
        return cls(upload(np.cumsum([0, *sizes], dtype=np.int32), device), max(sizes))


class Pooler(nn.Module):
    def __init__(self, build: Build, prefix: str = "") -> None:
        """`prefix` is what the checkpoint may have before the names of the model's body."""
        super().__init__()
        assert build.spec.pooling
        self.modes = build.spec.pooling.modes
        self.steps = nn.Sequential(*(_module(build, x, prefix) for x in build.spec.pooling.steps))

    def forward(self, hidden: Tensor, spans: Spans | None) -> Tensor:
        """[S, size]. Without `spans`, `hidden` has only the one token that each sequence needs."""
        if spans is not None:
            hidden = torch.cat([_pool(mode, hidden, spans).float() for mode in self.modes], 1)
        pooled: Tensor = self.steps(hidden.float())
        return pooled


def _pool(mode: Mode, hidden: Tensor, spans: Spans) -> Tensor:
    if mode in ("cls", "lasttoken"):
        return hidden[spans.starts[:-1] if mode == "cls" else spans.starts[1:] - 1]
    wide, sizes = hidden.float(), spans.starts.diff()
    divisors = sizes.float().sqrt() if mode == "mean_sqrt_len_tokens" else sizes
    if mode == "weightedmean":  # a sequence's nth token weighs n
        firsts = spans.starts[:-1].repeat_interleave(sizes, output_size=len(wide))
        wide = wide * (torch.arange(1, len(wide) + 1, device=wide.device) - firsts)[:, None]
        divisors = sizes * (sizes + 1.0) / 2
    # Unlike atomic additions it sums in a fixed order. Its checks would wait for the device.
    reduction = "max" if mode == "max" else "sum"
    pooled: Tensor = torch.segment_reduce(wide, reduction, offsets=spans.starts, unsafe=True)
    return pooled if mode == "max" else pooled / divisors[:, None]


def _module(build: Build, step: Step, prefix: str) -> nn.Module:
    if isinstance(step, Projection):
        return _Projection(build, step, prefix)
    return _LabelLogits(build, step) if isinstance(step, LabelLogits) else _Normalize()


def module_tensor(folder: str, name: str) -> str:
    """The name under which a tensor is declared that a module has in a file of its own."""
    return f"{folder}/{name}"


class _Projection(Weighted):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, build: Build, spec: Projection, prefix: str) -> None:
        name = spec.name
        if spec.folder is not None:
            name = module_tensor(spec.folder, name)
        elif build.is_stored(f"{prefix}{name}.weight"):
            name = prefix + name
        weight = Weight([Shard(f"{name}.weight", (spec.outputs, spec.inputs))], in_float32=True)
        bias = Weight([Shard(f"{name}.bias", (spec.outputs,))], in_float32=True)
        super().__init__(weight=weight, bias=bias if spec.bias else None)
        self.activation: nn.Module = getattr(nn, spec.activation)()

    def forward(self, x: Tensor) -> Tensor:
        activated: Tensor = self.activation(F.linear(x, self.weight, self.bias))
        return activated


class _LabelLogits(Weighted):
    """Its own rows of the head: in 16 bits, the logits of many documents would tie."""

    rows: Tensor

    def __init__(self, build: Build, spec: LabelLogits) -> None:
        model = build.spec
        name, shape = (
            EMBEDDINGS if model.tied_embeddings else HEAD,
            (model.vocab_size, model.hidden_size),
        )
        tokens = [x for x in (spec.true_token_id, spec.false_token_id) if x is not None]
        shards = [Shard(name, shape, -2, range(token, token + 1)) for token in tokens]
        super().__init__(rows=Weight(shards, in_float32=True))
        self._multipliers = model.multipliers

    def forward(self, x: Tensor) -> Tensor:
        logits = F.linear(x, self.rows) * self._multipliers.logits
        if cap := self._multipliers.logit_cap:
            logits = cap * torch.tanh(logits / cap)
        return logits[:, :1] - logits[:, 1:].sum(1, keepdim=True)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x)
