"""A layer's matrices by their stored names, and the patterns by which schemes name them."""

import re
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from model_specs.checkpoint.multimodal import spellings
from model_specs.spec import (
    AttentionSpec,
    DeltaNetSpec,
    DenseSpec,
    ExpertsSpec,
    FusedExperts,
    LayerSpec,
    SeparateExperts,
)

_EXEMPTION_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
_MLP = ("gate", "up"), ("down",)
_LINEAR = re.compile(r"\.(self_attn|linear_attn|mlp|shared_expert|experts\.\d+)\.\w+$")
_WHOLE_BLOCK = re.compile(r"[\w.]+\.(self_attn|linear_attn|mlp|shared_expert)")


class Projection(NamedTuple):
    """The matrices that run as one, under each naming that checkpoints have for them.

    The first naming is that of published checkpoints, and the last is transformers' own.
    """

    namings: list[list[str]]


def projections(layer: LayerSpec) -> list[Projection]:
    """Their names are those within the layer, without ".weight"."""
    found = [Projection([names]) for names in mixer_names(layer.mixer)]
    for mlp in layer.mlps:
        if isinstance(mlp, DenseSpec):
            found += [Projection([[f"{mlp.name}.{x}_proj" for x in names]]) for names in _MLP]
        else:
            found += _expert_projections(mlp)
    return found


def mixer_names(mixer: AttentionSpec | DeltaNetSpec) -> tuple[list[str], list[str]]:
    """Those of the inputs, and that of the output. DeltaNet's two gates always stay in `dtype`."""
    if isinstance(mixer, DeltaNetSpec):
        parts = ["qkvz"] if mixer.interleaved else ["qkv", "z"]
        return [f"linear_attn.in_proj_{x}" for x in parts], ["linear_attn.out_proj"]
    inputs = "q" if mixer.kv_layer is not None else "qk" if mixer.v_from_k else "qkv"
    return [f"self_attn.{x}_proj" for x in inputs], ["self_attn.o_proj"]


def _expert_projections(mlp: ExpertsSpec) -> list[Projection]:
    gate_up, down = zip(*(expert_names(x, mlp.experts) for x in mlp.expert_names), strict=True)
    return [Projection(list(gate_up)), Projection(list(down))]


def expert_names(stored: SeparateExperts | FusedExperts, count: int) -> tuple[list[str], list[str]]:
    """Those of gate and up, and those of down."""
    if isinstance(stored, FusedExperts):
        return [stored.gate_up.removesuffix(".weight")], [stored.down.removesuffix(".weight")]
    gate, up, down = (x.removesuffix(".weight") for x in (stored.gate, stored.up, stored.down))
    each = range(count)
    return [x.format(n) for n in each for x in (gate, up)], [down.format(n) for n in each]


def exemptions(scheme: dict[str, Any]) -> list[str]:
    patterns = [pattern for key in _EXEMPTION_KEYS for pattern in scheme.get(key) or []]
    if scheme.get("quant_method") == "compressed-tensors":
        # It matches a module alone, so naming a mixer or an MLP exempts none of their matrices.
        return [pattern for pattern in patterns if not _WHOLE_BLOCK.fullmatch(pattern)]
    return patterns


def weight_groups(scheme: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of compressed-tensors' groups of modules whose weights are quantised."""
    return [group for group in (scheme.get("config_groups") or {}).values() if group.get("weights")]


def targets(groups: list[dict[str, Any]]) -> list[str]:
    return [pattern for group in groups for pattern in group["targets"]]


def named(patterns: list[str], modules: list[str]) -> set[str]:
    """Formats name a module by its class, by a regex, or by a glob for whole parts of its path.

    That path may have the prefix of a multimodal checkpoint.
    """
    is_multimodal = any("language_model" in pattern for pattern in patterns)
    paths = {path: x for x in modules for path in (spellings(x) if is_multimodal else [x])}
    dotted, found = {f".{path}.": module for path, module in paths.items()}, set[str]()
    for pattern in patterns:
        parts = f".{pattern.strip('.')}."
        if pattern == "Linear":  # which fused experts are not
            found.update(module for module in modules if _LINEAR.search(module))
        elif pattern.startswith("re:"):
            regex = re.compile(pattern.removeprefix("re:"))
            found.update(module for path, module in paths.items() if regex.match(path))
        elif set(pattern).isdisjoint("*?["):  # hundreds of these meet thousands of experts
            found.update(module for path, module in dotted.items() if parts in path)
        else:
            found.update(dotted[path] for path in dotted if fnmatchcase(path, f"*{parts}*"))
    return found
