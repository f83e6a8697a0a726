"""Damage is noticed, and a repair computes only the rows that it touched."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from jobs.records import Conflict, Damaged, StoreError
from jobs.store import JobStore
from jobs.store.database import VECTOR_PAGE_BYTES
from jobs.work import Answer
from protocol.config import Config
from protocol.errors import Failure
from tests.jobs.samples import SPEC, answer, chat, claim, jsonl, prompt_of, results, submit
from tests.jobs.store.test_store import in_a_process
from tests.tiny_models import save_model

COUNT = 60
# The last two repeat the first, and one row is invalid.
ROWS = [chat(f"r{row}", f"question {row % 57}", temperature=0) for row in range(COUNT - 1)]
ROWS.insert(9, chat("bad", n=0))


def execute(store, job, statement):
    with closing(sqlite3.connect(store.home / "jobs" / job.id / "job.db")) as db, db:
        return db.execute(statement).fetchall()


def run(store, job, limit=COUNT, finish=True):
    """Returns how many rows it computed. Some answers take several pages."""
    with closing(claim(store, job)) as held:
        works = held.take(limit)
        texts = [prompt_of(work).messages[0]["content"] for work in works]
        held.commit(
            [
                answer(work.row, text * (1900 if text.endswith("7") else 9))
                for work, text in zip(works, texts, strict=True)
            ]
        )
        if finish:
            held.finish()
    return len(works)


def said(store, job):
    return [
        (row["id"], row["custom_id"], row["error"] or row["response"]["body"]["choices"])
        for row in results(store, job)
    ]


@pytest.fixture
def job(store):
    return submit(store, ROWS)


def assert_repaired(store, job, expected, computed):
    repaired = store.retry(job.id)
    assert repaired.status == ("in_progress" if computed else "completed")
    assert (run(store, job) if computed else 0) == computed
    assert said(store, job) == expected
    assert store.repair(job.id, Config()) is None


@pytest.mark.parametrize(
    ("statement", "computed"),
    [
        (
            "UPDATE results SET answer = CAST(replace(answer, 'n 3', 'n 2') AS BLOB) WHERE row = 4",
            1,
        ),
        ("UPDATE results SET row = 99 WHERE row = 4", 1),
        ("UPDATE results SET error = 'x' WHERE row = 4", 1),
        ("UPDATE results SET answer = 7 WHERE row = 59", 1),
        ("DELETE FROM results WHERE row BETWEEN 20 AND 22", 3),
        ("UPDATE rows SET custom_id = 's3' WHERE row = 4", 0),
        ("UPDATE rows SET custom_id = CAST(x'ff' AS TEXT) WHERE row = 4", 0),
        ("UPDATE rows SET form = 0 WHERE row = 4", 0),
        ("UPDATE rows SET line = 11 WHERE row = 10", 0),
        ("DELETE FROM rows WHERE row > 50", 0),
        ("ALTER TABLE results RENAME COLUMN answer TO answes", 0),
        ("UPDATE job SET record = replace(record, 'tiny', 'tony')", 0),
        ("UPDATE job SET record = '{'", 0),
        ("DELETE FROM job", 0),
        ("PRAGMA user_version = 0", 0),
    ],
)
def test_a_finished_job_is_refused_and_then_repaired(store, job, statement, computed):
    run(store, job)
    expected = said(store, job)
    execute(store, job, statement)
    with pytest.raises(Damaged, match=job.id):
        store.results(job.id)
    assert_repaired(store, job, expected, computed)


@pytest.mark.parametrize("table", ["sqlite_master", "job", "rows", "plan", "results"])
@pytest.mark.parametrize("page_bytes", [SPEC.page_bytes, VECTOR_PAGE_BYTES])
def test_a_lost_page_hides_no_answer_that_is_on_another(store, table, page_bytes):
    job = store.create(replace(SPEC, page_bytes=page_bytes), [jsonl(ROWS)])
    job = store.intake(job.id, Config())
    run(store, job)
    expected = said(store, job)
    roots = dict(execute(store, job, "SELECT name, rootpage FROM sqlite_master"))
    with (store.home / "jobs" / job.id / "job.db").open("r+b") as file:
        file.seek((roots.get(table, 1) - 1) * page_bytes)
        file.write(bytes(page_bytes))
    assert_repaired(store, job, expected, 0)
    assert execute(store, job, "PRAGMA page_size") == [(page_bytes,)]


@pytest.mark.parametrize("share", [None, 0, 0.8])
def test_a_database_that_is_missing_or_cut_off_is_rebuilt(store, job, share):
    everything = run(store, job)
    expected = said(store, job)
    path = store.home / "jobs" / job.id / "job.db"
    content = path.read_bytes()
    path.unlink()
    if share is not None:
        path.write_bytes(content[: int(len(content) * share)])
    store.retry(job.id)
    assert (run(store, job) < everything) == bool(share)
    assert said(store, job) == expected


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM plan WHERE row = 40",
        "UPDATE plan SET row = 41 WHERE row = 40",
        "UPDATE plan SET position = -1 WHERE row = 40",
        "DROP TABLE plan",
        "DELETE FROM duplicates",
        "UPDATE duplicates SET first = 40 WHERE row = 60",
    ],
)
def test_a_damaged_plan_ends_with_the_cause_and_is_rebuilt(store, job, statement):
    execute(store, job, statement)
    with pytest.raises(Damaged, match=job.id):
        run(store, job)
    before = store.job(job.id).totals.completed
    assert store.retry(job.id).totals.completed == before
    run(store, job)
    run(store, clean := submit(store, ROWS))
    assert [row[1:] for row in said(store, job)] == [row[1:] for row in said(store, clean)]


def test_a_changed_request_that_still_decodes_is_never_run(store, job):
    changed = "CAST(replace(payload, 'question 3', 'question 2') AS BLOB)"
    execute(store, job, f"UPDATE rows SET payload = {changed} WHERE row = 4")
    with closing(claim(store, job)) as held:
        assert 4 not in [work.row for work in held.take(COUNT)]
        assert [each.row for each in held.damaged] == [4]


def test_a_repair_keeps_what_is_only_in_the_log_and_stops_the_coordinator(store, job):
    with closing(store.claim(job.id, "up", 1, "f1", "float32")) as held:
        held.commit([answer(3), Answer(5, failure=Failure("worker_crashed", ""))])
        execute(store, job, "UPDATE job SET record = ''")
        repaired = store.retry(job.id)
        assert (repaired.totals.completed, repaired.totals.errors) == (1, {"invalid_value": 1})
        assert (repaired.precision, repaired.seed) == ("float32", job.seed)
        with pytest.raises(Conflict):
            held.commit([answer(4)])


@pytest.mark.parametrize("step", ["intact_answers", "_install", "spare_record.write"])
def test_a_repair_starts_over_after_a_kill(store, job, step):
    run(store, job)
    expected = said(store, job)
    execute(store, job, "DELETE FROM results WHERE row = 4")
    code = f"""
from jobs.store.damage import repair
repair.{step} = lambda *_: os.kill(os.getpid(), 9)
store.retry(job.id)
"""
    assert in_a_process(store, job, code).returncode == -9
    assert store.job(job.id).status == "failed"
    assert_repaired(store, job, expected, 1)


def test_damage_late_in_a_long_download_breaks_it_off_and_shows_in_the_status(store):
    job = submit(store, [chat(name) for name in "abc"])
    with closing(claim(store, job)) as held:
        held.commit([answer(row, "x" * (1 << 20)) for row in (1, 2, 3)])
        held.finish()
    execute(store, job, "DELETE FROM results WHERE row = 3")
    chunks = store.results(job.id, "output")
    with pytest.raises(Damaged, match="only 2 of its 3"):
        list(chunks)
    assert "only 2 of its 3" in store.job(job.id).error


def test_a_retry_during_a_download_is_not_taken_for_damage(store):
    job = submit(store, [chat(name) for name in "ab"])
    with closing(claim(store, job)) as held:
        held.commit([answer(1, "x" * (1 << 20)), Answer(2, failure=Failure("crashed", ""))])
        held.finish()
    chunks = store.results(job.id)
    store.retry(job.id)
    with pytest.raises(Conflict, match="was retried"):
        list(chunks)
    assert store.job(job.id).status == "in_progress"


def test_a_damaged_input_is_never_read_as_rows(store, job):
    run(store, job)
    execute(store, job, "DELETE FROM plan")
    assert store.repair(job.id, Config()) is None  # no row needs it any more
    execute(store, job, "DELETE FROM results WHERE row = 4")
    unread = store.create(replace(SPEC, input_file_id=store.files.add([jsonl(ROWS)], "name").id))
    for each in (job, unread):
        (store.home / "jobs" / each.id / "input").write_bytes(jsonl(ROWS).replace(b"n 3", b"n 2"))
    with pytest.raises(StoreError, match="cannot be repaired: the stored input"):
        store.retry(job.id)
    assert execute(store, job, "SELECT count(*) FROM results") == [(COUNT - 1,)]
    assert "the stored input of" in store.intake(unread.id, Config()).error


def test_another_jobs_database_gives_no_answers(store, job):
    run(store, other := submit(store, ROWS[::-1]))
    shutil.copy(store.home / "jobs" / other.id / "job.db", store.home / "jobs" / job.id)
    assert store.retry(job.id).totals.completed == 0


@pytest.mark.parametrize("statement", ["DROP TABLE plan", "DELETE FROM job"])
def test_a_repair_keeps_the_sampling_defaults_that_the_rows_got(store, tmp_path, statement):
    model = save_model(tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.25}')
    job = submit(store, [chat("a")], model=str(model), generation_config="model")
    execute(store, job, statement)
    store.retry(job.id)  # as `splitbatch retry` does, which knows no model
    assert store.row(job.id, "a").payload.requests[0].sampling.temperature == 0.25


def test_a_job_that_cannot_be_opened_does_not_stop_other_runs(store, job, caplog):
    (store.home / "jobs/batch_0/job.db").mkdir(parents=True)
    assert list(store.owned_by("up")) == [job.id]
    assert "batch_0" in caplog.text


def test_an_unreadable_job_is_named_once_and_can_be_deleted(store, job, caplog):
    other = store.create(replace(SPEC, owner="run-1"), [b"{}"])
    execute(store, job, "UPDATE job SET record = 'x'")
    assert list(store.jobs()) == list(store.jobs(strict=True)) == [other]
    assert [job.id in message for message in caplog.messages] == [True]
    assert list(store.owned_by("up")) == [job.id]
    store.delete(job.id)
    assert store.ids() == [other.id]


def test_a_damaged_upload_does_not_hide_the_others(store):
    good, bad = (store.files.add([b"{}"], "name") for _ in range(2))
    (store.home / "files" / bad.id / "file.json").write_bytes(b"\xff")
    assert list(store.files.all()) == [good]
    with pytest.raises(StoreError, match=bad.id):
        store.files.get(bad.id)
    store.files.delete(bad.id)


def test_damaged_epochs_start_over(store, job):
    store.next_epoch("up")
    (store.home / "epochs.db").write_bytes(b"not a database" * 100)
    assert run(JobStore(store.home), job) == 57
