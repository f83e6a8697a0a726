"""What a checkpoint says of its own quantisation."""

import re
from pathlib import Path
from typing import Any, Literal

from protocol.errors import UsageError
from protocol.model_files import read_json

# "partly": only the weights are in FP8, or only some layers.
StoredFp8 = Literal["no", "partly", "wholly"]

_EXEMPTION_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
_NEVER_QUANTIZED = re.compile("lm_head|embed|norm")


def stored_fp8(model: str, folder: Path, source: dict[str, Any]) -> StoredFp8:
    """`source` is config.json. Refuses any quantisation but FP8 by tensor or by channel."""
    # NVIDIA's ModelOpt has a file of its own, and does not always repeat it in config.json.
    scheme = source.get("quantization_config") or read_json(folder / "hf_quant_config.json")
    if not scheme:
        return "no"
    scheme = scheme.get("quantization", scheme)
    if unsupported := _unsupported(scheme):
        raise UsageError(
            f"model {model} is quantized with {unsupported}, which is not supported; "
            "FP8 with per-tensor or per-channel scales is"
        )
    exempt = [name for key in _EXEMPTION_KEYS for name in scheme.get(key) or []]
    whole = all(map(_NEVER_QUANTIZED.search, exempt))
    if scheme.get("quant_method") == "compressed-tensors":
        whole &= any(
            "Linear" in group["targets"] and group.get("input_activations")
            for group in scheme["config_groups"].values()
        )
    return "wholly" if whole else "partly"


def _unsupported(scheme: dict[str, Any]) -> str | None:
    method = scheme.get("quant_method")
    if algorithm := scheme.get("quant_algo"):
        return None if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN") else str(algorithm)
    if method in ("fp8", "fbgemm_fp8"):
        return "a scale per block" if scheme.get("weight_block_size") else None
    if method != "compressed-tensors":
        return str(method or "an unnamed method")
    if scheme.get("transform_config"):
        return "transforms of its activations"
    for group in scheme["config_groups"].values():
        kind, bits, strategy = (group["weights"][key] for key in ("type", "num_bits", "strategy"))
        if (kind, bits) != ("float", 8) or strategy not in ("tensor", "channel"):
            return f"{kind}{bits} weights and a scale per {strategy}"
    return None
