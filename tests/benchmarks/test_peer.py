"""The benchmarks' check of answers must be able to fail."""

import json

import pytest
import torch

from benchmarks.support.peer import Peer, Sample
from benchmarks.support.shapes import SHAPES
from model_runtime.layers.experts import Experts
from tests.stages.rig import Rig, random_ids, request
from tests.tiny_models import FAMILIES, QWEN3_MOE, save_model, save_tokenizer


def errors(rig, folder, device):
    prompt = random_ids(8)
    [choices] = rig.run([request(prompt, temperature=100, logprobs=0)], n=16)
    samples = [Sample(prompt, x.tokens, [score.logprob for score in x.scores]) for x in choices]
    return Peer(folder, rig.prefill.runner.spec, device).errors([samples])[0]


def experts_of(model):
    return [module for module in model.modules() if isinstance(module, Experts)]


def drop_an_expert(model, context):
    for experts in experts_of(model):
        experts.down_proj.weight[0] = 0


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_next", "gemma4", "gpt_oss"])
def test_one_lost_expert_of_eight_is_noticed(tmp_path, family, faulty):
    shape = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 8}
    settings = {
        "qwen3": QWEN3_MOE | shape,
        "qwen3_next": FAMILIES["qwen3_next"] | shape,
        "gemma4": FAMILIES["gemma4 mixture"] | shape | {"final_logit_softcapping": 30.0},
        "gpt_oss": FAMILIES["gpt_oss"]
        | {"hidden_size": 1024, "intermediate_size": 512, "num_local_experts": 8},
    }
    save_model(tmp_path, **settings[family])
    plugin = (f"{__name__}:drop_an_expert",) * faulty
    ours, theirs = errors(
        Rig(tmp_path, weights="random", dtype="bfloat16", plugin=plugin), tmp_path, "cpu"
    )
    assert (ours > 1.5 * theirs) == faulty, (ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "quantization"),
    [
        ("qwen3-30b-a3b", None),
        ("qwen3-30b-a3b", "fp8"),
        ("qwen3-30b-a3b-block-fp8", None),
        ("qwen3-30b-a3b-4bit", None),
        ("qwen3.5-35b-a3b", None),
        ("qwen3.5-35b-a3b", "fp8"),
        ("qwen3.5-35b-a3b-block-fp8", None),
        ("gpt-oss-20b", None),
        ("gemma-4-26b-a4b", None),
        ("gemma-4-26b-a4b", "fp8"),
    ],
)
def test_two_layers_of_a_published_shape_pass_until_an_eighth_of_the_experts_is_lost(
    tmp_path, shape, quantization
):
    """Few layers make a sharper check than all, in which a router's changed choices multiply."""
    save_tokenizer(tmp_path)
    small = {"num_hidden_layers": 2, "vocab_size": 371, "full_attention_interval": 2}
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape] | small))
    sizes = {"kv_cache_tokens": 65536, "max_sequences": 16, "prefill_chunk": 512}
    rig = Rig(tmp_path, device="cuda:0", weights="random", quantization=quantization, **sizes)
    ours, theirs = errors(rig, tmp_path, "cuda")
    assert ours < 1.5 * theirs
    for experts in experts_of(rig.prefill.runner.model):
        down = experts.down_proj
        # A code of 0 is no weight of 0 among 4-bit integers, but a scale of 0 gives one.
        lost = down.weight_scale.scales if shape.endswith("4bit") else down.weight
        lost[: len(lost) // 8].view(torch.uint8).zero_()
    ours, theirs = errors(rig, tmp_path, "cuda")
    assert ours > 1.5 * theirs
