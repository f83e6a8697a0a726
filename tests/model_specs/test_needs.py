"""`splitbatch check` with no input."""

import json

import pytest

from benchmarks.support.shapes import SHAPES
from tests.splitbatch.cli.in_process import Commands


@pytest.fixture
def check(tmp_path):
    def run(*options, **changes):
        (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-3.1-8b"] | changes))
        return Commands(tmp_path / "home")("check", "--model", tmp_path, *options)

    return run


def test_it_gives_the_code_the_size_and_the_gpus(check):
    status, said = check()
    assert status == 0
    assert "model code: splitbatch's own" in said
    assert "weights: 16.1 GB on a GPU, in bfloat16; 32.1 GB on the CPU" in said
    assert "1 x L4 (24 GB), with 6.0 GB left" in said


def test_a_larger_model_needs_more_gpus_or_fp8(check):
    large = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}

    def counts(*options, layers=80):
        needs = json.loads(check("--json", *options, num_hidden_layers=layers, **large)[1])
        return [each["count"] for each in needs["model"]["gpus"]]

    assert counts() == [8, 4, 2, 1]  # Llama-3.1-70B: 141 GB
    assert counts("--quantization", "fp8") == [4, 2, 1, 1]
    assert counts(layers=400)[0] is None


def test_options_for_rows_need_an_input(check):
    status, said = check("--template", "{{ text }}")
    assert status == 2 and "need an INPUT" in said
