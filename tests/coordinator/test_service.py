import json
import os
import resource
import signal
import sqlite3
import sys
import time
from contextlib import closing

import msgspec
import psutil
import pytest
from msgspec.structs import replace

from coordinator import service
from jobs.progress import ApplyCall
from jobs.store.claim import Claim
from protocol import messages as m
from protocol.identity import precision
from protocol.requests import Request, Sampling, Tokens
from tests.cluster import wait_for
from tests.coordinator.fake_worker import NAN
from tests.jobs.samples import answer


def stalled_job(rig, rows=60):
    """A job whose first rows are in a worker that does not step until it is told to."""
    worker = rig.worker(running=False)
    job = rig.submit(rows)
    wait_for(lambda: worker.received(m.Prefill), "the first tasks")
    return job, worker


def test_jobs_run_through_two_pools_and_another_owners_job_is_left_alone(rig):
    early, foreign = rig.submit(100), rig.submit(1, owner="run-x")
    rig.coordinator()
    assert rig.wait_for_note(early, "waiting") == "waiting for workers"
    rig.worker("p", "prefill")
    rig.worker("d", "decode")
    late = rig.submit(20, urgent=True)
    rig.check(early, 100)
    rig.check(late, 20)
    assert rig.store.job(early).totals.kv_bytes > 0
    assert rig.store.job(foreign).epoch == 0
    wait_for(lambda: rig.progress.job(early) is None, "the job's key to go")


def test_a_half_answered_job_does_not_go_on_in_another_precision(rig):
    job = rig.submit(2)
    with closing(rig.store.claim(job, "up", 0, precision=precision(rig.config))) as claim:
        claim.commit([answer(1)])
    rig.configure(kv_dtype="fp8")
    rig.coordinator()
    assert "and kv_dtype fp8; submit it again" in rig.wait_for_end(job).error


def test_a_reproducible_cluster_fails_a_job_that_was_submitted_without_the_flag(rig):
    unseeded = rig.submit(2)
    rig.configure(reproducible=True)
    seeded = rig.submit(2)
    rig.coordinator()
    assert "was submitted without --reproducible" in rig.wait_for_end(unseeded).error
    assert rig.wait_for_note(seeded, "waiting") == "waiting for workers"


def test_a_job_whose_rows_all_have_nan_fails_early_but_a_retry_runs_them_all(rig, monkeypatch):
    monkeypatch.setattr("coordinator.feed.COMMIT_SECONDS", 0)
    rig.coordinator()
    rig.worker()
    few, job = rig.submit(3, prompt=[NAN]), rig.submit(600, prompt=[NAN])
    assert rig.wait_for_end(few).status == "completed"
    ended = rig.wait_for_end(job)
    assert ended.status == "failed" and "non_finite_logits" in ended.error
    assert ended.totals.failed < 600
    rig.store.retry(job)
    rig.progress.announce(job)
    assert rig.wait_for_end(job).totals.failed == 600


def test_jobs_beyond_the_open_ones_wait_for_a_place(rig, monkeypatch):
    monkeypatch.setattr(service, "MAX_OPEN_JOBS", 1)
    rig.coordinator()
    first, worker = stalled_job(rig, 5)
    second = rig.submit(5)
    rig.wait_for_note(second, "waiting: 1 jobs are running")
    worker.running.set()
    rig.check(first, 5)
    rig.check(second, 5)


def test_cancel_frees_the_workers_and_retry_runs_the_rest(rig):
    rig.coordinator()
    job, worker = stalled_job(rig)
    wait_for(lambda: (p := rig.progress.job(job)) and (p.prefilling, p.queued) == (32, 28))
    rig.store.cancel(job)
    assert rig.wait_for_end(job).status == "cancelled"
    wait_for(lambda: worker.worker.empty, "the aborts")
    worker.running.set()
    rig.store.retry(job)
    rig.progress.announce(job)
    rig.check(job, 60)


def test_deleting_a_running_job_frees_the_workers(rig):
    rig.coordinator()
    job, worker = stalled_job(rig)
    rig.store.delete(job)
    wait_for(lambda: worker.worker.empty and rig.progress.job(job) is None, "the aborts")


def test_a_worker_that_vanishes_is_shown_dead_and_its_rows_move(rig):
    rig.coordinator()
    job, worker = stalled_job(rig)
    worker.close()
    del rig.peers["g"]
    rig.worker("other")
    rig.check(job, 60)
    wait_for(lambda: rig.states() == {"g": "dead", "other": "ready"}, "the states")


def test_a_replaced_worker_is_dismissed_when_it_comes_back(rig):
    rig.coordinator()
    job, old = stalled_job(rig)
    new = rig.worker()
    rig.check(job, 60)
    [dismissal, *_] = wait_for(lambda: old.received(m.Dismiss), "the dismissal")
    assert dismissal.refusal == "another process has taken the place of group g"
    assert not new.received(m.Reset)


def test_work_goes_on_without_redis_and_an_empty_one_fills_up(rig):
    rig.coordinator()
    job, worker = stalled_job(rig)
    rig.kill_redis()
    worker.running.set()
    rig.check(job, 60)
    unannounced = rig.submit(5)
    rig.start_redis()
    rig.check(unannounced, 5)
    wait_for(lambda: rig.states() == {"g": "ready"}, "the worker's status")
    assert not worker.received(m.Reset)


def test_a_second_coordinator_waits_and_takes_over_after_a_kill(rig):
    first = rig.coordinator_process()
    job, worker = stalled_job(rig)
    rig.coordinator()
    worker.running.set()
    rig.check(job, 60)
    assert rig.store.job(job).epoch == 1

    worker.running.clear()
    job = rig.submit(60)
    wait_for(lambda: not worker.worker.empty, "the second job")
    first.kill()
    worker.running.set()
    rig.check(job, 60)
    assert rig.store.job(job).epoch == 2


def test_a_waiting_coordinator_does_not_take_over_because_redis_restarted(rig, caplog):
    caplog.set_level("INFO")
    first = rig.coordinator_process()
    job, worker = stalled_job(rig)
    rig.coordinator()
    wait_for(lambda: "waiting for the lease" in caplog.text, "the second coordinator")
    rig.kill_redis()
    wait_for(lambda: "Redis cannot be used" in caplog.text, "it to miss Redis")
    os.kill(first.pid, signal.SIGSTOP)  # so that the second would be the first to ask
    rig.start_redis()
    time.sleep(0.3)
    os.kill(first.pid, signal.SIGCONT)
    wait_for(rig.states, "the lease's holder to publish")
    worker.running.set()
    rig.check(job, 60)
    assert rig.store.job(job).epoch == 1 and not worker.received(m.Reset)


def test_a_deposed_coordinator_writes_nothing_when_it_wakes(rig):
    first = rig.coordinator_process()
    job, worker = stalled_job(rig)
    os.kill(first.pid, signal.SIGSTOP)
    worker.running.set()  # its answers pile up in the stopped coordinator's socket
    rig.configure(coordinator_url=f"ipc://{rig.folder}/second")
    rig.coordinator()
    wait_for(lambda: rig.store.job(job).epoch == 2 and worker.worker.empty, "the takeover")
    os.kill(first.pid, signal.SIGCONT)
    wait_for(lambda: not listens(first, rig.folder / "control"), "it to stand down")
    assert rig.store.job(job).totals.done == 0
    rig.worker("second")
    rig.check(job, 60)


def listens(process, path):
    return any(
        link.laddr == str(path) for link in psutil.Process(process.pid).net_connections("unix")
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_pauses_the_job_and_says_why(rig):
    process = rig.coordinator_process()
    job, worker = stalled_job(rig)
    before = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, before[1]))
    worker.running.set()
    assert "disk is full" in rig.wait_for_note(job, "paused: ")
    assert rig.store.job(job).totals.done == 0
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, before)
    rig.check(job, 60)
    assert len(worker.received(m.Prefill)) == 60


def test_apply_reaches_the_pool_that_it_names(rig):
    rig.coordinator()
    rig.worker("p", "prefill")
    rig.worker("d", "decode")
    wait_for(lambda: len(rig.states()) == 2, "the workers")
    answers = json.loads(rig.progress.ask(ApplyCall("call", "stats", "decode"), 60))
    assert answers == [
        {"pool": "decode", "group": "d", "rank": 0, "result": "stats", "error": None}
    ]


def test_a_row_that_cannot_be_encoded_fails_alone(rig, monkeypatch):
    take = Claim.take

    def take_with_a_bad_row(claim, *bounds):
        bad = [Request(Tokens([1 << 70]), Sampling())]
        return [replace(w, requests=bad) if w.row == 2 else w for w in take(claim, *bounds)]

    monkeypatch.setattr(Claim, "take", take_with_a_bad_row)
    rig.coordinator()
    rig.worker()
    totals = rig.wait_for_end(rig.submit(5)).totals
    assert (totals.completed, totals.errors) == (4, {"invalid_value": 1})


def stored(*requests, n=1):
    return msgspec.msgpack.encode([requests, n])


SOUND = Request(Tokens([0]), Sampling(max_tokens=6))
CHAT_KEYED_BY_A_MAP = b"\x82\xa4type\xa4Chat\xa8messages\x91\x81\xa1a\x81\x80\x01"
DAMAGED = {
    "wrong type": stored([Tokens(["0"]), {}]),
    "second prompt": stored(SOUND, None),
    "not UTF-8": stored([msgspec.Raw(b"\x82\xa4type\xa4Text\xa4text\xa1\xff"), {}]),
    "map as a key": stored([msgspec.Raw(CHAT_KEYED_BY_A_MAP), {}]),
    "cut off": stored(SOUND)[:-5],
    "not a blob": "text",
    "no requests": stored(),
    "no choices": stored(SOUND, n=0),
    "too many choices": stored(SOUND, n=4097),
}


@pytest.mark.parametrize("task", DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_stored_request_fails_alone(rig, task):
    job = rig.submit(5)
    with closing(sqlite3.connect(rig.store.home / "jobs" / job / "job.db")) as db, db:
        db.execute("UPDATE rows SET payload = ? WHERE row IN (2, 5)", (task,))
    rig.coordinator()
    workers = rig.worker("p", "prefill"), rig.worker("d", "decode")
    totals = rig.wait_for_end(job).totals
    assert (totals.completed, totals.errors) == (3, {"server_error": 2})
    assert "the row's data is damaged" in totals.first_errors["server_error"]
    assert not any(worker.received(m.Reset) for worker in workers)
    wait_for(lambda: all(worker.worker.empty for worker in workers), "empty workers")


@pytest.mark.parametrize("damage", ["DELETE FROM plan WHERE row = 2", "DROP TABLE plan"])
def test_a_damaged_plan_fails_its_job_alone_until_a_retry(rig, damage):
    job, other = rig.submit(5), rig.submit(5)
    with closing(sqlite3.connect(rig.store.home / "jobs" / job / "job.db")) as db, db:
        db.execute(damage)
    rig.coordinator()
    rig.worker()
    assert f"job {job} is damaged" in rig.wait_for_end(job).error
    rig.check(other, 5)
    rig.progress.announce(rig.store.retry(job).id)
    rig.check(job, 5)


def test_an_answer_that_cannot_be_decoded_fails_its_row_alone(rig, monkeypatch):
    def spoil(event):
        if isinstance(event, m.Finished) and event.attempt == worker.received(m.Prefill)[0].attempt:
            return replace(event, prompt_tokens=None)
        return event

    rig.coordinator()
    worker = rig.worker()
    send = worker.link.send
    monkeypatch.setattr(worker.link, "send", lambda events: send(list(map(spoil, events))))
    totals = rig.wait_for_end(rig.submit(5)).totals
    assert (totals.completed, totals.errors) == (4, {"server_error": 1})
    assert not worker.received(m.Reset)
