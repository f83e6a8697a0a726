"""Expert layers: ranks' shares, plugins, and the GPU's graphs."""

import logging
from statistics import mean
from types import SimpleNamespace

import pytest
import torch

from model_runtime.kernels import REFERENCE
from model_runtime.kernels.reference import products
from model_runtime.models.decoder import Model
from model_runtime.step import expert_use
from model_runtime.weights.load import load_model
from model_specs.load import load_spec
from protocol.config import Config
from tests import oracle
from tests.model_runtime.sparse import oracle as changeable
from tests.stages.rig import Rig, random_ids, request
from tests.tiny_models import FAMILIES, QWEN3_MOE, save_model

PROMPT = random_ids(70)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("experts"), **QWEN3_MOE)


def ranks(folder, size, **settings):
    """Each rank's model, by itself: what it would sum with the others stays a single term."""
    config = Config(model=str(folder), **settings)
    for rank in range(size):
        tp = SimpleNamespace(rank=rank, size=size, device=torch.device("cpu"), sum=lambda x: x)
        yield load_model(
            Model, config, load_spec(config), tp, REFERENCE, torch.float32, fused=False
        )


def matrix_bytes(model):
    small = ("router", "_scale", "bias", "norm", "norm.weight")
    return sum(x.nbytes for name, x in model.named_parameters() if not name.endswith(small))


@pytest.mark.parametrize("as_published", [True, False])
def test_ranks_hold_disjoint_shares_whose_outputs_add_up(tmp_path, as_published):
    save_model(tmp_path, **QWEN3_MOE, as_published=as_published)
    mlps, x = [model.layers[0].mlp for model in ranks(tmp_path, 3)], torch.randn(9, 64)
    assert [mlp.gate_up_proj.weight.shape[1] for mlp in mlps] == [28, 26, 26]
    assert all(x.untyped_storage().nbytes() == x.nbytes for mlp in mlps for x in mlp.parameters())
    expected = oracle.reference(tmp_path, torch.float32).model.layers[0].mlp(x[None])[0]
    torch.testing.assert_close(sum(mlp(x) for mlp in mlps), expected)


def test_the_cpu_computes_only_the_chosen_experts(model, monkeypatch):
    [whole], rows, activation = ranks(model, 1), [], products.gated_activation
    monkeypatch.setattr(
        products, "gated_activation", lambda x, *_: rows.append(len(x)) or activation(x)
    )
    whole.layers[0].mlp(torch.randn(1, 64))
    assert rows == [1, 1, 1]


def halve_an_expert_layer(model, context):
    original = model.layers[0].mlp
    model.layers[0].mlp = torch.nn.Sequential(original)
    model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: output / 2 + 0 * inputs[0])
    assert original.router.shape == (6, 64) and original.down_proj.weight.shape == (6, 64, 40)


def test_a_plugin_replaces_an_expert_layers_mlp(model):
    changed = changeable.load(model)
    changed.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output / 2)
    plugin = (f"{__name__}:halve_an_expert_layer",)
    [[choice]] = Rig(model, plugin=plugin).run([request(PROMPT, logprobs=0)])
    with torch.no_grad():
        logits = changed(torch.tensor([PROMPT + choice.tokens])).logits[0, len(PROMPT) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(logits)), choice.tokens].tolist()
    assert [score.logprob for score in choice.scores] == pytest.approx(expected, abs=1e-4)
    assert max(oracle.logprob_errors(model, PROMPT, choice)) > 1e-2
    # In FP8 too, the plugin gets plain tensors.
    assert Rig(model, plugin=plugin, quantization="fp8").run([request(PROMPT)])[0][0].tokens


def test_the_log_says_how_many_experts_a_step_used(model, monkeypatch, caplog):
    monkeypatch.setattr(expert_use, "_SECONDS", 0)
    with caplog.at_level(logging.INFO, expert_use.__name__):
        Rig(model).run([request(PROMPT, max_tokens=5)])
    # The last layer of the prefill step has one token.
    assert "a step of 70 tokens used 4.5 of 6 experts per layer, and 3 at the least" in caplog.text
    assert "a step of 1 tokens used 3.0 of 6" in caplog.text


def test_random_weights_spread_tokens_over_the_experts(tmp_path):
    save_model(tmp_path, **QWEN3_MOE | {"num_experts": 32, "num_hidden_layers": 3})
    rig = Rig(tmp_path, weights="random")
    rig.run([request(random_ids(300), max_tokens=1)])
    assert rig.prefill.runner.model.layers[1].mlp.counts.all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "mode", "dtype", "steps"),
    [
        ("qwen3_moe", "colocated", "float32", 1),
        ("mixtral", "split", "float32", 4),
        ("granitemoe", "colocated", "bfloat16", 1),
    ],
)
def test_steps_of_every_kind_match_transformers_on_a_gpu(tmp_path, family, mode, dtype, steps):
    """Steps that are one graph, those in pieces, and one too large for either."""
    model = save_model(tmp_path, **FAMILIES[family] | {"max_position_embeddings": 4096})
    settings = {"prefill_chunk": 2000, "kv_cache_tokens": 8000, "kv_transport": "zmq"}
    rig = Rig(model, mode, "cuda:0", dtype=dtype, max_sequences=16, decode_steps=steps, **settings)
    eager = []
    rig.prefill.runner.model.register_forward_pre_hook(lambda _, given: eager.append(len(given[0])))
    prompts = [random_ids(2100), *(PROMPT + random_ids(n) for n in range(1, 30))]
    rows = [request(x, logprobs=0, temperature=1, max_tokens=9 + n) for n, x in enumerate(prompts)]
    ours, theirs = [], []
    for ids, [choice] in zip(prompts, rig.run(rows), strict=True):
        ours += oracle.logprob_errors(model, ids, choice)
        narrow = oracle.scored(model, ids, choice.tokens, getattr(torch, dtype))
        theirs += oracle.logprob_errors(model, ids, narrow)
    assert mean(ours) < 1.5 * mean(theirs) + 1e-4
    assert eager == [2000]
