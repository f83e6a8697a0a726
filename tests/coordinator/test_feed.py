"""Large groups of answers, which are committed on a thread."""

import resource
import threading
from contextlib import closing, contextmanager

import pytest

from coordinator import feed as feeds
from coordinator.core import Core
from jobs.records import Deposed
from jobs.store import JobStore, database
from protocol.config import Config
from tests.jobs.samples import answer, chat, claim, results, submit


class Bench:
    """A job of six rows, of which two make a large group. Its commits wait for `disk`."""

    def __init__(self, home):
        self.store = JobStore(home)
        self.job = submit(self.store, [chat(name) for name in "abcdef"])
        self.claim = claim(self.store, self.job)
        self.feed = feeds.Feed(self.claim, Core(Config(), "", 1), 0.0)
        self.disk = threading.Event()

    def answer(self, *rows, now, text="x"):
        self.feed.job.answers += [answer(row, text) for row in rows]
        self.feed.pump(now)

    def let_commit_end(self):
        self.disk.set()
        self.claim._thread.submit(int).result()

    def done(self):
        """By the store's count, and by the coordinator's."""
        return self.store.job(self.job.id).totals.done, self.claim.job.totals.done


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench, editing = Bench(tmp_path / "home"), database.editing

    @contextmanager
    def held_back(db):
        with editing(db) as job:
            yield job
            if threading.current_thread() is not threading.main_thread():
                bench.disk.wait()

    monkeypatch.setattr(feeds, "_THREAD_ROWS", 2)
    monkeypatch.setattr(database, "editing", held_back)
    with closing(bench.feed):
        yield bench
        bench.disk.set()


def test_rows_are_taken_during_a_commit_whose_answers_count_only_after_it(bench):
    bench.answer(1, 2, now=1)
    assert bench.feed.job.rows == 6  # the open transaction has results for two of them
    bench.answer(3, now=2)
    assert bench.done() == (0, 0) and len(bench.feed.job.answers) == 3
    bench.let_commit_end()
    assert bench.done() == (2, 0)
    bench.feed.pump(3)
    assert bench.done() == (3, 3) and not bench.feed.job.answers


def test_a_commit_that_meets_a_full_disk_pauses_the_job_and_loses_nothing(bench):
    bench.answer(1, 2, now=1, text="x" * (1 << 20))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 18, usual[1]))
    try:
        bench.let_commit_end()
        notes = [bench.feed.pump(now) or bench.feed.progress(now, None).note for now in (2, 4)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert all("if the disk is full" in note for note in notes) and bench.done() == (0, 0)
    bench.answer(3, now=6)
    assert bench.done() == (3, 3) and bench.feed.progress(6, None).note is None


def test_a_cancel_keeps_the_answers_of_a_commit_and_those_behind_it(bench):
    bench.answer(1, 2, now=1)
    bench.let_commit_end()
    bench.store.cancel(bench.job.id)
    bench.answer(3, 4, now=2)
    bench.feed.commit()
    bench.feed.pump(3)
    assert bench.store.job(bench.job.id).status == "cancelled"
    assert len(results(bench.store, bench.job)) == 4


def test_a_deposed_coordinator_begins_no_commit(bench):
    claim(bench.store, bench.job).close()
    with pytest.raises(Deposed):
        bench.answer(1, 2, now=1)
    assert bench.done() == (0, 0)
