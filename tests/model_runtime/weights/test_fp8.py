"""FP8 against transformers with the same operands rounded."""

import json
import shutil
from contextlib import nullcontext
from statistics import mean

import pytest
import torch
from safetensors.torch import load_file, save_file

from model_specs.formats.precision import Device, check_format
from model_specs.load import load_spec
from protocol.config import Config
from protocol.errors import UsageError
from tests import oracle
from tests.stages.rig import Rig, random_ids, request
from tests.tiny_models import save_model

FP8 = torch.float8_e4m3fn
PROMPTS = [random_ids(length) for length in (5, 70, 130)]
ROWS = [request(ids, logprobs=0, temperature=1, max_tokens=30) for ids in PROMPTS]
SHAPE = {"family": "Qwen2", "intermediate_size": 96}


def in_fp8(x, dim=-1):
    scales = x.abs().amax(dim, keepdim=True) / 448
    return (x / scales).to(FP8), scales


def rounded(x, dim=-1):
    values, scales = in_fp8(x, dim)
    return values.float() * scales


def rounded_copy(model, folder, dim=-1):
    """The model again, with an oracle that rounds its layers' weights and inputs."""
    copy = shutil.copytree(model, folder)
    for module in oracle.reference(copy, torch.float32).model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = rounded(module.weight.data, dim)
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return copy


def errors(generations, model):
    pairs = zip(PROMPTS, generations, strict=True)
    return [error for ids, [one] in pairs for error in oracle.logprob_errors(model, ids, one)]


def typical(values):
    """The median: a value on a rounding edge may go either way, and what follows it moves."""
    return sorted(values)[len(values) // 2]


def test_weights_and_activations_are_rounded_as_they_should_be(tmp_path):
    model = save_model(tmp_path / "model", **SHAPE)
    generations = Rig(model, quantization="fp8").run(ROWS)
    assert typical(errors(generations, rounded_copy(model, tmp_path / "copy"))) < 1e-4
    assert typical(errors(generations, model)) > 1e-2


def compressed(strategy="channel", targets=("Linear",), activations=True, **more):
    eight = {"type": "float", "num_bits": 8}
    group = {"weights": eight | {"strategy": strategy}, "targets": targets}
    group["input_activations"] = eight if activations else None
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"0": group}}
    return scheme | {"ignore": ["lm_head"]} | more


def declare(model, scheme, key="quantization_config"):
    if "quantization" in scheme:
        (model / "hf_quant_config.json").write_text(json.dumps(scheme))
    else:
        settings = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(settings | {key: scheme}))
    return Config(model=str(model))


def store_in_fp8(model, scheme, dim=-1, only="", suffix="scale"):
    """Returns the weights that the checkpoint now stands for."""
    tensors = load_file(model / "model.safetensors")
    meant = dict(tensors)
    for name in [name for name in tensors if name.endswith("proj.weight") and only in name]:
        meant[name] = rounded(tensors[name], dim)
        tensors[name], scales = in_fp8(tensors[name], dim)
        tensors[f"{name}_{suffix}"] = scales if dim == -1 else scales.squeeze()
    save_file(tensors, model / "model.safetensors")
    declare(model, scheme)
    return meant


@pytest.mark.parametrize(
    ("scheme", "dim", "suffix"),
    [
        (compressed(), -1, "scale"),
        ({"quant_method": "fp8"}, (0, 1), "scale"),
        ({"quant_method": "fp8", "weight_block_size": None}, (0, 1), "scale_inv"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, -1, "scale"),
        ({"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}, (0, 1), "scale"),
    ],
)
def test_a_checkpoint_in_fp8_loads_as_it_is(tmp_path, scheme, dim, suffix):
    model = save_model(tmp_path / "model", **SHAPE)
    copy = rounded_copy(model, tmp_path / "copy", dim)
    store_in_fp8(model, scheme, dim, suffix=suffix)
    assert typical(errors(Rig(model).run(ROWS), copy)) < 1e-4


@pytest.mark.parametrize(
    ("scheme", "only"),
    [
        (compressed(activations=False), ""),
        (compressed(ignore=["lm_head", "re:.*self_attn.*"]), "mlp"),
        (compressed(targets=["re:.*mlp.*"]), "mlp"),
        ({"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["self_attn"]}, "mlp"),
    ],
)
def test_what_a_checkpoint_leaves_unquantized_is_rounded_only_on_request(tmp_path, scheme, only):
    model = save_model(tmp_path / "model", **SHAPE)
    meant = shutil.copytree(model, tmp_path / "meant")
    in_full = rounded_copy(model, tmp_path / "copy")
    save_file(store_in_fp8(model, scheme, only=only), meant / "model.safetensors")
    assert max(errors(Rig(model).run(ROWS), meant)) < 1e-3
    assert "--quantization fp8" in load_spec(Config(model=str(model))).notes[0]
    assert typical(errors(Rig(model, quantization="fp8").run(ROWS), in_full)) < 1e-4


@pytest.mark.parametrize(
    ("scheme", "extent"),
    [
        (compressed(ignore=["re:.*mlp.gate$", "mlp.gate", "model.layers.10"]), "wholly"),
        (compressed(targets=["re:.*_proj$"]), "wholly"),
        (compressed(sparsity_config={"format": "dense"}), "wholly"),
        (compressed(ignore=["model.layers.1.mlp.down_proj"]), "partly"),
        ({"quantization": {"quant_algo": "FP8", "exclude_modules": ["*.0.mlp*"]}}, "partly"),
        ({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, "no"),
        (compressed(config_groups={}), "no"),
        (compressed(config_groups={"0": {"weights": None, "targets": ["Linear"]}}), "no"),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}, "no"),
        ({"quant_method": "modelopt", "ignore": [], "kv_cache_scheme": {"num_bits": 8}}, "no"),
        (compressed(quant_method="modelopt"), "wholly"),
    ],
)
@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_a_scheme_is_judged_by_the_layers_that_it_names(tmp_path, scheme, extent, key):
    spec = load_spec(declare(save_model(tmp_path, **SHAPE), scheme, key))
    assert (spec.fp8, bool(spec.notes)) == (extent == "wholly", extent == "partly")


def test_a_compression_config_need_not_name_its_method(tmp_path):
    model = save_model(tmp_path, **SHAPE)
    for scheme in {"sparsity_config": {"format": "dense"}}, {"rank": 8}:
        spec = load_spec(declare(model, scheme, "compression_config"))
        assert (spec.fp8, spec.notes) == (False, ())
    packed = {"sparsity_config": {"format": "sparse-bitmask"}}
    with pytest.raises(UsageError, match="format sparse-bitmask"):
        load_spec(declare(model, packed, "compression_config"))


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        (compressed("group", quant_method="modelopt"), "a scale per group"),
        ({"load_in_4bit": True}, "an unnamed method"),
        (compressed("group"), "float8 weights and a scale per group"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transforms"),
        ({"quantization": {"quant_algo": "W4A8_AWQ"}}, "quantized with W4A8_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, "quantized with FP8_PB_WO"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "format sparse-24-bitmask"),
        ("fp8", "in config.json .* malformed"),
        (compressed(ignore=["re:("]), "in config.json .* malformed"),
        ({"quantization": None}, "in hf_quant_config.json .* malformed"),
    ],
)
def test_another_scheme_is_refused_by_its_name(tmp_path, scheme, cause):
    store_in_fp8(save_model(tmp_path, **SHAPE), scheme)
    with pytest.raises(UsageError, match=cause):
        load_spec(Config(model=str(tmp_path)))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("weight", lambda x: x.to(torch.float8_e5m2), "is stored as torch.float8_e5m2"),
        ("weight", lambda x: x.view(torch.int8), "is stored as torch.int8"),
        ("weight_scale", lambda x: x.view(48, 2), r"has the shape \(48, 2\).* 96 output"),
    ],
)
def test_a_tensor_that_does_not_fit_the_scheme_is_named(tmp_path, name, change, cause):
    store_in_fp8(save_model(tmp_path, **SHAPE), compressed())
    tensors, name = load_file(tmp_path / "model.safetensors"), f"model.layers.1.mlp.up_proj.{name}"
    save_file(tensors | {name: change(tensors[name])}, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=f"{name} of .* {cause}"):
        Rig(tmp_path)


def test_fp8_kv_moves_a_byte_for_each_value_and_stays_near(tiny_model):
    narrow, wide = Rig(tiny_model, "split", kv_dtype="fp8"), Rig(tiny_model, "split")
    generations = narrow.run(ROWS, n=1)
    wide.run(ROWS)
    assert 4 * narrow.counts["kv_bytes"] == wide.counts["kv_bytes"]  # float32
    assert 1e-3 < mean(errors(generations, tiny_model)) < 0.2
    assert len({tuple(one.tokens) for one in narrow.run(ROWS[1:2], n=3)[0]}) == 3


@pytest.mark.gpu
def test_the_gpu_loses_little_more_than_the_emulation(tmp_path):
    model = save_model(tmp_path, **SHAPE, head_dim=64)
    settings = {"quantization": "fp8", "kv_dtype": "fp8", "kv_cache_tokens": 1024}
    emulated = Rig(model, **settings).run(ROWS)
    rig = Rig(model, device="cuda:0", dtype="bfloat16", max_sequences=4, **settings)
    assert mean(errors(rig.run(ROWS), model)) < 1.5 * mean(errors(emulated, model))
    assert mean(errors(rig.run(ROWS), model)) < 1.5 * mean(errors(emulated, model))  # now cached


@pytest.mark.parametrize(
    ("capability", "settings", "cause"),
    [
        ((8, 0), {"quantization": "fp8"}, "capability 8.9 or later, but cuda:0 has 8.0"),
        ((8, 6), {"kv_dtype": "fp8"}, "capability 8.9 or later"),
        ((9, 0), {"quantization": "fp8", "dtype": "float16"}, "needs --dtype bfloat16"),
        ((8, 9), {"quantization": "fp8", "kv_dtype": "fp8"}, None),
    ],
)
def test_fp8_is_refused_where_a_gpu_cannot_run_it(tmp_path, capability, settings, cause):
    config = Config(model=str(save_model(tmp_path, **SHAPE)), **{"dtype": "bfloat16"} | settings)
    with pytest.raises(UsageError, match=cause) if cause else nullcontext():
        check_format(config, load_spec(config), Device("cuda:0", 0, capability))
