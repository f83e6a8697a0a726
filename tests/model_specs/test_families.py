"""config.json: how a family is recognised, what it assumes, and what it refuses."""

import copy
import json
from pathlib import Path

import pytest
import transformers

from model_specs.families import FAMILIES
from model_specs.formats.precision import Device, choose_dtype
from model_specs.load import load_spec
from protocol.config import Config
from protocol.errors import UsageError
from tests import tiny_models
from tests.vision_models import VISION_FAMILIES

LEAST = {
    "vocab_size": 100,
    "hidden_size": 1024,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
}
HYBRID = {"model_type": "qwen3_5", "full_attention_interval": 2}


def spec_of(folder, **source):
    (folder / "config.json").write_text(json.dumps(LEAST | source))
    return load_spec(Config(model=str(folder)))


def test_every_family_has_a_small_model_in_the_tests():
    tested = {settings.get("family", "Llama") for settings in tiny_models.FAMILIES.values()}
    tested |= {family.name for family in VISION_FAMILIES.values()} - {"SmolVLM"}  # an Idefics3
    assert tested == {family.__name__ for family in FAMILIES.values()}


@pytest.mark.parametrize("kind", FAMILIES)
def test_absent_keys_mean_what_they_do_in_transformers(tmp_path, kind):
    least = LEAST | {"num_hidden_layers": 12}  # from 11, numbers of layers are saved as "05"
    if "text_config" in transformers.CONFIG_MAPPING[kind].sub_configs:
        least = {"text_config": least}
    assumed = transformers.AutoConfig.for_model(kind, **copy.deepcopy(least)).to_dict()
    assert spec_of(tmp_path, model_type=kind, **least) == spec_of(tmp_path, **assumed)


@pytest.mark.parametrize(
    "names",
    [
        {"model_type": "qwen3"},
        {"model_type": "qwen3", "architectures": ["FSDPQwen3ForCausalLM"]},
        {"model_type": "qwen3", "architectures": ["LlamaForCausalLM"]},
        {"architectures": ["Qwen3ForCausalLM"]},
        {"model_type": "qwen3_vl_text", "architectures": ["Qwen3ForCausalLM"]},
    ],
)
def test_model_type_decides_and_the_class_name_stands_in_for_it(tmp_path, names):
    assert spec_of(tmp_path, **names).layer_specs[0].mixer.qk_norm


def test_a_class_name_overrules_another_generators_type_only_on_request(tmp_path):
    names = {"model_type": "ministral3", "architectures": ["MistralForCausalLM"]}
    with pytest.raises(UsageError, match="cannot run on transformers' code"):
        spec_of(tmp_path, quantization_config={"quant_method": "fp8"}, **names)
    assert load_spec(Config(model=str(tmp_path), model_code="native")).fallback is None


def test_nulls_and_whole_floats_are_taken_as_meant(tmp_path):
    loose = {"attention_bias": None, "head_dim": None, "max_position_embeddings": 2048.0}
    assert spec_of(tmp_path, model_type="llama", **loose) == spec_of(tmp_path, model_type="llama")


def test_only_layers_that_slide_have_a_window_and_it_leaves_the_context_whole(tmp_path):
    def windows(**keys):
        spec = spec_of(tmp_path, model_type="qwen2", use_sliding_window=True, **keys)
        assert spec.context == 32768
        return [layer.mixer.window for layer in spec.layer_specs]

    assert windows(max_window_layers=1) == [None, 4096]
    assert windows(max_window_layers=2) == [None, None]
    assert windows(layer_types=["sliding_attention", "full_attention"]) == [4096, None]
    assert windows(max_window_layers=0, sliding_window=32768) == [None, None]


@pytest.mark.parametrize("how", [({"sparse_patterns": "a.json"}, False), ({}, True)])
def test_sparse_prefill_caps_the_context_at_a_window_or_refuses_the_family(tmp_path, how):
    def sparse_spec(kind):
        spec_of(tmp_path, model_type=kind)
        return load_spec(Config(model=str(tmp_path), **how[0]), sparse_search=how[1])

    spec = sparse_spec("mistral")
    assert (spec.context, spec.layer_specs[0].mixer.window) == (4096, None)
    assert "sliding window of 4096" in spec.notes[0]
    for kind in ("gemma3", "gemma4", "gpt_oss"):
        with pytest.raises(UsageError, match=r"sparse prefill cannot run .* sliding windows"):
            sparse_spec(kind)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"num_attention_heads": 0}, ">= 1.*num_attention_heads"),
        ({"num_key_value_heads": 0}, ">= 1.*num_key_value_heads"),
        ({"num_key_value_heads": 5}, r"\(32\) is no multiple of num_key_value_heads \(5\)"),
        ({"hidden_size": 16}, "head_dim comes to 0"),
        ({"head_dim": 7}, "even head size"),
        ({"hidden_size": None}, "missing.*hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"dtype": 16}, "dtype"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "does not generate text"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "does not generate text"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"num_experts_per_tok": 200}, "200 of only 128 experts"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"model_type": "qwen3_5"}, "no layer has attention"),
        (HYBRID | {"layer_types": ["full_attention"]}, "layer_types is shorter"),
        (HYBRID | {"layer_types": ["full_attention", "mamba"]}, "mamba.*layer_types"),
        (HYBRID | {"linear_num_key_heads": 5}, r"\(32\) is no multiple of linear_num_key_heads"),
        (HYBRID | {"partial_rotary_factor": 0.1}, "partial_rotary_factor leaves it 25"),
        (HYBRID | {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"model_type": ["llama"]}, "supported types"),
    ],
)
def test_a_bad_value_is_named(tmp_path, source, cause):
    with pytest.raises(UsageError, match=cause):
        spec_of(tmp_path, **{"model_type": "qwen3_moe"} | source)


def test_the_guide_shows_the_family_file_as_it_is():
    root = Path(__file__).parents[2]
    source = (root / "model_specs/families/granite.py").read_text()
    assert source in (root / "docs/internals/adding-a-model.md").read_text()


def test_a_dtype_that_we_lack_matters_only_where_it_would_be_used(tmp_path):
    spec, gpu = spec_of(tmp_path, model_type="llama", torch_dtype="auto"), Device("gpu", 0, (9, 0))
    assert choose_dtype(Config(), spec, Device("cpu", 0, None)) == "float32"
    assert choose_dtype(Config(dtype="float16"), spec, gpu) == "float16"
    with pytest.raises(UsageError, match="the dtype auto; choose another with --dtype"):
        choose_dtype(Config(), spec, gpu)


def test_a_models_own_code_is_passed_over_with_a_note(tmp_path):
    spec = spec_of(tmp_path, model_type="llama", auto_map={"AutoModelForCausalLM": "my.Model"})
    assert "own code is never run" in spec.notes[0]


@pytest.mark.parametrize(
    ("source", "capability", "dtype"),
    [
        ({"model_type": "gpt_oss"}, (9, 0), "bfloat16"),  # as published, with no dtype
        ({"model_type": "gpt_oss", "torch_dtype": "float32"}, (9, 0), "float32"),
        ({"model_type": "llama"}, (9, 0), "float32"),
        ({"model_type": "llama", "dtype": "bfloat16"}, (7, 5), "float16"),
        ({"model_type": "gemma3", "dtype": "bfloat16"}, (7, 5), "float32"),
        ({"model_type": "gemma3", "dtype": "bfloat16"}, (8, 0), "bfloat16"),
        ({"model_type": "gemma3", "dtype": "float16"}, (8, 0), "bfloat16"),
        ({"model_type": "gemma3", "dtype": "float16"}, (7, 5), "float32"),
        ({"model_type": "llama", "dtype": "float16"}, (8, 0), "float16"),
    ],
)
def test_the_dtype_that_auto_comes_to_on_a_gpu(tmp_path, source, capability, dtype):
    spec = spec_of(tmp_path, **source)
    assert choose_dtype(Config(), spec, Device("gpu", 0, capability)) == dtype
