"""Models with DeltaNet layers, in each form in which they are published, and on a GPU."""

import shutil
from statistics import mean

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from model_runtime.kernels import REFERENCE
from model_runtime.step import kernel_choice
from tests import oracle
from tests.model_runtime.four_bit.test_formats import in_4_bits, worst_error
from tests.model_runtime.four_bit.writers import FORMATS, quantize_model
from tests.model_runtime.operands import KERNELS
from tests.model_runtime.test_experts import ranks
from tests.model_runtime.test_models import watch_compilations
from tests.model_runtime.weights import test_adapter
from tests.model_runtime.weights.test_block_fp8 import (
    MATRIX,
    QWEN,
    in_blocks,
    round_activations,
    rounded_by_blocks,
)
from tests.model_runtime.weights.test_fp8 import FP8, ROWS, declare, errors, rounded
from tests.stages.rig import Rig, random_ids, request
from tests.stages.test_tensor_parallel import worst_error_of_each_pair
from tests.tiny_models import HYBRID, randomise, save_model, save_tokenizer

SLOW = pytest.mark.slow
WIDER = {"hidden_size": 160, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
PUBLISHED_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}


def save(folder, family, **settings):
    return save_model(folder, **HYBRID[family] | WIDER | {"intermediate_size": 96} | settings)


def in_block_fp8(source, folder):
    """Gives the checkpoint, and one in float32 with the weights that it stands for."""
    model, meant = (shutil.copytree(source, folder / name) for name in ("model", "meant"))
    stored, wide = (load_file(source / "model.safetensors") for _ in range(2))
    for name in filter(MATRIX.search, list(stored)):
        stored[name], stored[f"{name}_scale_inv"], wide[name] = in_blocks(stored[name])
    save_file(stored, model / "model.safetensors")
    save_file(wide, meant / "model.safetensors")
    declare(model, QWEN)
    return model, meant


def test_a_multimodal_checkpoint_runs_without_its_tower_and_prediction_head(tmp_path):
    text = transformers.AutoConfig.from_pretrained(save(tmp_path / "text", "qwen3_5_moe"))
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    whole = transformers.Qwen3_5MoeForConditionalGeneration(config)
    randomise(whole)
    whole.save_pretrained(tmp_path, save_original_format=False)  # with its experts fused
    save_tokenizer(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    save_file(tensors | {"mtp.fc.weight": torch.ones(2, 4)}, tmp_path / "model.safetensors")
    assert worst_error(tmp_path, tmp_path) < 1e-4


def test_an_adapter_matches_peft(tmp_path):
    base = save(tmp_path / "base", "qwen3_5")
    theirs = test_adapter.save_adapter(base, tmp_path / "adapter", target_modules="all-linear")
    assert test_adapter.error(theirs, tmp_path / "adapter") < 1e-4
    assert test_adapter.error(theirs, base) > 0.05


@pytest.mark.parametrize(
    ("family", "per_block"),
    [
        ("qwen3_5_moe", True),
        pytest.param("qwen3_5_moe", False, marks=SLOW),
        pytest.param("qwen3_next", True, marks=SLOW),
    ],
)
def test_fp8_rounds_all_products_but_the_gates(tmp_path, family, per_block):
    model, meant = in_block_fp8(save(tmp_path / "source", family), tmp_path)
    unrounded = shutil.copytree(meant, tmp_path / "unrounded")
    layers = round_activations(meant, rounded_by_blocks if per_block else rounded)
    for name, weight in layers.named_parameters():
        if not per_block and MATRIX.search(name):
            weight.data = rounded(weight.data)
    rig = Rig(model if per_block else unrounded, quantization="fp8")
    generations = rig.run(ROWS)
    assert rig.prefill.runner.model.layers[0].linear_attn.in_proj.weight.dtype == FP8
    # A value on a rounding edge may go either way, and the state passes that on to all later ones.
    assert sorted(errors(generations, meant))[4] < 1e-4 < min(errors(generations, unrounded))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_5_moe", "AWQ"),
        pytest.param("qwen3_next", "GPTQ in order", marks=SLOW),
        pytest.param("qwen3_next", "compressed NVFP4", marks=SLOW),
    ],
)
def test_4_bits(tmp_path, family, name):
    source = save(tmp_path / "source", family, linear_num_value_heads=8)
    model, meant = quantize_model(source, tmp_path, *FORMATS[name], only=r"proj\w*\.weight$")
    assert worst_error(model, meant) < 1e-3
    kept = "linear_attn.in_proj", "linear_attn.out_proj", "mlp.shared_expert.down_proj"
    assert {f"layers.0.{x}.weight" for x in kept} <= in_4_bits(next(ranks(model, 1)))


@SLOW
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next"])
def test_narrow_formats_at_prefill_tp_3_and_decode_tp_2(sandbox, tmp_path, family):
    source = save(tmp_path / "source", family)
    model, meant = quantize_model(source, tmp_path / "4", *FORMATS["GPTQ"], only=MATRIX)
    assert worst_error_of_each_pair(sandbox, model, [3], [2], reference=meant)[3, 2] < 1e-3
    model, meant = in_block_fp8(source, tmp_path / "8")
    options = "--quantization", "fp8"
    worst = worst_error_of_each_pair(sandbox, model, [1, 3], [1, 2], *options, reference=meant)
    assert 1e-2 < worst[3, 2] < 3 * worst[1, 1], worst


@SLOW
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_the_triton_kernels_fit_the_layers(tmp_path, monkeypatch):
    names = "delta_decode", "delta_prefill", "gate_heads", "rope_and_store"
    mixed = REFERENCE._replace(**{name: getattr(KERNELS, name) for name in names})
    monkeypatch.setattr(kernel_choice, "REFERENCE", mixed)
    model = save(tmp_path, "qwen3_next", linear_num_value_heads=2, linear_num_key_heads=1)
    prompts = [random_ids(40) + random_ids(n) for n in (2, 35)]
    rows = [request(ids, logprobs=0, temperature=1, max_tokens=11) for ids in prompts]
    for ids, [choice] in zip(prompts, Rig(model, prefill_chunk=70).run(rows), strict=True):
        assert max(oracle.logprob_errors(model, ids, choice)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "mode", "steps"), [("qwen3_5", "split", 1), ("qwen3_next", "colocated", 4)]
)
def test_bf16_is_as_near_to_float32_as_transformers_is(tmp_path, monkeypatch, family, mode, steps):
    """Steps that are one graph, those in pieces, and one too large for either."""
    model = save(tmp_path, family, **PUBLISHED_HEADS, max_position_embeddings=4096)
    compiled = watch_compilations(monkeypatch)
    settings = {"prefill_chunk": 1200, "kv_cache_tokens": 16000, "kv_transport": "zmq"}
    rig = Rig(
        model, mode, "cuda:0", dtype="bfloat16", max_sequences=8, decode_steps=steps, **settings
    )
    at_start = len(compiled)
    prompts = [random_ids(1300), *(random_ids(70) + random_ids(n) for n in range(1, 12))]
    rows = [request(x, logprobs=0, temperature=1, max_tokens=20 + n) for n, x in enumerate(prompts)]
    ours, theirs = [], []
    for ids, [choice] in zip(prompts, rig.run(rows), strict=True):
        ours += oracle.logprob_errors(model, ids, choice)
        narrow = oracle.scored(model, ids, choice.tokens, torch.bfloat16)
        theirs += oracle.logprob_errors(model, ids, narrow)
    assert mean(ours) < 1.5 * mean(theirs)
    own = {"_delta_decode", "_convolve", "_solve", "_scan", "_gate_heads"}
    assert own <= set(compiled[:at_start]) - set(compiled[at_start:])


@pytest.mark.gpu
@pytest.mark.parametrize("per_block", [True, False])
def test_fp8_on_a_gpu_loses_little_more_than_the_emulation(tmp_path, per_block):
    source = save(tmp_path / "source", "qwen3_5_moe", **PUBLISHED_HEADS, hidden_size=256)
    model, meant = in_block_fp8(source, tmp_path)
    model = model if per_block else meant
    settings = {"kv_cache_tokens": 8192, "max_sequences": 4, "prefill_chunk": 128}
    emulated = Rig(model, quantization="fp8", **settings).run(ROWS)
    rig = Rig(model, device="cuda:0", dtype="bfloat16", quantization="fp8", **settings)
    assert mean(errors(rig.run(ROWS), meant)) < 1.5 * mean(errors(emulated, meant))
