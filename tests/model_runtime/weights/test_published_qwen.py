"""Qwen3.5 as it is published: every key of its config, and every tensor of its index.

The index is written out here without transformers. It has as many tensors and bytes as the
published ones state, and small checkpoints in its layout give transformers' logprobs.
"""

import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.support.shapes import QWEN3_5_9B, QWEN3_5_35B
from model_specs.checkpoint.multimodal import text_name
from model_specs.sizes.memory import weight_bytes
from tests.model_runtime.four_bit.test_formats import in_4_bits, worst_error
from tests.model_runtime.four_bit.writers import FORMATS, quantize_model
from tests.model_runtime.test_experts import ranks
from tests.model_runtime.weights.test_block_fp8 import MATRIX, QWEN
from tests.model_runtime.weights.test_fp8 import compressed
from tests.model_runtime.weights.test_hybrid_formats import in_block_fp8, save
from tests.model_runtime.weights.test_published import declared, spec_of, unexplained_keys
from tests.tiny_models import FULL, LINEAR

TEXT = {  # of Qwen3.5-122B-A10B
    "attention_bias": False,
    "attention_dropout": 0.0,
    "attn_output_gate": True,
    "dtype": "bfloat16",
    "eos_token_id": 248044,
    "full_attention_interval": 4,
    "head_dim": 256,
    "hidden_act": "silu",
    "hidden_size": 3072,
    "initializer_range": 0.02,
    "layer_types": [*[LINEAR] * 3, FULL] * 12,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 64,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "mlp_only_layers": [],
    "model_type": "qwen3_5_moe_text",
    "moe_intermediate_size": 1024,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "num_attention_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-06,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_type": "default",
    },
    "router_aux_loss_coef": 0.001,
    "shared_expert_intermediate_size": 1024,
    "use_cache": True,
    "vocab_size": 248320,
}
VISION = {
    "deepstack_visual_indexes": [],
    "depth": 27,
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_size": 1152,
    "in_channels": 3,
    "initializer_range": 0.02,
    "intermediate_size": 4304,
    "model_type": "qwen3_5_moe",
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
QWEN3_NEXT = {  # Qwen3-Next-80B-A3B-Thinking
    **{key: x for key, x in TEXT.items() if key.startswith(("linear_", "num_", "max_", "head_"))},
    "architectures": ["Qwen3NextForCausalLM"],
    "attention_dropout": 0.0,
    "bos_token_id": 151643,
    "decoder_sparse_step": 1,
    "eos_token_id": 151645,
    "full_attention_interval": 4,
    "hidden_act": "silu",
    "hidden_size": 2048,
    "initializer_range": 0.02,
    "intermediate_size": 5120,
    "linear_num_value_heads": 32,
    "mlp_only_layers": [],
    "model_type": "qwen3_next",
    "moe_intermediate_size": 512,
    "norm_topk_prob": True,
    "num_attention_heads": 16,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "output_router_logits": False,
    "partial_rotary_factor": 0.25,
    "rms_norm_eps": 1e-06,
    "rope_scaling": None,
    "rope_theta": 10000000,
    "router_aux_loss_coef": 0.001,
    "shared_expert_intermediate_size": 512,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "transformers_version": "4.57.0.dev0",
    "use_cache": True,
    "use_sliding_window": False,
    "vocab_size": 151936,
}
# The state is always in float32, there is no multi-token prediction, and every layer has experts.
UNUSED = {
    "mamba_ssm_dtype",
    "mtp_num_hidden_layers",
    "mtp_use_dedicated_embeddings",
    "mlp_only_layers",
}
LAYER = "model.language_model.layers.{}."
IN_FLOAT32 = re.compile(r"linear_attn\.(A_log|norm\.weight)$")


def published(shape):
    """The config of Qwen3.5-122B-A10B, with another model's shape in place of its own."""
    text = TEXT | {key: x for key, x in shape.items() if not isinstance(x, list | dict)}
    text["layer_types"] = text["layer_types"][: text["num_hidden_layers"]]
    return around(text)


def around(text):
    moe = "moe" in text["model_type"]
    return {
        "architectures": [f"Qwen3_5{'Moe' * moe}ForConditionalGeneration"],
        "image_token_id": 248056,
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": text,
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
        "transformers_version": "4.57.0.dev0",
        "video_token_id": 248057,
        "vision_config": VISION | {"out_hidden_size": text["hidden_size"]},
        "vision_end_token_id": 248054,
        "vision_start_token_id": 248053,
    }


def layer_tensors(text, kind, fused):
    hidden, head = text["hidden_size"], text["head_dim"]

    def mlp(name, size):
        found = {f"{name}.{x}_proj.weight": (size, hidden) for x in ("gate", "up")}
        return found | {f"{name}.down_proj.weight": (hidden, size)}

    found = {f"{x}_layernorm.weight": (hidden,) for x in ("input", "post_attention")}
    if kind == FULL:
        q, kv = head * text["num_attention_heads"], head * text["num_key_value_heads"]
        shapes = {"q_proj": (2 * q, hidden), "k_proj": (kv, hidden), "v_proj": (kv, hidden)}
        shapes |= {"o_proj": (hidden, q), "q_norm": (head,), "k_norm": (head,)}
        found |= {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}
    else:
        heads, size = text["linear_num_value_heads"], text["linear_value_head_dim"]
        qkv = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"] + heads * size
        shapes = {"in_proj_qkv": (qkv, hidden), "in_proj_z": (heads * size, hidden)}
        shapes |= {"in_proj_a": (heads, hidden), "in_proj_b": (heads, hidden), "norm": (size,)}
        shapes |= {"conv1d": (qkv, 1, 4), "out_proj": (hidden, heads * size)}
        found |= {f"linear_attn.{name}.weight": shape for name, shape in shapes.items()}
        found |= {"linear_attn.A_log": (heads,), "linear_attn.dt_bias": (heads,)}
    if "moe" not in text["model_type"]:
        return found | mlp("mlp", text["intermediate_size"])
    experts, size = text["num_experts"], text["moe_intermediate_size"]
    found |= {"mlp.gate.weight": (experts, hidden), "mlp.shared_expert_gate.weight": (1, hidden)}
    found |= mlp("mlp.shared_expert", text["shared_expert_intermediate_size"])
    if fused:
        found["mlp.experts.gate_up_proj"] = experts, 2 * size, hidden
        return found | {"mlp.experts.down_proj": (experts, hidden, size)}
    return found | {k: x for n in range(experts) for k, x in mlp(f"mlp.experts.{n}", size).items()}


def tower_tensors(hidden):
    size, inner, merged = 1152, 4304, 4 * 1152
    block = {"norm1": (size,), "norm2": (size,), "attn.qkv": (3 * size, size)}
    block |= {"attn.proj": (size, size), "mlp.linear_fc1": (inner, size)}
    block |= {"mlp.linear_fc2": (size, inner)}
    shapes = {f"blocks.{n}.{name}": shape for n in range(27) for name, shape in block.items()}
    shapes |= {"patch_embed.proj": (size, 3, 2, 16, 16), "merger.norm": (size,)}
    shapes |= {"merger.linear_fc1": (merged, merged), "merger.linear_fc2": (hidden, merged)}
    found = {f"model.visual.{name}.weight": shape for name, shape in shapes.items()}
    found |= {f"model.visual.{name}.bias": shape[:1] for name, shape in shapes.items()}
    return found | {"model.visual.pos_embed.weight": (2304, size)}


def index(config, fused=True):
    """Each tensor's shape, but for scales. Quantised checkpoints store their experts one by one."""
    text = config["text_config"]
    hidden, table = text["hidden_size"], (text["vocab_size"], text["hidden_size"])
    found = {} if config["tie_word_embeddings"] else {"lm_head.weight": table}
    found["model.language_model.embed_tokens.weight"] = table
    found["model.language_model.norm.weight"] = (hidden,)
    for number, kind in enumerate(text["layer_types"]):
        own = layer_tensors(text, kind, fused)
        found |= {LAYER.format(number) + name: shape for name, shape in own.items()}
    # The head for multi-token prediction.
    found |= {f"mtp.layers.0.{name}": x for name, x in layer_tensors(text, FULL, False).items()}
    norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    found |= {f"mtp.{name}.weight": (hidden,) for name in norms}
    return found | {"mtp.fc.weight": (hidden, 2 * hidden)} | tower_tensors(hidden)


def test_every_key_is_read_or_known_not_to_matter(tmp_path):
    assert unexplained_keys(published({})) == UNUSED
    assert unexplained_keys(QWEN3_NEXT) == {"use_sliding_window"}  # which transformers ignores too
    for shape in (QWEN3_5_9B, QWEN3_5_35B):  # which the benchmarks run
        assert spec_of(tmp_path, published(shape)) == spec_of(tmp_path, shape)


def test_the_index_has_the_published_numbers_of_tensors_and_bytes():
    dense = index(published(QWEN3_5_9B))
    sizes = (math.prod(x) * (4 if IN_FLOAT32.search(name) else 2) for name, x in dense.items())
    assert (len(dense), sum(sizes)) == (775, 19_306_216_416)
    in_fp8 = index(published(QWEN3_5_35B), fused=False)
    scaled = [name for name in in_fp8 if MATRIX.search(name) and ".visual." not in name]
    assert len(in_fp8) + len(scaled) == 64_196


@pytest.mark.parametrize(
    ("shape", "values"),
    [
        (QWEN3_5_9B, 9_653_104_368),
        (QWEN3_5_35B, 35_951_822_704),
        pytest.param({}, 125_086_497_008, marks=pytest.mark.slow),
    ],
    ids=["9B", "35B-A3B", "122B-A10B"],
)
def test_every_tensor_is_read_or_left_on_purpose(tmp_path, shape, values):
    spec = spec_of(tmp_path, published(shape), max_model_len=2048)
    stored = {text_name(name): x for name, x in index(published(shape)).items()}
    assert sum(map(math.prod, stored.values())) == values
    text = {name: shape for name, shape in stored.items() if not spec.ignores(name)}
    assert declared(spec) == text
    assert weight_bytes(spec, 1, 2) == pytest.approx(2 * sum(map(math.prod, text.values())), 0.01)


def publish(folder, scheme=None):
    """Rewrites a text model as Qwen ships one, with the names that `index` gives and no others."""
    text = json.loads((folder / "config.json").read_text())
    text.pop("quantization_config", None)
    config = around(text) | ({"quantization_config": scheme} if scheme else {})
    (folder / "config.json").write_text(json.dumps(config))
    own = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    own = {re.sub(r"^model\.", "model.language_model.", text_name(x)): own[x] for x in own}
    listed = index(config, fused=False)
    others = {name: torch.ones(1) for name in listed if name.startswith(("mtp.", "model.visual."))}
    if not scheme:
        assert {x: own[x].shape for x in own} == {x: listed[x] for x in listed.keys() - others}
    files = {}
    for number, tensors in enumerate((own, others), 1):
        save_file(tensors, folder / (file := f"model.safetensors-{number:05}-of-00002.safetensors"))
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def test_a_dense_checkpoint_with_tied_embeddings(tmp_path):
    settings = {"attention_bias": False, "tie_word_embeddings": True}
    model, meant = (save(tmp_path / name, "qwen3_5", **settings) for name in ("model", "meant"))
    assert worst_error(publish(model), meant) < 1e-4


def exempt_from_fp8(layers):
    names = [f"linear_attn.{x}" for x in ("A_log", "conv1d", "dt_bias", "norm")]
    names += [f"linear_attn.in_proj_{x}" for x in ("a", "b", "ba")]
    names += ["input_layernorm", "mlp.gate", "mlp.shared_expert_gate", "self_attn.q_norm"]
    others = ["lm_head", "model.embed_tokens", "model.visual.blocks.0.attn.proj", "mtp.fc"]
    return others + [LAYER.format(n) + name for n in range(layers) for name in names]


def test_qwens_fp8_with_its_scales_in_bfloat16(tmp_path):
    model, meant = in_block_fp8(save(tmp_path / "source", "qwen3_5_moe"), tmp_path)
    stored, wide = (load_file(folder / "model.safetensors") for folder in (model, meant))
    for name in filter(MATRIX.search, wide):
        scales = stored[f"{name}_scale_inv"] = stored[f"{name}_scale_inv"].bfloat16()
        rows, columns = (torch.arange(size) // 128 for size in wide[name].shape)
        wide[name] = stored[name].float() * scales[rows][:, columns]
    save_file(stored, model / "model.safetensors")
    save_file(wide, meant / "model.safetensors")
    publish(model, QWEN | {"modules_to_not_convert": exempt_from_fp8(3)})
    config = json.loads((model / "config.json").read_text())
    assert spec_of(model, config).weight_format == "block-fp8"
    # With one matrix exempt, all are widened, so the error is not hidden by rounded activations.
    exempt = config["quantization_config"]["modules_to_not_convert"]
    exempt.append(LAYER.format(0) + "linear_attn.out_proj")
    assert spec_of(model, config).weight_format == "plain"
    assert worst_error(model, meant) < 1e-4


def test_qwens_gptq_has_only_the_routed_experts_in_4_bits(tmp_path):
    source, (scheme, write) = save(tmp_path / "source", "qwen3_5_moe"), FORMATS["GPTQ"]
    model, meant = quantize_model(source, tmp_path, scheme, write, only=r"\.experts\.")
    patterns = [f"-:.*{part}.*" for part in ("attn", "shared_expert", "mtp", "visual")]
    dynamic = {name: {} for name in ("lm_head", "model.language_model.embed_tokens", *patterns)}
    publish(model, scheme | {"dynamic": dynamic, "modules_to_not_convert": []})
    assert worst_error(model, meant) < 1e-3
    narrow = in_4_bits(next(ranks(model, 1)))
    assert len(narrow) == 6 and not any("attn" in x or "shared" in x for x in narrow)


def test_compressed_tensors_ignores_a_deltanet_but_not_the_matrices_in_it(tmp_path):
    """Its names are exact, and checkpoints list the module around the quantised ones."""
    config = published(QWEN3_5_9B | {"num_hidden_layers": 4})
    ignored = [*exempt_from_fp8(4), *(LAYER.format(n) + "linear_attn" for n in range(3))]

    def spec(scheme):
        return spec_of(tmp_path, config | {"quantization_config": scheme | {"ignore": ignored}})

    assert spec(compressed()).weight_format == "fp8"
    assert "linear_attn.out_proj" in spec(FORMATS["compressed W4A16"][0]).four_bit.matrices[0]
