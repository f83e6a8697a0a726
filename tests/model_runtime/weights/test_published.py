"""Published checkpoints that are too large to load here: every key and tensor is accounted for.

The configs are the published ones. The tensors are those that transformers has for them, and they
add up to the sizes that the checkpoints' own indexes and headers state.
"""

import json
import math
from types import SimpleNamespace

import msgspec
import pytest
import torch
import transformers

from benchmarks.support.shapes import GEMMA4_26B, GPT_OSS_20B, SHAPES
from model_runtime.kernels import REFERENCE
from model_runtime.layers.build import Build
from model_runtime.models.decoder import Model
from model_runtime.weights.declared import Weighted
from model_specs.checkpoint.multimodal import text_config, text_name
from model_specs.families import FAMILIES
from model_specs.load import load_spec
from model_specs.sizes.memory import weight_bytes
from protocol.config import Config
from tests.tiny_models import FULL, SLIDING

GPT_OSS = {key: x for key, x in GPT_OSS_20B.items() if key != "dtype"} | {
    "attention_bias": True,
    "attention_dropout": 0.0,
    "eos_token_id": 200002,
    "experts_per_token": 4,
    "hidden_act": "silu",
    "initial_context_length": 4096,
    "initializer_range": 0.02,
    "layer_types": [SLIDING, FULL] * 12,
    "output_router_logits": False,
    "pad_token_id": 199999,
    "quantization_config": {
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
        "quant_method": "mxfp4",
    },
    "rms_norm_eps": 1e-05,
    "rope_scaling": {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "rope_type": "yarn",
        "truncate": False,
    },
    "rope_theta": 150000,
    "router_aux_loss_coef": 0.9,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
    "transformers_version": "4.55.0.dev0",
    "use_cache": True,
}
GEMMA_TEXT = {key: x for key, x in GEMMA4_26B.items() if key != "architectures"} | {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "bos_token_id": 2,
    "eos_token_id": 1,
    "hidden_activation": "gelu_pytorch_tanh",
    "initializer_range": 0.02,
    "layer_types": [*[SLIDING] * 5, FULL] * 5,
    "num_kv_shared_layers": 0,
    "pad_token_id": 0,
    "rms_norm_eps": 1e-06,
    "rope_parameters": {
        FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        SLIDING: {"rope_theta": 1e4, "rope_type": "default"},
    },
    "tie_word_embeddings": True,
    "use_bidirectional_attention": "vision",
    "use_cache": True,
    "use_double_wide_mlp": False,
    "vocab_size_per_layer_input": 262144,
}
# Of the outer config's other keys, which are about images, sound and video, only those with sizes.
GEMMA = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "audio_config": None,
    "dtype": "bfloat16",
    "model_type": "gemma4",
    "text_config": GEMMA_TEXT,
    "tie_word_embeddings": True,
    "vision_config": {
        "head_dim": 72,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "num_hidden_layers": 27,
        "num_key_value_heads": 16,
        "standardize": True,
    },
}
READ_ELSEWHERE = {"architectures", "model_type", "quantization_config", "eos_token_id"}
FOR_TRAINING = {
    "attention_dropout",
    "initializer_range",
    "output_router_logits",
    "router_aux_loss_coef",
}
# The tokenizer has its own special tokens, and transformers does not read the last two either.
UNUSED = {
    "bos_token_id",
    "pad_token_id",
    "transformers_version",
    "use_cache",
    "experts_per_token",
    "initial_context_length",
}


def gpt_oss_index(layers):
    """The names in gpt-oss-20b's model.safetensors.index.json, whose 24 layers are all alike."""
    linear = [*(f"self_attn.{x}_proj" for x in "qkvo"), "mlp.router"]
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    names = ["input_layernorm.weight", "post_attention_layernorm.weight", "self_attn.sinks"]
    names += [f"{name}.{kind}" for name in linear for kind in ("weight", "bias")]
    names += [f"{name}_{kind}" for name in experts for kind in ("blocks", "scales", "bias")]
    around = {"model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"}
    return around | {f"model.layers.{n}.{name}" for n in range(layers) for name in names}


def spec_of(folder, config, **settings):
    (folder / "config.json").write_text(json.dumps(config))
    return load_spec(Config(model=str(folder), **settings))


def declared(spec):
    """The name and stored shape of each tensor that the layers would read."""
    tp = SimpleNamespace(size=1, rank=0, device=torch.device("cpu"))
    model = Model(Build(spec, tp, REFERENCE, torch.bfloat16, True, lambda name: False, None))
    modules = (module for module in model.modules() if isinstance(module, Weighted))
    weights = (weight for module in modules for weight in module.declared.values() if weight)
    return {x.name: x.as_stored.shape for weight in weights for x in weight.shards}


def in_transformers(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config = None
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    return {name: tuple(tensor.shape) for name, tensor in state.items()}


def unexplained_keys(config):
    read = {field.name for field in msgspec.structs.fields(FAMILIES[config["model_type"]])}
    return text_config(config).keys() - read - READ_ELSEWHERE - FOR_TRAINING - UNUSED


@pytest.mark.parametrize(
    ("config", "shape"), [(GPT_OSS, SHAPES["gpt-oss-20b"]), (GEMMA, GEMMA4_26B)]
)
def test_every_key_is_read_or_known_not_to_matter(tmp_path, config, shape):
    assert not unexplained_keys(config)
    assert spec_of(tmp_path, config) == spec_of(tmp_path, shape)  # which the benchmarks run


def test_every_tensor_of_gpt_oss_20b(tmp_path):
    spec = spec_of(tmp_path, GPT_OSS, max_model_len=2048)
    tensors = declared(spec)
    assert tensors == in_transformers(tmp_path)
    # Two tensors stand for each matrix of experts: half a byte a value, and a byte for each 32.
    packed = {
        f"model.layers.{n}.{x}" for n, names in enumerate(spec.four_bit.matrices) for x in names
    }
    assert packed == {name for name in tensors if name.endswith("_proj")}
    stored = {name + kind for name in packed for kind in ("_blocks", "_scales")}
    assert tensors.keys() - packed | stored == gpt_oss_index(24)
    sizes = (math.prod(shape) * (17 / 32 if x in packed else 2) for x, shape in tensors.items())
    assert sum(sizes) == 13_761_264_768
    assert weight_bytes(spec, 1, 2) == pytest.approx(13_761_264_768, rel=0.06)


def test_every_tensor_of_gemma_4_26b(tmp_path):
    spec = spec_of(tmp_path, GEMMA, max_model_len=2048)
    stored = {text_name(name): shape for name, shape in in_transformers(tmp_path).items()}
    del stored["lm_head.weight"]  # tied
    assert (len(stored), sum(map(math.prod, stored.values()))) == (1013, 25_805_936_206)
    text = {name: shape for name, shape in stored.items() if not spec.ignores(name)}
    assert declared(spec) == text
    assert sum(map(math.prod, text.values())) == 25_233_141_790
    assert weight_bytes(spec, 1, 2) == pytest.approx(2 * 25_233_141_790, rel=0.01)
