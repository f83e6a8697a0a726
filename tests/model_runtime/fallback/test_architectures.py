"""A sample of `benchmarks.models.architectures`, and the docs' list that comes from it."""

import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from benchmarks.models.architectures import judge, placement_of, table
from model_runtime.tensor_parallel import TensorParallel
from protocol.config import Config

ROOT = Path(__file__).parents[3]
SAMPLE = {
    "gpt2": "agrees",  # learned positions, and one projection for q, k and v
    "cohere2": "agrees",  # windows, and a scale for the logits
    "deepseek_v3": "agrees",  # heads of an odd size, smaller values, and experts
    "granite_swa": "agrees",  # sinks
    "qwen3": "agrees",  # fused throughout
    "bloom": "ALiBi",
    "gemma2": "caps its scores",
    "doge": "a mask of its own making",
    "llama4_text": "neither causal nor a sliding window",
    "kolibri1_1": "picks the keys",  # only in a long sequence
    "mamba": "recurrent layers",
    "lfm2": "mixes tokens outside attention",
    "bart": "position from its place in the step",
    "roberta": "its logits differ",
}


@pytest.mark.parametrize("kind", SAMPLE)
def test_an_architecture_agrees_or_is_refused_as_the_docs_say(tmp_path, kind):
    verdict = judge(kind, TensorParallel(Config(), placement_of(1), 0, ""), tmp_path)
    assert SAMPLE[kind] in (verdict.cause if verdict.outcome == "refused" else verdict.outcome)
    outcome = table({kind: verdict}).splitlines()[-1].split("|")[1]
    page = (ROOT / "docs/reference/transformers-code.md").read_text().splitlines()
    assert any(line.startswith(f"|{outcome}|") and f"`{kind}`" in line for line in page)


def survey(*arguments):
    command = [sys.executable, "-m", "benchmarks.models.architectures", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_each_kind_of_plan_splits_a_model_unevenly():
    kinds = ["qwen3", "gpt2", "gpt_neox", "gpt_oss", "phi3", "olmo2", "deepseek_v3", "qwen2_moe"]
    assert "TP 3: 8 of 8 agree" in survey("--tp", "3", *kinds)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_docs_have_the_whole_list():
    page = (ROOT / "docs/reference/transformers-code.md").read_text()
    if f"transformers {transformers.__version__}" not in page:
        pytest.skip("the list is that of another version of transformers")
    rows = [line for line in survey().splitlines() if line.startswith("|")]
    assert "\n".join(rows) in page
    assert rows[2].startswith("| agrees |") and int(rows[2].split("|")[2]) >= 70
