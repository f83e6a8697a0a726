"""Benchmarks that are seldom run still work, on a Llama that is small enough for the CPU."""

import json
import re
import sys

import pytest
import torch

from benchmarks import decode_steps, gsm8k, sampling, sparse_prefill, step_profile
from benchmarks.real_jobs import TINY
from benchmarks.support import runs
from benchmarks.support.shapes import LLAMA_8B, TOKENIZER
from model_runtime.step.batch import Batch
from model_specs.sparse_patterns import Pattern
from tests.docs.pages import ROOT


@pytest.fixture(autouse=True)
def tiny_llama(monkeypatch):
    for key, value in (TINY | {"num_hidden_layers": 2}).items():
        monkeypatch.setitem(LLAMA_8B, key, value)
    monkeypatch.setattr(runs, "_IDS", TINY["vocab_size"])
    monkeypatch.setattr(sparse_prefill, "HEADS", TINY["num_attention_heads"])
    monkeypatch.chdir(ROOT)  # where workers find the benchmarks' plugins


def test_the_sparse_benchmark_counts_the_attention_that_it_computes(monkeypatch, capsys):
    with runs.llama_8b(TOKENIZER) as model:
        sparse_prefill.whole_prefill(model, 2048, 1024, ["realistic"])  # its pattern covers all
        monkeypatch.setattr(sparse_prefill, "PATTERN", Pattern("vertical_and_slash", 32, 128, 1.0))
        sparse_prefill.whole_prefill(model, 2048, 1024, ["scattered"])
    whole, part = map(float, re.findall(r"([\d.]+)% computed", capsys.readouterr().out))
    assert whole == 100
    assert 10 < part < 70


@torch.no_grad()
def test_the_profiled_step_decodes_rows_that_were_really_prefilled(monkeypatch):
    with runs.llama_8b(TOKENIZER) as model:
        runner = step_profile.fp8_runner(model, "cpu")
    prefills, forward = [], runner.forward
    monkeypatch.setattr(runner, "forward", lambda batch: prefills.append(batch) or forward(batch))
    step = step_profile.full_step(runner, rows=2, context=32, prompt_tokens=70)
    assert (step.decodes, step.chunk_sizes) == (2, [32, 32, 6])
    logits = forward(step).logits
    for row, prefill in enumerate(prefills):
        whole = Batch([*prefill.tokens, step.tokens[row]], [33], [step.tables[row]], [33])
        torch.testing.assert_close(logits[row], forward(whole).logits[0], atol=0.02, rtol=0)
    assert len(prefills) == 2
    assert step_profile.milliseconds(runner, step)["aten::mm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("benchmark", "arguments", "jobs"),
    [
        (decode_steps, ["--workload", "16/128/2"], 5),
        (sampling, ["--rows", "2"], 3),
        (gsm8k, ["questions.jsonl"], 2),
    ],
)
def test_a_benchmark_reports_each_of_its_jobs(
    monkeypatch, capsys, tmp_path, benchmark, arguments, jobs
):
    (tmp_path / "questions.jsonl").write_text(json.dumps({"question": "What is 2 + 2?"}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["benchmark", *arguments])
    benchmark.main()
    assert capsys.readouterr().out.count(" tokens/s, ") == jobs
