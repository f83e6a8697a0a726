"""What docs/reference/plugins.md promises, as a real plugin finds it on each rank."""

import shutil
from contextlib import closing

import pytest

from tests.cluster import Sandbox
from tests.released import plugin
from tests.tiny_models import save_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With every bias, and an MLP that two ranks share unevenly."""
    folder = tmp_path_factory.mktemp("biased")
    return save_model(folder, intermediate_size=91, attention_bias=True, mlp_bias=True)


def start(sandbox, model, *options):
    shutil.copy(plugin.__file__, sandbox.folder / "promises.py")
    return sandbox.up(
        "--model", model, "--kv-cache-tokens", 2048, "--plugin", "promises:load", *options
    ).client


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, model):
    with closing(Sandbox(tmp_path_factory.mktemp("two-ranks"))) as sandbox:
        yield start(sandbox, model, "--tp", 2, "--prefill-chunk", 64)


def ask(client, name):
    """Each rank's result."""
    answers = sorted(client.apply(name), key=lambda answer: answer["rank"])
    for answer in answers:
        assert answer.keys() >= {"pool", "group", "rank", "result", "error"}
        assert answer["error"] is None, answer["error"]
    return [answer["result"] for answer in answers]


def answer_a_prompt(client, tokens):
    job = client.submit([{"prompt": list(range(3, 3 + tokens)), "max_tokens": 1}])
    assert client.wait(job)["request_counts"]["completed"] == 1


def test_the_spec_gives_the_whole_model_in_numbers(two_ranks):
    assert ask(two_ranks, "shape") == [plugin.SHAPE] * 2


def test_the_context_and_the_group(two_ranks):
    same = {"role": "both", "sum": [3], "device": "cpu", "prefill_chunk": 64, "text": "the river"}
    assert ask(two_ranks, "setting") == [same | {"rank": [rank, 2]} for rank in (0, 1)]


def test_a_rank_holds_its_share_of_the_weights(two_ranks):
    assert ask(two_ranks, "attention_weights") == [[[0, 1], [0]], [[2, 3], [1]]]
    first, second = ask(two_ranks, "mlp_weights")
    assert first and second and first + second == list(range(91))
    assert ask(two_ranks, "whole_weights") == ["torch.float32"] * 2


def test_replacements_get_chunks_and_hidden_states(two_ranks):
    answer_a_prompt(two_ranks, 100)
    chunks = [[0, 64, [64, 2, 16], [1, 64, 16]], [64, 100, [36, 2, 16], [1, 100, 16]]]
    assert [seen[-2:] for seen in ask(two_ranks, "chunks")] == [chunks] * 2
    # The last layer gets only the last token.
    assert [seen[-2:] for seen in ask(two_ranks, "mlp_inputs")] == [[[36, 64], [1, 64]]] * 2


def test_an_fp8_weight_has_its_scale_beside_it(sandbox, model):
    client = start(sandbox, model, "--quantization", "fp8")
    [errors] = ask(client, "fp8_weights")
    assert len(errors) == 8 and max(errors) < 2**-4  # E4M3 keeps three bits after the first
    answer_a_prompt(client, 20)  # the MLP's input is still a plain tensor
