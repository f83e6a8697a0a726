"""`--limit` and `--sample`."""

import json

import pytest

from jobs.explain import explain
from splitbatch._cli.runs.retention import KEPT_COMPLETED_RUNS
from tests.cluster import completions, read_rows, texts
from tests.splitbatch.cli.in_process import Commands, Runs


@pytest.fixture
def run(sandbox, tiny_model):
    return Runs(sandbox, tiny_model)


def ids(path):
    return [row["custom_id"] for row in read_rows(path)]


def test_pilots_count_towards_the_whole_job(run):
    rows = [{"prompt": "the same"}] * 10 + [{"prompt": f"row {n}"} for n in range(10)]
    assert run(rows, "--limit", 2) == 2
    assert ids(run.out) == ["row-1", "row-2"]
    assert run(rows, "--sample", 4) == 2
    assert ids(run.out) == ["row-1", "row-6", "row-11", "row-16"]
    assert run(rows) == 16
    assert (run.report["resumed_rows"], len(ids(run.out))) == (4, 20)
    assert "estimate" not in run.said and "estimated_rows" not in run.report


def test_identical_sampled_rows_keep_the_answers_that_the_pilot_gave_them(run):
    run([{"prompt": "the same"}] * 6, "--sample", 2)
    run([{"prompt": "the same"}] * 6)
    store = run.commands.store
    job, pilot = store.ids()
    for name in ("row-1", "row-4"):
        assert explain(store, job, name)["seed"] == explain(store, pilot, name)["seed"]


def test_it_shows_prompts_with_their_answers_and_estimates_the_whole(run):
    long = {"messages": [{"role": "user", "content": f"\x1b[2Jstart{'.' * 5000}end"}]}
    run([long, {"prompt": "x", "n": 0}, *completions(98)], "--limit", 4, status=3)
    third = texts(read_rows(run.out)[2:3])[0]
    assert f"r0:\n  prompt: 0 the river runs\n  answer: {third}\n" in run.said
    assert "row-2:\n  error: n cannot be 0" in run.said and "r1:" not in run.said
    assert "start..." in run.said and "...end" in run.said
    assert "\x1b" not in run.said and len(run.said) < 2000
    assert "estimate for all 100 rows: 375 prompt tokens, 150 output tokens, " in run.said
    report = run.report
    assert (report["estimated_rows"], report["estimated_completion_tokens"]) == (100, 150)
    assert report["estimated_job_seconds"] == pytest.approx(25 * report["job_seconds"], abs=0.01)


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.csv", "out.parquet"])
def test_a_fuller_output_is_replaced_only_with_fresh(run, sandbox, name):
    run.out = sandbox.folder / name
    run.out.touch()
    assert (run(completions(6), "--limit", 1), run(completions(6), "--limit", 2)) == (1, 1)
    assert "wrote" in run.said
    run(completions(6))
    whole = run.out.read_bytes()
    assert run(completions(6, top_k=2), "--sample", 5) == 5
    assert run.out.read_bytes() == whole and "fuller than this pilot" in run.said
    assert run(completions(6), "--sample", 3, "--fresh") == 3
    assert run.out.read_bytes() != whole
    assert run(completions(6)) == 0
    assert run.out.read_bytes() == whole


def test_an_output_that_cannot_be_read_is_not_replaced_by_a_pilot(run, sandbox):
    (out := sandbox.folder / "out.parquet").write_text("precious")
    run(completions(3), "--limit", 1, "-o", out)
    assert out.read_text() == "precious"


def test_no_number_of_pilots_pushes_out_the_whole_jobs_answers(run):
    run(completions(4))
    run.out.unlink()
    for number in range(KEPT_COMPLETED_RUNS + 2):
        assert run(completions(4, top_k=number + 1), "--limit", 1) == 1
    assert run(completions(5)) == 1


def test_a_pilot_of_all_rows_is_the_job(run):
    assert (run(completions(3), "--limit", 3), run(completions(3), "--sample", 9)) == (3, 0)
    assert "has already run" in run.said
    run(completions(2), "--limit", 9)
    assert len(ids(run.out)) == 3


def test_a_sample_of_a_table_keeps_its_own_records(run, sandbox):
    (table := sandbox.folder / "in.csv").write_text("n\n" + "".join(f"{n:03}\n" for n in range(9)))
    assert run(table, "--template", "Say {{ n }}", "--sample", 3) == 3
    pilot = read_rows(run.out)
    assert "prompt: Say 003" in run.said
    assert run(table, "--template", "Say {{ n }}") == 6
    assert read_rows(run.out)[::3] == pilot


def test_check_estimates_the_whole(sandbox, tiny_model):
    rows = sandbox.write_rows("in.jsonl", [{"prompt": [3] * (n + 1)} for n in range(10)])
    check = "check", rows, "--model", tiny_model, "--sample", 2
    report = json.loads(Commands(sandbox.home)(*check, "--json")[1])
    assert (report["rows"], report["prompt_tokens"], report["estimated_prompt_tokens"]) == (
        2,
        7,
        35,
    )
    assert "estimate for all 10 rows: 35 prompt tokens" in Commands(sandbox.home)(*check)[1]


def test_a_submitted_pilot_shows_its_answers_and_the_estimate(cluster):
    rows = cluster.sandbox.write_rows("pilot.jsonl", completions(10))
    status, said = Commands(cluster.sandbox.home)("submit", rows, "--sample", 2, "--wait")
    assert status == 0 and "r5:\n  prompt: 5 the river runs\n  answer (cut off): " in said
    assert "estimate for all 10 rows" in said and "80 output tokens" in said


@pytest.mark.parametrize(
    "options",
    [("--limit", 0), ("--limit", 1, "--sample", 1), ("--shard", "2/2"), ("--shard", "1")],
    ids=str,
)
def test_a_selection_that_makes_no_sense_is_refused(run, options):
    assert run(completions(2), *options, status=2) == 0
    assert options[0] in run.said
