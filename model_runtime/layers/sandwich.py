"""A layer with a norm on either side of its attention and of its MLP, as Gemma has."""

from functools import partial

from torch import Tensor, nn

from model_runtime.kernels.attention.overlap import side_by_side
from model_runtime.kernels.operands import Activations
from model_runtime.layers.attention import Attention
from model_runtime.layers.build import Build
from model_runtime.layers.experts import Experts
from model_runtime.layers.layer_embeddings import LayerEmbeddingGate
from model_runtime.layers.mlp import Mlp
from model_runtime.layers.norm import Norm
from model_runtime.step.inputs import Inputs
from model_runtime.weights.declared import Shard, Weight, Weighted
from model_specs.spec import DenseSpec, ExpertsSpec


class SandwichLayer(Weighted):
    layer_scalar: Tensor | None

    def __init__(self, build: Build, index: int, cos_sin: Tensor) -> None:
        spec, name = build.spec.layer_specs[index], f"model.layers.{index}"
        assert spec.sandwich
        scalar = Weight([Shard(f"{name}.layer_scalar", (1,))])
        super().__init__(layer_scalar=scalar if spec.sandwich.output_scalar else None)
        dense = spec.sandwich.dense_beside or spec.mlp
        assert isinstance(dense, DenseSpec)
        self.self_attn, self.mlp = Attention(build, index, cos_sin), Mlp(build, dense, name)
        self.input_layernorm = Norm(build, f"{name}.input_layernorm", self.self_attn.rounding)
        self.post_attention_layernorm = Norm(build, f"{name}.post_attention_layernorm")
        self.pre_feedforward_layernorm = Norm(
            build, f"{name}.pre_feedforward_layernorm", self.mlp.rounding
        )
        self.post_feedforward_layernorm = Norm(build, f"{name}.post_feedforward_layernorm")
        self.mixture = Mixture(build, spec.mlp, name) if isinstance(spec.mlp, ExpertsSpec) else None
        own = build.spec.layer_embeddings
        self.embedding_gate = LayerEmbeddingGate(build, name, own.size) if own else None
        self._index, self._fused = index, build.fused
        self._forks = build.fused and build.tp.size == 1  # ranks must sum in one order

    def forward(
        self, x: Tensor, residual: Tensor | None, inputs: Inputs, cache: Tensor, last_only: bool
    ) -> tuple[Tensor, None]:
        x, total = self.input_layernorm(x, residual)
        x = self.self_attn(x, inputs, cache, last_only)
        rows = inputs.last_tokens if last_only else slice(None)
        total, readers, mixture = total[rows], [self.pre_feedforward_layernorm], self.mixture
        if mixture is not None:
            readers += [mixture.input_norm, mixture.router_norm]
        dense, *routed = self._add(x, self.post_attention_layernorm, total, readers)
        if mixture is None:
            x, beside = self.mlp(dense), None
        else:
            mlp, experts = partial(self.mlp, dense), partial(mixture.experts, *routed)
            x, other = side_by_side(mlp, experts, x.device) if self._forks else (mlp(), experts())
            beside = other, mixture.dense_norm, mixture.output_norm
        norm, scalar = self.post_feedforward_layernorm, self.layer_scalar
        if (gate := self.embedding_gate) is not None:
            assert inputs.layer_embeddings is not None
            self._add(x, norm, total, [], beside)
            x, norm, beside = (
                gate(total, inputs.layer_embeddings[rows, self._index]),
                gate.norm,
                None,
            )
        self._add(x, norm, total, [], beside, scalar)
        return total, None

    def _add(
        self,
        x: Tensor,
        norm: Norm,
        total: Tensor,
        readers: list[Norm],
        beside: tuple[Tensor, Norm, Norm] | None = None,
        scalar: Tensor | None = None,
    ) -> list[Activations]:
        """The kernel `add_normed`, or for a plugin the same with a call of each module."""
        if self._fused:
            branch = beside and (beside[0], beside[1].weight, beside[2].weight)
            outputs = [each.output for each in readers]
            return norm.kernels.add_normed(x, total, norm.weight, norm.eps, outputs, branch, scalar)
        if beside is not None:
            x = beside[1].alone(x) + beside[2].alone(beside[0])
        total.add_(norm.alone(x)).mul_(1 if scalar is None else scalar)
        return [each.alone(total) for each in readers]


class Mixture(nn.Module):
    """Experts beside the dense MLP. Each has its own norms, and so has the router."""

    def __init__(self, build: Build, spec: ExpertsSpec, layer: str) -> None:
        super().__init__()
        self.experts = Experts(build, spec, layer, router_apart=True)
        self.router_norm = _RouterNorm(build, f"{layer}.router")
        self.input_norm = Norm(build, f"{layer}.pre_feedforward_layernorm_2", self.experts.rounding)
        self.dense_norm = Norm(build, f"{layer}.post_feedforward_layernorm_1")
        self.output_norm = Norm(build, f"{layer}.post_feedforward_layernorm_2")


class _RouterNorm(Norm):
    stored_as = "scale"

    def loaded(self) -> None:
        self.weight = nn.Parameter(self.weight.float() * len(self.weight) ** -0.5, False)
