import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from jobs.records import Conflict, Damaged, Deposed, NotFound
from jobs.store import JobStore
from jobs.work import Answer
from protocol.config import Config
from protocol.errors import Failure, UsageError
from protocol.identity import precision
from tests.jobs.samples import SPEC, answer, chat, claim, jsonl, results, submit

ROWS = [chat(name) for name in "abc"]


def test_a_job_from_file_to_results(store):
    file = store.files.add([jsonl(ROWS)], "../rows.jsonl")
    job = store.create(replace(SPEC, input_file_id=file.id))
    assert list(store.files.all()) == [file]
    store.files.delete(file.id)
    assert (job.status, results(store, job)) == ("validating", [])
    assert store.intake(job.id, Config()).status == "in_progress"

    held = claim(store, job)
    assert [work.row for work in held.take(10, max_bytes=1)] == [1]
    assert not held.exhausted
    assert [work.row for work in held.take(10)] == [2, 3]
    assert held.exhausted
    held.commit([answer(3, " "), answer(1, finish_reason="length"), answer(1, "again")])
    with pytest.raises(Damaged, match="2 results for 3 rows"):
        held.finish()
    held.commit([replace(answer(2), capped=True), answer(3)])
    assert held.finish() == store.job(job.id)

    totals = held.job.totals
    assert (held.job.status, totals.completed, totals.cut_off, totals.empty) == (
        "completed",
        3,
        1,
        1,
    )
    assert (totals.prompt_tokens, totals.completion_tokens, totals.kv_bytes) == (15, 6, 300)
    assert "past the context in 1 row" in held.job.warnings[0]
    assert store.row(job.id, "a").output == results(store, job)[0]
    assert store.row(job.id, "a").answer.choices[0][0].text == "blue"


def test_a_watcher_sees_each_commit_and_the_jobs_deletion(store):
    job = submit(store, ROWS)
    states = store.watch(job.id)
    assert next(states) == job
    claim(store, job).commit([answer(2)])
    assert next(states).totals.completed == 1
    store.delete(job.id)
    with pytest.raises(NotFound, match="deleted"):
        next(states)


def test_only_each_rows_first_answer_is_counted_in_a_large_commit(store):
    job = submit(store, [chat(str(row)) for row in range(250)])
    held = claim(store, job)
    held.commit([answer(row) for row in range(2, 251, 2)])
    failures = [Answer(row, failure=Failure("late", "")) for row in range(1, 251)]
    rows = [one for failure in failures for one in (answer(failure.row, " "), failure)]
    totals = held.commit(rows).totals
    assert (totals.completed, totals.empty, totals.failed) == (250, 125, 0)


def test_a_repeated_custom_id_fails_the_later_row(store):
    job = submit(store, jsonl([chat("1"), chat("b"), chat(1), chat("1", n=0)]) + b"{\n{\n")
    assert [work.row for work in claim(store, job).take(10)] == [1, 2]
    assert results(store, job)[0]["error"]["message"] == "custom_id '1' on line 3 repeats line 1"
    assert job.totals.errors == {"duplicate_custom_id": 1, "invalid_value": 1, "invalid_json": 2}


def test_an_unusable_file_fails_the_job(store):
    job = submit(store, b"id,prompt\n")
    assert job.status == "failed" and "CSV" in job.error
    job = submit(store, ROWS, max_job_bytes=10)
    assert "limit of 10 bytes" in job.error
    assert store.intake(store.retry(job.id).id, Config()).totals.rows == 3


def test_a_deposed_coordinator_cannot_write(store):
    job, other = submit(store, ROWS), submit(store, ROWS)
    old = claim(store, job)
    old.commit([answer(1)])
    new = claim(store, job)
    for write in (lambda: old.commit([answer(2)]), old.finish, old.refresh):
        with pytest.raises(Deposed):
            write()
    with pytest.raises(Deposed):
        store.claim(other.id, "up", 1)
    assert [work.row for work in new.take(10)] == [2, 3]


def test_a_job_copied_from_a_home_with_later_epochs_resumes(store, tmp_path):
    job = submit(store, ROWS)
    for _ in range(3):
        with closing(claim(store, job)) as held:
            held.commit([answer(1)])
    other = JobStore(tmp_path / "other")
    shutil.copytree(store.home / "jobs", other.home / "jobs")
    held = claim(other, job)
    assert [work.row for work in held.take(10)] == [2, 3]
    assert held.commit([answer(2)]).totals.done == 2
    claim(other, job)
    with pytest.raises(Deposed):
        other.claim(job.id, "up", 1)


def test_an_answer_past_sqlites_length_limit_fails_its_row_alone(store, monkeypatch):
    def connect(*arguments, connect=sqlite3.connect, **options):
        db = connect(*arguments, **options)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 20_000)
        return db

    sizes = range(19_800, 20_050)  # the limit is on a blob, and also on the record around it
    job = submit(store, [chat(str(row)) for row in range(len(sizes) + 1)])
    monkeypatch.setattr(sqlite3, "connect", connect)
    answers = [answer(row, "x" * size) for row, size in enumerate([*sizes, 1], 1)]
    totals = claim(store, job).commit(answers).totals
    rows = results(store, job)
    assert rows[-1]["response"] and "the job store holds" in rows[-2]["error"]["message"]
    assert totals.errors == {"server_error": sum(bool(row["error"]) for row in rows)}
    assert totals.done == len(rows) == len(answers)


def test_another_owner_or_model_does_not_resume(store):
    job = submit(store, ROWS)
    with pytest.raises(Conflict):
        store.claim(job.id, "run-1", 1)
    with pytest.raises(Conflict, match="another model"):
        store.claim(job.id, "up", 1, fingerprint="f2")
    assert store.job(job.id).status == "failed"


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "float16"},
        {"quantization": "fp8"},
        {"kv_dtype": "fp8"},
        {"device": "cuda"},
        {"plugin": ("steer:load",)},
        {"sparse_patterns": "patterns.json"},
    ],
)
def test_a_jobs_answers_never_mix_number_formats_or_plugins(store, change):
    def resume(config):
        return closing(store.claim(job.id, "up", 1, "f1", precision(config)))

    job, config = submit(store, ROWS), Config(device="cpu")
    with resume(replace(config, **change)):
        pass  # nothing is answered yet, so nothing is settled
    with resume(config) as held:
        held.commit([answer(1)])
    with pytest.raises(Conflict, match="computed with dtype float32, quantization off"):
        resume(replace(config, **change))
    assert (store.job(job.id).status, len(results(store, job))) == ("failed", 1)
    store.retry(job.id)
    with resume(replace(config, dtype="float32", max_model_len=64)) as held:
        assert [work.row for work in held.take(10)] == [2, 3]


def test_a_cancel_ends_under_any_model(store):
    job = store.cancel(submit(store, ROWS).id)
    with closing(store.claim(job.id, "up", 1, "f2")) as held:
        assert held.finish().status == "cancelled"


def test_cancel_keeps_rows_and_retry_runs_the_rest(store):
    job = submit(store, [*ROWS, chat("bad", n=0)])
    held = claim(store, job)
    first = held.take(10)
    held.commit([answer(1), Answer(2, failure=Failure("crashed", ""))])
    with pytest.raises(Conflict):
        store.retry(job.id)
    store.cancel(job.id)
    assert held.refresh().status == "cancelling"
    assert held.finish().status == store.cancel(job.id).status == "cancelled"
    assert [row["custom_id"] for row in results(store, job)] == ["a", "b", "bad"]

    store.withdraw(job.id, "output")
    assert store.job(job.id).withdrawn == ["output"]
    job = store.retry(job.id)
    assert (job.totals.errors, job.withdrawn) == ({"invalid_value": 1}, [])
    assert job.totals.first_errors == {"invalid_value": "n cannot be 0: Expected int >= 1"}
    with pytest.raises(Conflict):
        held.commit([answer(3)])
    assert claim(store, job).take(10) == first[1:]


@pytest.mark.parametrize("cancelled", [False, True])
def test_retry_reopens_a_fully_answered_job_only_if_it_has_yet_to_complete(store, cancelled):
    job = submit(store, ROWS[:1])
    held = claim(store, job)
    held.commit([answer(1)])
    if cancelled:
        store.cancel(job.id)
    held.finish()
    store.withdraw(job.id, "output")
    ended = store.job(job.id)
    retried = store.retry(job.id)
    assert retried == store.job(job.id)
    assert retried.runnable if cancelled else retried == ended


def test_a_cancel_during_intake_holds(store):
    job = store.cancel(store.create(SPEC, [jsonl(ROWS)]).id)
    assert not job.runnable
    assert claim(store, store.intake(job.id, Config())).finish().status == "cancelled"


def test_delete_under_a_coordinator(store):
    job = submit(store, ROWS)
    held = claim(store, job)
    store.delete(job.id)
    with pytest.raises(NotFound):
        held.commit([answer(1)])
    assert list((store.home / "jobs").iterdir()) == []


@pytest.mark.parametrize("name", ["absent", "..", "", "../files", "a\0"])
def test_an_id_is_never_a_path(store, name):
    submit(store, ROWS)
    for method in (store.job, store.delete, store.cancel, store.files.get, store.files.delete):
        with pytest.raises(NotFound):
            method(name)


def test_listing(store):
    specs = [SPEC, replace(SPEC, owner="run-1"), replace(SPEC, urgent=True), SPEC, SPEC]
    a, b, urgent, c, damaged = (store.create(spec, [b"{}"]) for spec in specs)
    (store.home / "jobs" / damaged.id / "job.db").write_bytes(b"not a database" * 100)
    assert list(store.jobs()) == list(store.jobs(strict=True)) == [c, b, a]
    assert list(store.jobs("up", after=c.id, urgent=True)) == [urgent, a]


def test_everything_is_for_its_owner_only(store):
    store.files.add([b"{}"], "name")
    held = claim(store, submit(store, ROWS))
    held.commit([answer(1)])
    assert [p for p in [store.home, *store.home.rglob("*")] if p.stat().st_mode & 0o077] == []


def test_an_upload_past_the_limit_leaves_nothing(store):
    with pytest.raises(UsageError, match="limit of 5 bytes"):
        store.files.add([b"abc", b"def"], "name", max_bytes=5)
    assert list((store.home / "files").iterdir()) == []


def in_a_process(store, job, code):
    preamble = (
        "import os, pathlib, resource, sys\n"
        "from jobs.records import StoreError\n"
        "from jobs.store import JobStore\n"
        "from tests.jobs.samples import *\n"
        f"store = JobStore(pathlib.Path({str(store.home)!r}))\n"
        f"job = store.job({job.id!r})\n"
    )
    root = Path(__file__).parents[3]
    command = [sys.executable, "-c", preamble + code]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


def test_counted_rows_survive_a_kill_inside_a_commit(store):
    job = submit(store, ROWS)
    code = """
def answers():
    yield answer(2, "x" * (20 << 20))  # more than the cache, so it reaches the disk
    os.kill(os.getpid(), 9)
held = claim(store, job)
held.commit([answer(1)])
held.commit(answers())
"""
    assert in_a_process(store, job, code).returncode == -9
    assert store.job(job.id).totals.done == len(results(store, job)) == 1
    assert [work.row for work in claim(store, job).take(10)] == [2, 3]


def test_intake_starts_over_after_a_kill_and_runs_once(store):
    job = store.create(SPEC, [jsonl([*ROWS, chat("a"), chat("bad", n=0)])])
    code = """
from jobs.store.plan import Planner
Planner.write = lambda self: os.kill(os.getpid(), 9)
store.intake(job.id, Config())
"""
    assert in_a_process(store, job, code).returncode == -9
    assert (store.job(job.id).status, results(store, job)) == ("validating", [])
    with ThreadPoolExecutor() as pool:
        for done in pool.map(store.intake, [job.id] * 3, [Config()] * 3):
            assert (done.totals.rows, done.totals.failed) == (5, 2)
    assert len(claim(store, job).take(10)) == 3


def test_a_full_disk_loses_nothing_and_the_commit_can_be_repeated(store):
    job = submit(store, ROWS)
    code = """
held = claim(store, job)
held.commit([answer(1)])
usual = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 18, usual[1]))
group = [answer(2), answer(3, "x" * (1 << 20))]
try:
    held.commit(group)
except StoreError as error:
    print(held.job.totals.done, store.job(job.id).totals.done, error)
resource.setrlimit(resource.RLIMIT_FSIZE, usual)
held.commit(group)
"""
    printed = in_a_process(store, job, code).stdout
    assert printed.startswith("1 1 ") and "if the disk is full" in printed
    assert store.job(job.id).totals.done == len(results(store, job)) == 3


def test_reading_a_status_imports_nothing_heavy(store):
    code = "import jobs.progress; print({'redis', 'numpy', 'tokenizers'} & set(sys.modules))"
    assert in_a_process(store, submit(store, ROWS), code).stdout == "set()\n"


def test_a_damaged_row_does_not_pass_for_the_end_of_the_plan(store):
    job = submit(store, ROWS)
    with closing(sqlite3.connect(store.home / "jobs" / job.id / "job.db")) as db, db:
        db.execute("UPDATE rows SET payload = x'c1' WHERE row < 3")
    held = claim(store, job)
    assert (held.take(1), held.take(1), held.exhausted) == ([], [], False)
    assert [each.row for each in held.damaged] == [1, 2]
    assert ([work.row for work in held.take(2)], held.exhausted) == ([3], True)
    with pytest.raises(Damaged, match="row 2 is not as it was stored"):
        store.row(job.id, "b")


def test_a_damaged_answer_is_named(store):
    job = submit(store, ROWS)
    claim(store, job).commit([answer(1), answer(2)])
    with closing(sqlite3.connect(store.home / "jobs" / job.id / "job.db")) as db, db:
        db.execute("UPDATE results SET answer = x'80' WHERE row = 2")
    with pytest.raises(Damaged, match="answer of row 2"):
        results(store, job)
