"""Cuts a model down to one rank's share, by its own tensor-parallel plan.

What the plan leaves out stays whole on every rank, as do the embeddings and the head.
"""

import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from model_runtime.models.fallback.architecture import Pretrained
from model_runtime.tensor_parallel import TensorParallel
from model_specs.sharding import rank_heads, share
from model_specs.spec import AttentionSpec, ModelSpec

_STYLES = ("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input")


class GatheredLinear(nn.Module):
    """Computes a share of the outputs, and gives all of them."""

    def __init__(self, linear: nn.Linear, tp: TensorParallel) -> None:
        super().__init__()
        self.linear, self._tp, self._outputs = linear, tp, linear.out_features
        self._part = share(self._outputs, tp.size, tp.rank)
        _keep_outputs(linear, self._part)

    def forward(self, x: Tensor) -> Tensor:
        padding = self._part.start, self._outputs - self._part.stop
        return self._tp.sum(F.pad(self.linear(x), padding))


class SummedLinear(nn.Module):
    """Multiplies `part` of the inputs, and adds up the ranks' terms. Rank 0 has the bias."""

    def __init__(self, linear: nn.Linear, part: range, tp: TensorParallel, splits: bool) -> None:
        """With `splits`, it is given all the inputs."""
        super().__init__()
        self._tp, self._inputs = tp, slice(part.start, part.stop) if splits else slice(None)
        self.weight = _kept(linear.weight, -1, part)
        self.bias = linear.bias if tp.rank == 0 else None

    def forward(self, x: Tensor) -> Tensor:
        return self._tp.sum(F.linear(x[..., self._inputs], self.weight, self.bias))


def split_parameters(model: Pretrained) -> int:
    modules = [*(model.get_submodule(name) for name, _ in _plan(model)), *_experts(model)]
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def shard(model: Pretrained, spec: ModelSpec, tp: TensorParallel) -> None:
    assert spec.fallback
    attentions = dict(zip(spec.fallback.attention_modules, spec.attentions, strict=True))
    for name, style in list(_plan(model)):
        linear, (parent, _, own_name) = model.get_submodule(name), name.rpartition(".")
        size = linear.out_features if style.startswith("colwise") else linear.in_features
        part = share(size, tp.size, tp.rank)
        if parent in attentions and style in ("colwise", "rowwise"):
            part = _by_heads(attentions[parent], own_name, size, tp)
        if style == "colwise":
            _keep_outputs(linear, part)
        elif style == "colwise_gather_output":
            model.set_submodule(name, GatheredLinear(linear, tp))
        else:
            model.set_submodule(name, SummedLinear(linear, part, tp, style != "rowwise"))
    for experts in _experts(model):
        _shard_experts(experts, tp)


def _plan(model: Pretrained) -> Iterator[tuple[str, str]]:
    """The name and the style of each linear layer that is split."""
    plan, head = model.tp_plan or {}, model.get_output_embeddings()
    for name, module in model.named_modules():
        style = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
        if style in _STYLES and type(module) is nn.Linear and module is not head:
            yield name, style


def _experts(model: Pretrained) -> list[nn.Module]:
    """Those in transformers' common layout. Its plans give ranks whole experts, or all of them.
    As in our own layers, each rank gets the same share of every expert instead."""
    return [
        module
        for module in model.modules()
        if has_common_experts(module) and not getattr(module, "has_post_expert_norm", False)
    ]


def has_common_experts(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed"))


def _by_heads(spec: AttentionSpec, name: str, size: int, tp: TensorParallel) -> range:
    """A rank's features of a projection must be those of the heads that its KV cache has."""
    heads = rank_heads(spec.heads, spec.kv_heads, tp.size, tp.rank)
    is_kv = name.startswith(("k_", "v_"))
    own, total = (heads.kv, spec.kv_heads) if is_kv else (heads.query, spec.heads)
    return range(own.start * size // total, own.stop * size // total)


def _keep_outputs(linear: nn.Linear, part: range) -> None:
    linear.weight, linear.out_features = _kept(linear.weight, 0, part), len(part)
    if linear.bias is not None:
        linear.bias = _kept(linear.bias, 0, part)


def _shard_experts(experts: Pretrained, tp: TensorParallel) -> None:
    outputs, inputs = (-1, -2) if experts.is_transposed else (-2, -1)
    size = experts.down_proj.shape[inputs]
    units = share(size, tp.size, tp.rank)
    first, rows = "up_proj", [*units]
    if experts.has_gate:
        first = "gate_up_proj"
        if getattr(experts, "is_concatenated", True):
            rows += [size + unit for unit in units]
        else:
            rows = [*range(2 * units.start, 2 * units.stop)]
    for name, dim in [(first, outputs), *[(f"{first}_bias", -1)] * experts.has_bias]:
        kept = getattr(experts, name).index_select(dim, torch.tensor(rows))
        setattr(experts, name, nn.Parameter(kept, requires_grad=False))
    experts.down_proj = _kept(experts.down_proj, inputs, units)
    if experts.has_bias and tp.rank:
        experts.down_proj_bias.data = torch.zeros_like(experts.down_proj_bias)
    experts.register_forward_hook(lambda _module, _inputs, output: tp.sum(output))


def _kept(whole: Tensor, dim: int, part: range) -> nn.Parameter:
    return nn.Parameter(whole.narrow(dim, part.start, len(part)), requires_grad=False)
