"""`splitbatch run`, with real processes."""

import json
import os
import pty
import random
import re
import signal
import stat
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from jobs.store import JobStore
from tests.cluster import completions, read_rows, texts, wait_for
from tests.tiny_models import save_model

# Holds the step loop for as long as a file named "gate" exists, once it has taken some steps.
GATE = """
import itertools, os, time

def load(model, context):
    steps = itertools.count()

    def pause(*_):
        if next(steps) > 40:
            while os.path.exists("gate"):
                time.sleep(0.01)

    model.layers[0].mlp.register_forward_pre_hook(pause)
"""


@pytest.fixture
def run(tiny_model):
    return ["run", "in.jsonl", "-o", "out.jsonl", "--model", tiny_model, "--kv-cache-tokens", 4096]


def report(sandbox):
    return json.loads((sandbox.folder / "report.json").read_text())


@pytest.mark.slow
def test_prefixes_that_together_exceed_the_pool_are_each_computed_about_once(sandbox, run):
    chance, ids = random.Random(0), range(3, 360)
    prefixes = [chance.choices(ids, k=400) for _ in range(4)]
    prompts = [prefix + chance.choices(ids, k=20) for prefix in prefixes * 25]
    chance.shuffle(prompts)
    sandbox.write_rows("in.jsonl", [{"prompt": prompt, "max_tokens": 4} for prompt in prompts])
    sandbox.run(*run, "--kv-cache-tokens", 1024, "--report", "report.json")
    least = len({tuple(prompt[:end]) for prompt in prompts for end in range(1, 421)})
    totals = report(sandbox)
    assert least <= totals["prompt_tokens"] - totals["cached_tokens"] <= 1.1 * least


def test_a_note_on_the_model_is_shown_once_even_if_the_start_then_fails(sandbox, run, tmp_path):
    model = save_model(tmp_path / "noted", auto_map={"AutoModelForCausalLM": "remote.Model"})
    sandbox.write_rows("in.jsonl", [{"prompt": [3, 4], "max_tokens": 1}])
    said = sandbox.run(*run, "--model", model, "--kv-cache-tokens", 10**12, status=None).stderr
    assert "does not fit" in said
    assert said.count("note: the model's own code is never run") == 1


@pytest.mark.parametrize(
    "limit",
    [pytest.param({"OMP_THREAD_LIMIT": "1"}, marks=pytest.mark.slow), {"OMP_DYNAMIC": "true"}],
    ids=str,
)
def test_answers_are_right_when_openmp_withholds_threads(sandbox, run, tiny_model, limit):
    ids = list(range(3, 103))
    sandbox.write_rows("in.jsonl", [{"prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 0}])
    sandbox.run(*run, env={"OMP_THREAD_LIMIT": "64"} | limit)
    [row] = read_rows(sandbox.folder / "out.jsonl")
    found = row["response"]["body"]["choices"][0]["logprobs"]["token_logprobs"]

    tokens = torch.tensor(ids)
    logits = AutoModelForCausalLM.from_pretrained(tiny_model)(tokens[None]).logits[0, :-1]
    expected = logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    assert found[1:] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_job_through_separate_pools_beside_shadowing_modules(sandbox, run):
    for name in ("jobs", "protocol", "coordinator", "tokenization"):
        (sandbox.folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    rows = completions(5)
    rows[1]["body"] |= {"\x1b[2J[bold]": 1, "user": "me"}
    rows[3]["body"]["temperature"] = -1
    sandbox.write_rows("in.jsonl", rows)
    deep = sandbox.folder / ("long" * 30)  # too long a place for a socket
    deep.mkdir()
    run += ["--prefill", 1, "--decode", 1, "--report", "report.json"]
    process = sandbox.run(*run, status=3, env={"TMPDIR": deep})

    output = read_rows(sandbox.folder / "out.jsonl")
    assert [row["custom_id"] for row in output] == ["r0", "r1", "r2", "r3", "r4"]
    assert [bool(row["error"]) for row in output] == [False, False, False, True, False]
    figures = report(sandbox)
    assert (figures["rows"], figures["failed_rows"], figures["resumed_rows"]) == (5, 1, 0)
    assert figures["completion_tokens"] == 32
    assert (figures["finish_reasons"], figures["errors"]) == ({"length": 4}, {"invalid_value": 1})
    rates = [figures[f"{name}_per_second"] for name in ("rows", "completion_tokens")]
    assert rates == pytest.approx([n / figures["job_seconds"] for n in (5, 32)], abs=0.001)
    assert min(figures[name] for name in ("kv_bytes_moved", "startup_seconds", "job_seconds")) > 0
    assert process.stdout == ""
    assert "5 rows: 4 answered (4 cut off by length" in process.stderr
    assert "first invalid_value: temperature cannot be -1" in process.stderr
    assert "ignored fields: user" in process.stderr
    assert "\x1b" not in process.stderr
    assert stat.S_IMODE(sandbox.home.stat().st_mode) == 0o700
    assert stat.S_IMODE((sandbox.home / "key").stat().st_mode) == 0o600
    assert not [*sandbox.home.glob("clusters/*"), *sandbox.folder.glob(".*partial*")]

    (sandbox.folder / "out.jsonl").unlink()
    again = sandbox.run(*run, status=3)
    assert "loading" not in again.stderr
    assert read_rows(sandbox.folder / "out.jsonl") == output
    figures = report(sandbox)
    assert (figures["resumed_rows"], figures["rows_per_second"]) == (5, 0)
    assert figures["finish_reasons"] == {"length": 4}


@pytest.mark.slow
def test_a_clean_end_calls_no_group_dead_however_slowly_the_coordinator_stops(sandbox, run):
    sandbox.write_rows("in.jsonl", completions(1))
    script = (
        "import time, coordinator.control_socket as c, splitbatch.__main__ as m\n"
        "flush = c.ControlSocket.flush\n"
        "def slowly(self): time.sleep(0.5); flush(self)\n"
        "c.ControlSocket.flush = slowly; m.main()"
    )
    command, no_redis = (sys.executable, "-c", script), {"PATH": sandbox.folder}
    assert "warning" not in sandbox.run(*run, command=command, env=no_redis).stderr


def test_stdin_to_stdout_without_redis_on_a_terminal(sandbox, tiny_model):
    rows = sandbox.write_rows("in.jsonl", completions(3)).read_bytes()
    ours, theirs = pty.openpty()
    screen = bytearray()

    def read_screen():
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen.extend(chunk)

    arguments = ["run", "-i", "-", "-o", "-", "--model", tiny_model, "--kv-cache-tokens", 4096]
    env = {"PATH": sandbox.folder, "TERM": "xterm"}
    process = sandbox.start(*arguments, stdin=rows, stderr=theirs, env=env)
    os.close(theirs)
    reader = threading.Thread(target=read_screen)
    reader.start()
    process.wait()
    reader.join()
    os.close(ours)
    assert len(texts(map(json.loads, process.stdout.splitlines()))) == 3
    assert "0/3 rows" in screen.decode()
    assert "warning" not in screen.decode()
    assert [path.name for path in sandbox.home.glob("logs/*/*")] == ["worker-0.log"]
    assert not list(sandbox.home.glob("tmp/*"))


def test_the_classification_example_scores_its_constrained_answers(sandbox, tiny_model):
    (sandbox.folder / "test.csv").write_text('text,category\n"a,\nb",lost_card\nc,Lost_card?\n')
    example = (sys.executable, Path(__file__).parents[3] / "examples/banking77.py")
    env = {"PATH": sandbox.folder, "SPLITBATCH_KV_CACHE_TOKENS": 4096}
    process = sandbox.run("test.csv", "--model", tiny_model, command=example, env=env)
    assert "accuracy: 2/2 = 100.0%" in process.stdout and "labels used: 1 of 1" in process.stdout


def test_it_resumes_after_sigkill_and_ctrl_c(sandbox, run):
    sandbox.write_rows("in.jsonl", completions(40))
    (sandbox.folder / "gate.py").write_text(GATE)
    (sandbox.folder / "gate").touch()
    run += ["--plugin", "gate:load", "--max-sequences", 2, "--report", "report.json"]

    def done():
        jobs = sandbox.run("status", "--json").json()
        return sum(job["request_counts"]["completed"] for job in jobs)

    killed = sandbox.start(*run)
    killed.wait_to_say("40 rows")
    first = killed.wait_until(done, "finished rows")
    assert [worker["state"] for worker in sandbox.run("workers", "--json").json()] == ["ready"]
    killed.signal(signal.SIGKILL)
    wait_for(lambda: not killed.members(), "the orphans to end")

    interrupted = sandbox.start(*run)
    interrupted.wait_to_say("40 rows")
    interrupted.wait_until(lambda: done() > first, "more finished rows")
    interrupted.signal(signal.SIGINT)
    assert "the same command resumes" in interrupted.wait(1).stderr
    assert not (sandbox.folder / "out.jsonl").exists()
    [job] = sandbox.run("status", "--json").json()
    kept = [json.loads(line) for line in sandbox.run("results", job["id"]).stdout.splitlines()]
    assert first < len(kept) < 40

    # Of two identical runs, one does the work and the other finds it done.
    first_twin = sandbox.start(*run)
    first_twin.wait_to_say(f"resuming with {len(kept)} rows done")
    second_twin = sandbox.start(*run)
    second_twin.wait_to_say("waiting for it to end")
    (sandbox.folder / "gate").unlink()
    first_twin.wait()
    assert "has already run" in second_twin.wait().stderr
    output = read_rows(sandbox.folder / "out.jsonl")
    assert [row["custom_id"] for row in output] == [f"r{index}" for index in range(40)]
    assert all(row in output for row in kept)


@pytest.mark.slow
@pytest.mark.parametrize("sender", ["kill", "timeout", "slurm"])
def test_sigterm_says_that_the_same_command_resumes(sandbox, run, sender):
    """`timeout` sends it twice, and Slurm to every process."""
    sandbox.write_rows("in.jsonl", completions(40))
    (sandbox.folder / "gate.py").write_text(GATE)
    (sandbox.folder / "gate").touch()
    run += ["--plugin", "gate:load", "--max-sequences", 2]
    process, store = sandbox.start(*run), JobStore(sandbox.home)
    process.wait_until(lambda: any(job.totals.completed for job in store.jobs()))
    if sender == "slurm":
        for member in process.members()[::-1]:
            member.terminate()
    else:
        process.signal(signal.SIGTERM)
    if sender == "timeout":
        time.sleep(0.01)
        process.signal(signal.SIGTERM)
    said = process.wait(1).stderr
    assert "interrupted; finished rows are kept, and the same command resumes" in said
    assert "Traceback" not in said
    (sandbox.folder / "gate").unlink()
    assert "resuming with" in sandbox.run(*run).stderr


@pytest.mark.parametrize(
    ("body", "options", "cause"),
    [
        ("raise RuntimeError('bad hook')", [], "failed while starting.*RuntimeError: bad hook"),
        ("time.sleep(600)", ["--startup-timeout", 6], "hung while starting.*after 6 s"),
    ],
    ids=["raises", "sleeps"],
)
def test_a_worker_that_cannot_start_ends_the_command(sandbox, run, body, options, cause):
    sandbox.write_rows("in.jsonl", completions(1))
    (sandbox.folder / "hook.py").write_text(f"import time\ndef load(model, context):\n    {body}\n")
    no_redis = {"PATH": sandbox.folder}  # so the worker is the only process that can be late
    process = sandbox.run(*run, "--plugin", "hook:load", *options, status=1, env=no_redis)
    assert re.search(f"error: worker-0 {cause}", process.stderr)
    assert not (sandbox.folder / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", [], "the file is empty"),
        ("id,prompt\n1,hello\n", [], "no row is a JSON object"),
        (None, ["--max-job-bytes", 10], "10 bytes"),
        (None, ["-o", "in.jsonl"], "it is the input"),
        (None, ["-o", "link.jsonl"], "it is the input"),
        (None, ["--report", "out.jsonl"], "it is the output"),
        (None, ["-o", "nowhere/out.jsonl"], "cannot write nowhere/out.jsonl"),
        (None, ["-o", "."], "it is a folder"),
        (None, ["--colocate", "--tp", 5], "the sizes that work are 1 to 4"),
        (None, ["--model", "gpt"], "the supported types are gemma3, "),
        (None, ["--model", "bare", "--weights", "random"], "bare has no tokenizer.json"),
        (None, ["--redis-url", "unix:///nonexistent/redis"], "does not answer"),
    ],
)
def test_what_cannot_work_is_refused_before_any_worker_starts(
    sandbox, run, tiny_model, content, options, cause
):
    path = sandbox.write_rows("in.jsonl", completions(1))
    if content is not None:
        path.write_text(content)
    (sandbox.folder / "link.jsonl").symlink_to(path)
    (sandbox.folder / "gpt").mkdir()
    (sandbox.folder / "gpt/config.json").write_text('{"architectures": ["GPT2LMHeadModel"]}')
    (sandbox.folder / "bare").mkdir()
    (sandbox.folder / "bare/config.json").symlink_to(tiny_model / "config.json")
    assert cause in sandbox.run(*run, *options, status=2).stderr
    assert not list(sandbox.home.glob("logs/*/*"))


@pytest.mark.parametrize(("last", "warned"), [({"answer": "b"}, True), ({"prompt": "b"}, False)])
def test_a_file_without_requests_is_pointed_out_before_the_model_loads(sandbox, run, last, warned):
    sandbox.write_rows("in.jsonl", [{"question": "a"}, last])
    said = sandbox.run(*run, "--model", sandbox.folder, status=2).stderr
    assert ("no valid request in the first 2 rows; line 1: the row needs" in said) == warned
