"""Adapters as PEFT saves them, against PEFT's own unmerged forward pass."""

import json
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from model_runtime.kernels import REFERENCE
from model_runtime.models.decoder import Model
from model_runtime.weights.load import load_model
from model_specs.load import load_spec
from protocol.config import Config
from protocol.errors import UsageError
from tests.stages.rig import Rig, random_ids, request
from tests.tiny_models import FAMILIES, save_model, with_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = random_ids(24)
VOCABULARY = ["embed_tokens", "lm_head"]
STACKED = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "plain": {},
    "MiCA": {"init_lora_weights": "mica"},
    "NoRA": {"init_lora_weights": "nora"},
    "rsLoRA": {"use_rslora": True, "target_modules": "all-linear"},
    "ranks by module": {
        "rank_pattern": {"v_proj": 2, r"layers\.1\.self_attn\.q_proj": 7},
        "alpha_pattern": {"model.layers.0.self_attn.v_proj": 3},
    },
    "saved modules": {"modules_to_save": [*VOCABULARY, "post_attention_layernorm", "down_proj"]},
    "saved embeddings": {"modules_to_save": ["embed_tokens"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "on the head": {"target_modules": ["lm_head"]},
    "on the embeddings": {"target_modules": ["embed_tokens"]},
    "on both, tied": {"target_modules": VOCABULARY, "ensure_weight_tying": True},
    "single tokens": {"trainable_token_indices": PROMPT[5:1:-1]},
    "single tokens, untied": {
        "trainable_token_indices": {"embed_tokens": PROMPT[:2], "lm_head": PROMPT[4:7]}
    },
    "single tokens under LoRA": {
        "trainable_token_indices": {"embed_tokens": PROMPT[:3]},
        "target_modules": ["lm_head"],
    },
    "DoRA": {"use_dora": True, "target_modules": ["embed_tokens", "k_proj", "down_proj"]},
    "biases": {"bias": "all", "lora_bias": True, "target_modules": ["q_proj", "o_proj"]},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return save_model(folder, tie_word_embeddings=True, attention_bias=True)


def save_adapter(base, folder, vocabulary=None, safe=True, **settings):
    """Returns the model that it is saved from."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **usual | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder, safe_serialization=safe)
    return model.eval()


def error(theirs, model, **settings):
    rig = Rig(model, kv_cache_tokens=256, **settings)
    rig.run([request(PROMPT, echo=True, logprobs=0, max_tokens=0)])
    ours = torch.tensor([score.logprob for score in rig.choices[0, 0].seq_group.prompt_scores])
    with torch.no_grad():
        logprobs = theirs(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    return (ours - logprobs[range(len(ours)), PROMPT[1:]]).abs().max()


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_merged_adapter_matches_peft(base, tmp_path, kind):
    theirs = save_adapter(base, tmp_path, **ADAPTERS[kind])
    assert error(theirs, tmp_path) < 1e-4
    assert error(theirs, base) > 0.05


@pytest.mark.parametrize("task", [None, "FEATURE_EXTRACTION"])
def test_an_adapter_may_be_trained_without_the_head_as_an_embedders_is(base, tmp_path, task):
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base)
    settings = peft.LoraConfig(
        task_type=task,
        target_modules=["q_proj", "v_proj"],
        alpha_pattern={"^layers.0.self_attn.v_proj": 3},
        init_lora_weights=False,
    )
    peft.get_peft_model(theirs.model, settings).save_pretrained(tmp_path)
    assert error(theirs, base, adapter=str(tmp_path)) < 1e-4
    assert error(theirs, base) > 0.05


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("qwen3_moe", {}, {"target_modules": "all-linear"}),
        ("mixtral", {}, {"target_modules": ["w1", "w2", "w3", "gate"], "use_rslora": True}),
        ("mixtral", {"as_published": False}, {"target_parameters": ["experts.down_proj"]}),
        ("mixtral", {}, {"modules_to_save": ["gate"]}),
        ("gpt_oss", {"intermediate_size": 64}, {"target_parameters": STACKED}),
        ("gemma4 mixture", {}, {"target_parameters": STACKED}),
        (
            "granitemoe",
            {"intermediate_size": 32},
            {"target_parameters": ["gate_up_proj", "down_proj", "router.weight"]},
        ),
    ],
)
def test_an_adapter_on_experts_matches_peft(tmp_path, family, changes, settings):
    base = save_model(tmp_path / "base", **FAMILIES[family] | changes)
    theirs = save_adapter(base, tmp_path / "adapter", **settings)
    assert error(theirs, tmp_path / "adapter") < 1e-4
    assert error(theirs, base) > 0.05


def test_an_adapter_is_found_by_flag_or_beside_weights_or_beside_a_config(base, tmp_path):
    theirs = save_adapter(base, tmp_path, safe=False)
    assert error(theirs, base, adapter=str(tmp_path)) < 1e-4
    shutil.copy(base / "config.json", tmp_path)
    assert error(theirs, tmp_path) < 1e-4
    shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    change_settings(tmp_path, base_model_name_or_path="/gone")
    assert error(theirs, tmp_path) < 1e-4


def test_an_adapter_may_have_grown_the_vocabulary(base, tmp_path):
    assert error(save_adapter(base, tmp_path, vocabulary=400), tmp_path) < 1e-4
    assert load_spec(Config(model=str(tmp_path))).vocab_size == 400


def test_an_adapter_may_have_trained_new_tokens_as_trl_does(tmp_path):
    base, folder = save_model(tmp_path / "base"), tmp_path / "adapter"
    tokens = {"embed_tokens": [399, *PROMPT[:3]]}
    settings = {"trainable_token_indices": tokens, "modules_to_save": ["lm_head"]}
    assert error(save_adapter(base, folder, vocabulary=400, **settings), folder) < 1e-4
    change_settings(folder, trainable_token_indices=[400, *PROMPT[:3]])
    with pytest.raises(UsageError, match=r"token 400, but .* only 400 rows"):
        Rig(folder)


@pytest.mark.parametrize("quantization", [None, "fp8"])
@pytest.mark.parametrize(("family", "dora"), [("llama", True), ("qwen3_moe", False)])
def test_each_rank_loads_what_it_would_of_the_merged_model(tmp_path, quantization, family, dora):
    base = save_model(tmp_path / "base", **FAMILIES[family])
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    targets = [*VOCABULARY, *(f"{name}_proj" for name in (*"qkvo", "gate", "up", "down"))]
    theirs = save_adapter(base, adapter, target_modules=targets, use_dora=dora)
    theirs.merge_and_unload().save_pretrained(merged)

    def load(model, rank):
        config = Config(model=str(model), quantization=quantization)
        tp = SimpleNamespace(rank=rank, size=3, device=torch.device("cpu"))
        loaded = load_model(
            Model, config, load_spec(config), tp, REFERENCE, torch.float32, fused=False
        )
        return {name: x.float() for name, x in loaded.named_parameters()}

    for rank in range(3):
        torch.testing.assert_close(load(adapter, rank), load(merged, rank))


def change_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_early_adapter_on_gpt_oss_experts_lies_as_todays_do(tmp_path):
    base, folder = save_model(tmp_path / "base", **FAMILIES["gpt_oss"]), tmp_path / "adapter"
    theirs = save_adapter(base, folder, target_parameters=STACKED)
    for version in (None, "0.18.1"):  # 0.17 saved none
        change_settings(folder, peft_version=version)
        assert error(theirs, folder) < 1e-4
    change_settings(folder, peft_version="0.19.0")
    with pytest.raises(UsageError, match="either way round"):
        Rig(folder)


UNSLOTH = {"auto_mapping": {"base_model_class": "Qwen3MoeForCausalLM", "unsloth_fixed": True}}
LAYOUTS = {
    "gate_up_proj": {"lora_B_layout": "rank_major", "num_experts": 6},
    "down_proj": {"lora_B_layout": "grouped_by_expert", "num_experts": 6},
}


@pytest.mark.parametrize(
    ("marks", "regrouped"),
    [
        (UNSLOTH, (80, 64)),
        (UNSLOTH | {"lora_B_layout": "rank_major"}, ()),
        ({"lora_B_layout": "grouped_by_expert"}, (80, 64)),
        (UNSLOTH | {"unsloth_fused_expert_lora": {"parameters": LAYOUTS}}, (64,)),
    ],
)
def test_unsloth_may_have_the_columns_of_b_by_expert(tmp_path, marks, regrouped):
    """`regrouped` has the rows of such a B: 80 for gate and up, and 64 for down."""
    base, folder = save_model(tmp_path / "base", **FAMILIES["qwen3_moe"]), tmp_path / "adapter"
    theirs = save_adapter(base, folder, target_parameters=STACKED)
    tensors = load_file(path := folder / "adapter_model.safetensors")
    columns = [rank * 6 + expert for expert in range(6) for rank in range(4)]
    for name, x in tensors.items():
        if "experts" in name and "lora_B" in name and len(x) in regrouped:
            tensors[name] = x[:, columns].contiguous()
    save_file(tensors, path)
    change_settings(folder, **marks)
    assert error(theirs, folder) < 1e-4


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    save_adapter(base, folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "peft_type PREFIX_TUNING"),
        ({"task_type": "SEQ_CLS"}, "task_type SEQ_CLS"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "repeats layers"),
        ({"target_parameters": ["down_proj"], "peft_version": "0.18.1"}, "before PEFT 0.20"),
        ({"lora_B_layout": "mixed"}, "mixed.*lora_B_layout"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"r": 8}, r"shape \(64, 4\).*imply \(64, 8\)"),
        ({"rank_pattern": {"(": 2}}, "malformed"),
        ({"base_model_name_or_path": "/gone"}, "/gone is not a folder.*--adapter"),
        ({"base_model_name_or_path": None}, "names no base"),
    ],
)
def test_what_cannot_be_merged_is_refused(adapter, tmp_path, changes, words):
    change_settings(shutil.copytree(adapter, tmp_path / "copy"), **changes)
    with pytest.raises(UsageError, match=words):
        Rig(tmp_path / "copy")


def test_an_adapter_on_a_base_in_bitsandbytes_is_told_how_to_run(base, adapter, tmp_path):
    with_config(base, tmp_path / "base", quantization_config={"quant_method": "bitsandbytes"})
    copy = shutil.copytree(adapter, tmp_path / "copy")
    change_settings(copy, base_model_name_or_path=str(tmp_path / "base"))
    with pytest.raises(UsageError, match=r"bitsandbytes.*16-bit copy of it as --model"):
        load_spec(Config(model=str(copy)))


def test_no_tensor_of_an_adapter_is_ignored(adapter, tmp_path):
    path = shutil.copytree(adapter, tmp_path / "copy") / "adapter_model.safetensors"
    deeper = {
        name.replace("layers.1", "layers.2"): x.clone() for name, x in load_file(path).items()
    }
    for tensors, words in [(deeper, "holds model.layers.2.*another base"), ({}, "no tensors")]:
        save_file(tensors, path)
        with pytest.raises(UsageError, match=words):
            Rig(path.parent)
