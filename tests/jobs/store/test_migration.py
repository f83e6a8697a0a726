"""Jobs that format 1 stored."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from jobs.records import Damaged, StoreError
from jobs.store import database
from jobs.store.database import pack
from protocol.config import Config
from protocol.requests import Tokens
from splitbatch._cli.signals import interrupt
from tests.jobs.samples import answer, chat, jsonl, prompt_of, results
from tests.jobs.store.test_damage import execute
from tests.jobs.store.test_store import in_a_process


@pytest.fixture
def job(store):
    folder = store.home / "jobs/batch_v1"
    folder.mkdir(parents=True)
    with closing(sqlite3.connect(folder / "job.db")) as db:
        db.executescript((Path(__file__).parent / "format_1.sql").read_text())
    return store.job("batch_v1")


def version(store, job):
    return execute(store, job, "PRAGMA user_version")[0][0]


def assert_resumes(store, job):
    held = store.claim(job.id, "up", 2, "f1")
    [work] = held.take(10)
    assert (work.row, work.n, prompt_of(work)) == (2, 2, Tokens([1, 2, 3]))
    held.commit([answer(2)])
    assert held.finish().status == "completed"
    done, _, broken, twin = results(store, job)
    assert done["response"]["body"]["choices"][0]["message"]["content"] == "blue"
    assert (broken["error"]["line"], twin["custom_id"]) == (3, "twin")
    assert store.row(job.id, "done").payload.requests[0].sampling.stop == ("x",)
    assert (version(store, job), store.repair(job.id, Config())) == (2, None)


def test_a_job_of_format_version_1_resumes(store, job):
    assert (list(store.jobs()), version(store, job)) == ([job], 1)  # a status changes nothing
    assert_resumes(store, job)


def test_a_later_format_is_refused_and_left_alone(store, job):
    execute(store, job, "PRAGMA user_version = 3")
    for method in (store.job, store.retry):
        with pytest.raises(StoreError, match="format version 3; this release reads versions 1 to"):
            method(job.id)
    assert version(store, job) == 3


@pytest.mark.parametrize("statement", ["ALTER TABLE duplicates", "UPDATE results", "COMMIT"])
def test_a_kill_during_the_migration_leaves_format_1(store, job, statement):
    code = f"""
from jobs.store import migration
def until_killed(db, add_checksums=migration._add_checksums):
    db.execute("PRAGMA cache_size = 1")  # so that its pages reach the disk
    db.set_trace_callback(lambda sql: sql.startswith({statement!r}) and os.kill(os.getpid(), 9))
    add_checksums(db)
migration._add_checksums = until_killed
store.results(job.id)
"""
    assert in_a_process(store, job, code).returncode == -9
    assert (version(store, job), store.job(job.id)) == (1, job)
    assert_resumes(store, job)


def test_ctrl_c_during_the_migration_is_not_taken_for_damage(store, job, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(database, "pack", lambda of: interrupt() if len(of) > 1 else pack(of))
        store.claim(job.id, "up", 2)
    assert_resumes(store, job)


def test_an_input_that_changes_after_the_migration_is_not_read_as_rows(store, job):
    rows = jsonl([chat("done"), chat("unrun"), chat("cut", n=0), chat("twin")])
    (path := store.home / "jobs" / job.id / "input").write_bytes(rows)
    results(store, job)
    path.write_bytes(rows.replace(b"done", b"dome"))
    execute(store, job, "DROP TABLE duplicates")
    with pytest.raises(StoreError, match="the stored input"):
        store.retry(job.id)


def test_damage_after_the_migration_is_noticed(store, job):
    assert len(results(store, job)) == 2
    execute(store, job, "UPDATE rows SET custom_id = 'dome' WHERE row = 1")
    with pytest.raises(Damaged, match="batch_v1"):
        results(store, job)


def test_a_job_too_damaged_to_migrate_keeps_its_answers(store, job):
    folder = store.home / "jobs" / job.id
    rows = jsonl([chat("done"), chat("unrun"), chat("cut", n=0), chat("twin")])
    (folder / "input").write_bytes(rows)
    execute(store, job, "DROP TABLE twins")
    assert store.retry(job.id).totals.completed == 1
    assert results(store, job)[0]["response"]["body"]["choices"][0]["message"]["content"] == "blue"
