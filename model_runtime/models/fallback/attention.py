"""Our paged attention, behind transformers' attention interface.

A step is one row of T tokens to transformers, with each token's position. H and G are a rank's
query and KV heads, and D is the head size.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

from model_runtime.kernels import Kernels
from model_runtime.layers.paged_attention import PagedAttention
from model_runtime.layers.rope import rope_table
from model_runtime.step.inputs import Inputs
from model_runtime.tensor_parallel import TensorParallel
from model_specs.sharding import rank_heads
from model_specs.sizes.cache_layout import kv_place
from model_specs.spec import ModelSpec

NAME = "splitbatch"  # no mask is registered under it, so transformers builds none


@dataclass
class Step:
    inputs: Inputs
    pools: list[Tensor]
    kernels: Kernels
    calls: Iterator["AttentionCall"]  # those that are still to come
    zeros: Tensor  # [T], like `rows`
    rows: Tensor  # 0 to T - 1
    rope_tables: dict[Tensor, Tensor] = field(default_factory=dict)  # by transformers' cosines


# Not every model passes keyword arguments on to its attention.
STEP: ContextVar[Step] = ContextVar("step")


class AttentionCall(PagedAttention):
    """One of the calls that a model makes in each step. It has a layer of the KV cache."""

    def __init__(self, model: ModelSpec, index: int, tp: TensorParallel, kernels: Kernels) -> None:
        super().__init__()
        self.spec = spec = model.attentions[index]
        self.tp, self.kernels = tp, kernels
        self.heads = rank_heads(spec.heads, spec.kv_heads, tp.size, tp.rank)
        self.group, self.place = kv_place(model, index)
        self.sinks = self.prefill = self.sparse = None
        self._no_rotation = rope_table(spec.rope, spec.head_size, 1).to(tp.device)

    def forward(
        self, step: Step, q: Tensor, k: Tensor, v: Tensor, scale: float, sinks: Tensor | None
    ) -> Tensor:
        """From [T, heads, size] each, to the same for the queries' heads and the values' size.

        Where the model's plan does not split the heads, each rank still attends only with its own.
        """
        own, heads, size = self.heads, q.shape[1], self.spec.head_size
        parts = _cut(q, own.query), _cut(k, own.kv), _cut(v, own.kv)
        padded = [x if x.shape[2] == size else F.pad(x, (0, size - x.shape[2])) for x in parts]
        qkv = torch.cat([x.to(v.dtype) for x in padded], dim=1).contiguous()
        self.sinks = None if sinks is None else _cut(sinks.view(1, -1), own.query)[0].to(v.dtype)
        out = self.store_and_attend(step, qkv, scale, self._no_rotation, step.zeros)
        out = out[..., : v.shape[2]].contiguous()
        if heads == len(own.query):
            return out
        return self.tp.sum(F.pad(out, (0, 0, own.query.start, heads - own.query.stop)))

    def store_and_attend(
        self,
        step: Step,
        qkv: Tensor,
        scale: float,
        cos_sin: Tensor,
        rows: Tensor,
        norms: tuple[Tensor, Tensor] | None = None,
        eps: float = 0.0,
    ) -> Tensor:
        """qkv is [T, H + 2G, D]. Token t is rotated by cos_sin[rows[t]]."""
        cache, slots = step.pools[self.group][self.place], step.inputs.kv[self.group].slots
        q_scale = round(scale * self.spec.head_size**0.5, 12)  # exactly 1 for the usual scale
        q = self.kernels.rope_and_store(qkv, cos_sin, rows, slots, cache, norms, eps, q_scale)
        out = q.new_empty(q.shape)
        self.attend(q, cache, step.inputs, out)
        return out


def _cut(x: Tensor, heads: range) -> Tensor:
    """x has these heads, or all."""
    return x if x.shape[1] == len(heads) else x[:, heads.start : heads.stop]


def _interface(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, T, size] to [1, T, heads, size]. `describe` has checked the rest."""
    step, scale = STEP.get(), query.shape[3] ** -0.5 if scaling is None else scaling
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    return next(step.calls)(step, q, k, v, scale, s_aux)[None], None


transformers.AttentionInterface.register(NAME, _interface)
