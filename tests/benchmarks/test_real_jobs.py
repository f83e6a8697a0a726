"""The classification job, on made-up labels and questions of the real ones' lengths."""

import json
import re
import subprocess
import sys

import pytest

from tests.docs.pages import ROOT


@pytest.mark.slow
def test_recurrent_layers_prefill_little_more_than_the_trie_of_a_shuffled_job(tmp_path):
    labels = [f"card_topic_{number}" for number in range(77)]
    questions = [f"{number} payments have not reached my account. Why?" for number in range(100)]
    (tmp_path / "banking77_categories.json").write_text(json.dumps(labels))
    (tmp_path / "banking77_test.csv").write_text("\n".join(["text", *questions]))
    command = [sys.executable, "-m", "benchmarks.real_jobs", tmp_path, "--jobs", "classify"]
    command += ["--shape", "qwen3.5-9b", "--tiny", "--", "--device", "cpu"]
    command += ["--prefill-chunk", "8192", "--max-sequences", "1024"]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert 1 <= float(re.search(r"([\d.]+)x the least", output)[1]) <= 1.15
