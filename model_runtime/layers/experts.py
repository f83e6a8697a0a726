"""A mixture of experts. Every rank has the router, and the same share of each expert's units.

So any TP size works, and the ranks have equal work however the tokens are routed.
"""

import torch
from torch import Tensor, nn

from model_runtime.kernels.operands import Activations, Matrices, Quantized, Rounding, Scales
from model_runtime.kernels.reference.products import real_values
from model_runtime.layers.build import Build
from model_runtime.layers.mlp import Mlp
from model_runtime.weights.declared import Shard, Weight, Weighted, padding_to
from model_specs.sharding import share
from model_specs.spec import ExpertsSpec, FusedExperts, SeparateExperts

_LINE = 32  # int32 values in a line of the GPU's cache, within which atomic additions queue


class ExpertMatrices(Weighted):
    """One projection of all experts: `weight` is [experts, outputs, inputs], or 4-bit codes."""

    weight: Tensor
    weight_scale: Scales | None
    bias: Tensor | None  # [experts, outputs]

    def __init__(self, build: Build, spec: ExpertsSpec, shards: list[Shard], bias: bool) -> None:
        biases = (
            Weight([x.bias for x in shards], None, spec.experts, vectors=True) if bias else None
        )
        super().__init__(weight=Weight(shards, build.format, spec.experts), bias=biases)

    @property
    def matrices(self) -> Matrices:
        return Matrices(self.weight, self.weight_scale, self.bias)

    def widen(self) -> None:
        """Gives up FP8 or 4 bits for plain weights of the same values."""
        if self.weight_scale is not None:
            self.weight = nn.Parameter(real_values(self.weight, self.weight_scale), False)
            self.weight_scale = None


class Experts(Weighted):
    router: Tensor  # [experts, hidden]
    router_bias: Tensor | None
    output_scale: Tensor | None  # [experts]
    shared_gate: Tensor | None  # [1, hidden]

    def __init__(
        self, build: Build, spec: ExpertsSpec, layer: str, router_apart: bool = False
    ) -> None:
        """With `router_apart`, every call gives the router an input of its own."""
        routers = [f"{layer}.{name}" for name in spec.router_names]
        name = next(filter(build.is_stored, routers), routers[-1])
        hidden = build.spec.hidden_size
        router = Shard(name, (spec.experts, hidden))
        scale = Shard(f"{layer}.{spec.output_scale_name}", (spec.experts,))
        shared = spec.shared and Shard(f"{layer}.{spec.shared.name}_gate.weight", (1, hidden))
        super().__init__(
            router=Weight([router]),
            router_bias=Weight([router.bias]) if spec.router_bias else None,
            output_scale=Weight([scale]) if spec.output_scale_name else None,
            shared_gate=Weight([shared]) if shared else None,
        )
        self.spec, self.tp, self.kernels = spec, build.tp, build.kernels
        gate_up, down = _shards(build, spec, layer)
        self.gate_up_proj = ExpertMatrices(build, spec, gate_up, spec.bias)
        self.down_proj = ExpertMatrices(build, spec, down, spec.bias and build.tp.rank == 0)
        self.shared_expert = Mlp(build, spec.shared, layer) if spec.shared else None
        # The tokens that went to each expert in the last step.
        lines = torch.zeros(spec.experts, _LINE, dtype=torch.int32, device=build.tp.device)
        self.counts = lines[:, 0]
        self._rounding = build.format.rounding
        self.rounding: Rounding | None = None
        if build.fused and self._rounding:
            self.rounding = self._rounding._replace(keeps_exact=not router_apart)

    def forward(self, x: Activations, router_input: Tensor | None = None) -> Tensor:
        if router_input is None:
            router_input = x.exact if isinstance(x, Quantized) else x
            assert router_input is not None
        spec, gate_up, down = self.spec, self.gate_up_proj.matrices, self.down_proj.matrices
        routed = x
        if gate_up.in_fp8 and not isinstance(x, Quantized):
            routed = self.kernels.quantize(x, self._rounding)
        logits = self.kernels.linear(router_input, self.router, self.router_bias)
        routing = self.kernels.route(
            logits, spec.top_k, spec.renormalize, self.counts, self.output_scale
        )
        term = self.kernels.experts(routed, routing, gate_up, down, spec.activation)
        if self.shared_expert is not None:
            assert self.shared_gate is not None
            gates = self.kernels.linear(router_input, self.shared_gate)
            weights = self.kernels.elementwise(torch.sigmoid, gates)
            term.addcmul_(self.shared_expert.term(x), weights)
        return self.tp.sum(term)


def _shards(build: Build, spec: ExpertsSpec, layer: str) -> tuple[list[Shard], list[Shard]]:
    """Of gate and up, and of down. Units of padding are zero in all three, and so add nothing."""
    hidden, size = build.spec.hidden_size, spec.size
    units = share(size, build.tp.size, build.tp.rank)
    # On a GPU, the rows of down must start at multiples of 16 bytes.
    padding = padding_to(max(build.alignment, 16 if build.tp.device.type == "cuda" else 1), units)

    def shard(name: str, shape: tuple[int, ...], dim: int, part: range = units) -> Shard:
        return Shard(f"{layer}.{name}", shape, dim, part, padding)

    stored = (x for x in spec.expert_names if build.is_stored(f"{layer}.{x.down.format(0)}"))
    match next(stored, spec.expert_names[-1]):
        case FusedExperts(gate_up=gate_up, down=down) as fused:
            rows = range(2 * size)
            both = (rows[::2], rows[1::2]) if fused.interleaved else (rows[:size], rows[size:])
            shape, own = (spec.experts, 2 * size, hidden), slice(units.start, units.stop)
            shards = [shard(gate_up, shape, -2, half[own]) for half in both]
            shards.append(shard(down, (spec.experts, hidden, size), -1))
            shards = [x._replace(transposed=fused.transposed) for x in shards]
            return shards[:2], shards[2:]
        case SeparateExperts(gate=gate, up=up, down=down):
            each = range(spec.experts)
            halves = [
                shard(half.format(n), (size, hidden), -2) for n in each for half in (gate, up)
            ]
            return halves, [shard(down.format(n), (hidden, size), -1) for n in each]
