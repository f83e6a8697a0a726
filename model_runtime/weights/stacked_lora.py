"""LoRA on experts. PEFT adapts them as transformers holds them in memory, stacked and fused,
whichever way the base stores them. E is experts, and r the rank.
"""

import re
from typing import NamedTuple

from torch import Tensor

from model_specs.checkpoint.lora import plain_name
from model_specs.spec import ExpertsSpec, FusedExperts, ModelSpec

_STACKED = re.compile(r"\.experts(\.base_layer)?\.lora_[AB]\.")


class Place(NamedTuple):
    """Where a stored matrix lies in a stacked parameter [E, rows, columns]."""

    parameter: str
    shape: tuple[int, int, int]
    expert: int | slice = slice(None)
    rows: slice = slice(None)

    def factors(self, b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        """Its own part of B [rows, r * E] and of A [E * r, columns]."""
        experts, rows, columns = self.shape
        left = b.view(rows, -1, experts).permute(2, 0, 1)
        return left[self.expert, self.rows], a.view(experts, -1, columns)[self.expert]


def expert_places(spec: ModelSpec) -> dict[str, Place]:
    """By each name under which a checkpoint may store experts."""
    places: dict[str, Place] = {}
    for layer, mlp in _mixtures(spec).items():
        fused, size, hidden = mlp.expert_names[-1], mlp.size, spec.hidden_size
        assert isinstance(fused, FusedExperts)
        gate_up = Place(layer + fused.gate_up, (mlp.experts, 2 * size, hidden))
        down = Place(layer + fused.down, (mlp.experts, hidden, size))
        halves = slice(size), slice(size, None)
        if fused.interleaved:
            halves = slice(0, None, 2), slice(1, None, 2)
        for names in mlp.expert_names:
            if isinstance(names, FusedExperts):
                places |= {layer + names.gate_up: gate_up, layer + names.down: down}
                continue
            for n in range(mlp.experts):
                places[layer + names.gate.format(n)] = gate_up._replace(expert=n, rows=halves[0])
                places[layer + names.up.format(n)] = gate_up._replace(expert=n, rows=halves[1])
                places[layer + names.down.format(n)] = down._replace(expert=n)
    return places


def routers(spec: ModelSpec) -> dict[str, str]:
    """From each name under which a router may be stored to the one that it has in memory."""
    return {
        layer + name: layer + mlp.router_names[-1]
        for layer, mlp in _mixtures(spec).items()
        for name in mlp.router_names
    }


def _mixtures(spec: ModelSpec) -> dict[str, ExpertsSpec]:
    layers = {f"model.layers.{n}.": layer.mlp for n, layer in enumerate(spec.layer_specs)}
    return {prefix: mlp for prefix, mlp in layers.items() if isinstance(mlp, ExpertsSpec)}


def factor_name(stored: str, shapes: dict[str, tuple[int, ...]], spec: ModelSpec) -> str:
    """Like `plain_name`. Stacked factors do not name their parameter, so their shapes must tell."""
    name = plain_name(stored)
    if not _STACKED.search(stored):
        return name
    a, b = (shapes.get(re.sub(r"\.lora_[AB]\.", f".lora_{half}.", stored), ()) for half in "AB")
    sizes = {(spec.hidden_size, mlp.size) for mlp in _mixtures(spec).values()}
    parameter = "down_proj" if b[:1] + a[-1:] in sizes else "gate_up_proj"
    return name.replace(".lora_", f".{parameter}.lora_")
