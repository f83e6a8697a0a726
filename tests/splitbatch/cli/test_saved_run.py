"""Which commands find a saved run again, and how many are kept."""

import os
import resource
import shutil
from contextlib import closing

import pytest
from msgspec.structs import asdict, replace

from jobs.records import DiskError
from jobs.store import JobStore
from protocol.config import Config
from protocol.errors import UsageError
from protocol.identity import COMPARED_BY, Check
from splitbatch._cli.job_access import HomeJobs
from splitbatch._cli.runs.retention import KEPT_COMPLETED_RUNS, KEPT_OTHER_RUNS
from splitbatch._cli.runs.saved_run import SavedRun
from splitbatch._launch.home import Home
from tests.cluster import completions
from tests.protocol.test_identity import LaterConfig


@pytest.fixture
def config(sandbox, tiny_model):
    return Config(
        model=str(shutil.copytree(tiny_model, sandbox.folder / "m")), home=str(sandbox.home)
    )


def submit(config, rows, out="out", piped=False):
    with SavedRun(config, rows, out, piped=piped).held() as saved:
        return saved.submit(saved.resume(fresh=False))


def complete(store, job):
    """What a coordinator does with a job that has no valid row."""
    with closing(store.claim(job.id, job.spec.owner, store.next_epoch(job.spec.owner))) as claim:
        claim.finish()
    return job.id


def test_only_the_same_work_resumes(sandbox, config, monkeypatch):
    monkeypatch.syspath_prepend(sandbox.folder)
    (sandbox.folder / "hook.py").write_text("one = 1")
    config = replace(config, plugin=("hook:load",))
    rows = sandbox.write_rows("in.jsonl", completions(2))
    jobs = [submit(config, rows)]
    assert submit(replace(config, prefill=2), rows).id == jobs[0].id

    jobs.append(submit(config, rows, out="other"))
    jobs.append(submit(replace(config, dtype="bfloat16"), rows))
    jobs.append(submit(replace(config, quantization="fp8"), rows))
    jobs.append(submit(replace(config, kv_dtype="fp8"), rows))
    (sandbox.folder / "hook.py").write_text("two = 2")
    jobs.append(submit(config, rows))
    with (sandbox.folder / "m/config.json").open("a") as file:
        file.write(" ")
    jobs.append(submit(config, rows))
    jobs.append(submit(config, sandbox.write_rows("in.jsonl", completions(2, max_tokens=9))))
    assert len({job.id for job in jobs}) == len(jobs)

    with SavedRun(config, rows, "out").held() as saved:
        assert saved.resume(fresh=True) is None
        assert list(saved.store.jobs(saved.owner)) == []


def test_a_finished_run_outlasts_a_release_with_a_new_setting(sandbox, config, monkeypatch):
    monkeypatch.setitem(COMPARED_BY, "adapters", Check.FINISHED_RUN)
    rows = sandbox.write_rows("invalid.jsonl", completions(1, temperature=-1))
    job = complete(JobStore(sandbox.home), submit(config, rows))
    later = LaterConfig(**asdict(config))
    assert submit(later, rows).id == job
    assert submit(replace(later, adapters=("one",)), rows).id != job


def test_a_run_that_was_cancelled_with_no_cluster_resumes(sandbox, config):
    rows = sandbox.write_rows("in.jsonl", completions(2))
    job = JobStore(sandbox.home).cancel(submit(config, rows).id)
    resumed = submit(config, rows)
    assert (resumed.id, resumed.status) == (job.id, "in_progress")


def test_a_full_disk_does_not_pass_for_a_new_run(sandbox, config):
    rows = sandbox.write_rows("in.jsonl", completions(2))
    job = submit(config, rows)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with SavedRun(config, rows, "out").held() as saved:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # even a read writes an index
        try:
            with pytest.raises(DiskError, match=job.id):
                saved.resume(fresh=False)
            with pytest.raises(DiskError, match=job.id):
                HomeJobs(config).jobs()
            with pytest.raises(DiskError, match=config.home):
                Home(config.home).key()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert saved.resume(fresh=False).id == job.id


def test_an_input_that_changes_during_start_up_is_refused(sandbox, config):
    with SavedRun(config, sandbox.write_rows("in.jsonl", completions(2)), "out").held() as saved:
        sandbox.write_rows("in.jsonl", completions(3))
        with pytest.raises(UsageError, match="changed while the cluster started"):
            saved.submit(None)
        assert list(saved.store.jobs()) == []


def test_old_runs_without_answers_are_removed_unless_they_are_going_on(sandbox, config):
    rows = sandbox.write_rows("in.jsonl", completions(1))
    store = JobStore(sandbox.home)
    oldest = submit(config, rows, "oldest")
    with Home(config.home).lock(oldest.spec.owner):
        unfinished = [submit(config, rows, f"u{n}").id for n in range(KEPT_OTHER_RUNS + 3)]
        invalid = sandbox.write_rows("invalid.jsonl", completions(1, temperature=-1))
        completed = [complete(store, submit(config, invalid, f"c{n}", True)) for n in range(8)]
    kept = {oldest.id, *unfinished[-KEPT_OTHER_RUNS:], *completed[-KEPT_COMPLETED_RUNS:]}
    assert {job.id for job in store.jobs()} == kept
    assert len(list(sandbox.home.glob("logs/*"))) == len(kept)


def test_an_abandoned_copy_of_stdin_is_removed(sandbox, config):
    scratch = Home(config.home).path / "tmp"
    for name in ("abandoned", "in-use"):
        (scratch / name).mkdir()
    os.utime(scratch / "abandoned", (0, 0))
    submit(config, sandbox.write_rows("in.jsonl", completions(1)))
    assert [path.name for path in scratch.iterdir()] == ["in-use"]
