"""The commands lose no answer: to damage, to tidying up, or to an output that cannot be written."""

import json
import random
import re

import openai
import pytest

from splitbatch import ClientError
from splitbatch._cli.runs.retention import KEPT_COMPLETED_RUNS
from tests.cluster import completions, read_rows, texts
from tests.jobs.store.test_damage import execute
from tests.splitbatch.cli.bit_flips import Trial, structural_bit
from tests.splitbatch.cli.in_process import Commands


@pytest.fixture
def commands(sandbox):
    return Commands(sandbox.home)


@pytest.fixture
def run(sandbox, commands, tiny_model):
    rows = sandbox.write_rows("in.jsonl", completions(4))

    def run(out, *options):
        out = sandbox.folder / out
        return commands("run", rows, "-o", out, "--model", tiny_model, "--device", "cpu", *options)

    return run


@pytest.mark.parametrize("finished", [True, False], ids=["finished", "unfinished"])
def test_a_flipped_bit_gives_the_right_output_or_names_the_job(tmp_path, tiny_model, finished):
    trial, rng = Trial(tmp_path, tiny_model, finished), random.Random(finished)
    bits = [rng.randrange(trial.bits) for _ in range(6)]
    bits += [structural_bit(rng, trial.bits) for _ in range(4)]
    assert any("repair" in outcome for outcome in [trial.through_run(bit) for bit in bits])
    assert any("repair" in outcome for outcome in [trial.through_up(bit) for bit in bits])


@pytest.mark.slow
def test_50_interrupted_runs_all_resume_with_their_rows(sandbox, commands, run):
    for number in range(50):
        commands.stop_after = 3
        assert run(f"out{number}")[0] == 1
    status, said = commands("status")
    assert len(re.findall(r"in_progress +run +\d+ kB +3/4 rows", said)) == 50
    assert re.search(r"\d MB on disk for 50 jobs", said)
    for number in range(50):
        status, said = run(f"out{number}")
        assert status == 0 and "resuming with 3 rows done" in said
        assert len(read_rows(sandbox.folder / f"out{number}")) == 4
    assert commands.computed == 50 * 4
    assert not any(job.has_undelivered_answers for job in commands.store.jobs())


def test_a_run_whose_output_failed_says_so_and_outlasts_later_runs(sandbox, commands, run):
    (sandbox.folder / "full").symlink_to("/dev/full")
    status, said = run("full")
    [job] = commands.store.ids()
    assert status == 1
    assert f"cannot write {sandbox.folder}/full: No space left on device" in said
    assert "finished rows are kept" in said and f"splitbatch results {job}" in said
    assert "it is kept" in run("full", "--decode-steps", 2)[1]
    for number in range(KEPT_COMPLETED_RUNS + 1):
        assert run(f"out{number}")[0] == 0
    assert f"job {job} has already run" in run("full")[1]
    assert "cannot write /dev/full: No space" in commands("results", job, "-o", "/dev/full")[1]
    assert commands("results", job, "-o", sandbox.folder / "saved")[0] == 0
    assert len(read_rows(sandbox.folder / "saved")) == 4


def test_a_run_that_was_finished_with_other_pools_is_not_computed_again(commands, run):
    commands.stop_after = 2
    run("out")
    for _ in range(2):
        assert run("out", "--max-sequences", 2)[0] == 0
    assert commands.computed == 4


def test_a_full_stdout_is_named_once(sandbox, commands, run):
    run("out")
    with open("/dev/full", "wb") as full:
        process = sandbox.run("results", *commands.store.ids(), stdout=full, status=1)
    assert process.stderr == "error: cannot write to stdout: No space left on device\n"


def test_a_damaged_job_never_replaces_a_good_output(sandbox, commands, run):
    run("out")
    good, [job] = (sandbox.folder / "out").read_bytes(), commands.store.jobs()
    execute(commands.store, job, "DELETE FROM results WHERE row = 4")
    for _ in range(2):
        status, said = commands("results", job.id, "-o", sandbox.folder / "out")
        assert status == 1 and f"job {job.id} is damaged" in said
    assert (sandbox.folder / "out").read_bytes() == good


def test_a_job_beyond_repair_is_named_and_kept_until_it_is_deleted(sandbox, commands, run):
    run("out")
    [job] = commands.store.jobs()
    execute(commands.store, job, "UPDATE job SET record = 'x'")
    (sandbox.home / "jobs" / job.id / "record.json").unlink()
    status, said = run("out")
    assert status == 0 and said.count(f"job {job.id} is damaged") == 1
    assert "cannot be repaired" in commands("retry", job.id)[1]
    assert commands("delete", job.id)[0] == 0
    assert len(json.loads(commands("status", "--json")[1])) == len(commands.store.ids()) == 1


def test_a_cluster_names_and_repairs_a_damaged_job(cluster):
    job = cluster.client.submit(completions(2))
    cluster.client.wait(job)
    rows = list(cluster.client.results(job))
    commands = Commands(cluster.sandbox.home)
    execute(commands.store, commands.store.job(job), "UPDATE job SET record = '{}'")
    status, said = commands("status")
    assert status == 0 and f"warning: job {job} is damaged" in said
    assert cluster.client.retry(job)["status"] == "completed"
    assert list(cluster.client.results(job)) == rows

    execute(commands.store, commands.store.job(job), "DELETE FROM results WHERE row = 2")
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=cluster.key) as sdk:
        assert sdk.files.list(purpose="batch_output").data == []
    with pytest.raises(ClientError, match=f"job {job} is damaged") as refusal:
        list(cluster.client.results(job))
    assert refusal.value.status == 507
    cluster.client.retry(job)
    assert cluster.client.wait(job)["status"] == "completed"
    assert texts(cluster.client.results(job)) == texts(rows)
