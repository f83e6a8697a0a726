"""Writes checkpoints in each 4-bit format, beside a copy with the weights that they stand for.

compressed-tensors packs its own. The other formats' libraries bring too much to install, so these
writers pack as they do, and `samples.safetensors` holds a matrix from each library itself.
"""

import re
import shutil
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization import preset_name_to_scheme as preset
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from tests.model_runtime.weights.test_fp8 import declare

MATRIX = r"proj\.weight$"


def integers(weight, size, reordered=False, symmetric=False):
    """Codes [N, K], scales in float16 and zeros [N, G], each input's group, and their meaning."""
    groups = torch.arange(weight.shape[1]) // size
    if reordered:  # alike for matrices with the same input
        groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))]
    parts = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (torch.stack([f(x, 1) for x in parts], 1) for f in (torch.amin, torch.amax))
    low, high = low.clamp(max=0), high.clamp(min=0)
    if symmetric:
        low, high = -torch.maximum(high, -low), torch.maximum(high, -low)
    scales = ((high - low) / 15).half()
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round()
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    return codes.int(), scales, zeros.int(), groups, (codes - zeros[:, groups]) * scales[:, groups]


def words(codes, order=range(8)):
    """Packs the last dimension."""
    eights = F.pad(codes, (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return sum(eights[..., source] << 4 * place for place, source in enumerate(order))


def awq(weight, size=64):
    codes, scales, zeros, _, meant = integers(weight, size)
    pack = partial(words, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, meant


def gptq(weight, version=1, size=64, **settings):
    codes, scales, zeros, groups, meant = integers(weight, size, **settings)
    qzeros = words(zeros.T) - 0x11111111 * (version == 1)
    tensors = {"qweight": words(codes).T, "qzeros": qzeros, "scales": scales.T}
    return tensors | {"g_idx": groups.int(), "bias": torch.zeros(len(weight))}, meant


def compressed_with_order(weight):
    """As compressed-tensors wrote it until it gave up activation order by groups."""
    codes, scales, _, groups, meant = integers(weight, 32, reordered=True, symmetric=True)
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_g_idx": groups.int()}
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, meant


def compressed(scheme, layout, weight):
    settings, tensors = scheme.weights, {"weight": weight}
    groups = weight.unflatten(1, (-1, settings.group_size or weight.shape[1]))
    if settings.strategy == "tensor_group":
        tensors["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    tensors["weight_scale"], tensors["weight_zero_point"] = calculate_qparams(
        groups.amin(2), groups.amax(2), settings, tensors.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress(tensors, scheme)
    meant = compressor.decompress(tensors, scheme)["weight"].float()
    if settings.strategy == "tensor_group":  # which the library gives only in bfloat16
        unscaled = compressor.decompress(tensors | {"weight_global_scale": torch.ones(1)}, scheme)
        meant = unscaled["weight"].float() / tensors["weight_global_scale"]
    return tensors, meant


def by_library(scheme, layout="pack-quantized"):
    if isinstance(scheme, dict):
        weights = QuantizationArgs(num_bits=4, **scheme)
        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    config = QuantizationConfig(config_groups={"0": scheme}, format=layout, ignore=["lm_head"])
    return config.model_dump(mode="json"), partial(compressed, scheme, layout)


def modelopt(weight):
    tensors, meant = FORMATS["compressed NVFP4"][1](weight)
    scale = 1 / tensors["weight_global_scale"][0]
    own = {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"]}
    return own | {"weight_scale_2": scale, "input_scale": scale.clone()}, meant


def mxfp4_blocks(weight):
    """Of stacked matrices [E, N, K], as gpt-oss has them."""
    tensors, _ = FORMATS["compressed MXFP4"][1](weight.flatten(0, 1))
    blocks = tensors["weight_packed"].view(*weight.shape[:2], -1, 16)
    return blocks, tensors["weight_scale"].view(blocks.shape[:-1])


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": False}
_ORDERED = by_library({"group_size": 32})[0]
_ORDERED["config_groups"]["0"]["weights"]["actorder"] = "group"
# By name: the quantization config, and what makes a matrix's tensors and their meaning.
FORMATS = {
    "AWQ": (AWQ, awq),
    "GPTQ": (GPTQ | {"sym": True}, partial(gptq, symmetric=True)),
    "GPTQ in order": (GPTQ | {"desc_act": True}, partial(gptq, reordered=True)),
    "GPTQ v2 by channel": (
        GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1},
        partial(gptq, version=2, size=1 << 20),
    ),
    "compressed W4A16": by_library({"group_size": 32}),
    "compressed with zeros": by_library({"group_size": 16, "symmetric": False}),
    "compressed in order": (_ORDERED, compressed_with_order),
    "compressed NVFP4": by_library(preset("NVFP4A16", ["Linear"]), "nvfp4-pack-quantized"),
    "compressed MXFP4": by_library(preset("MXFP4A16", ["Linear"]), "mxfp4-pack-quantized"),
    "ModelOpt": ({"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, modelopt),
}


def quantize_model(source, folder, scheme, write, only=MATRIX):
    """Gives the folders of the checkpoint, and of its copy in float32."""
    ignored = shutil.ignore_patterns("*.safetensors")
    model, meant = (shutil.copytree(source, folder / x, ignore=ignored) for x in ("model", "meant"))
    stored = load_file(source / "model.safetensors")
    wide = dict(stored)
    for name in [name for name in stored if re.search(only, name)]:
        tensors, wide[name] = write(stored.pop(name).float())
        own = {name.removesuffix("weight") + key: x.contiguous() for key, x in tensors.items()}
        stored = own | stored  # a real bias wins
    save_file(stored, model / "model.safetensors")
    save_file(wide, meant / "model.safetensors")
    declare(model, scheme)
    return model, meant
