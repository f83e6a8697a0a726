"""A job fails early if its model is broken, and not if only its first rows are."""

from collections import Counter
from contextlib import closing

import msgspec
import pytest

from coordinator.core import Core
from coordinator.feed import Feed
from jobs.store import JobStore
from protocol import messages as m
from protocol.config import Config
from protocol.errors import NON_FINITE_LOGITS, WORKER_CRASHED, Failure
from protocol.requests import Request
from tests.coordinator.test_core import finished, join, sent
from tests.jobs.samples import chat, claim, submit

CODES = [WORKER_CRASHED, NON_FINITE_LOGITS]


def rows(texts):
    return [chat(str(n), text, temperature=0, max_tokens=8) for n, text in enumerate(texts)]


def run(store, job, code, window=8, slow_until=0, watch=lambda now, feed: None):
    """On one group, where a row that says "poison" has the fault, and one that says "slow" ends
    no sooner than `slow_until`. Gives the job and the deaths."""
    core, deaths, answered = Core(Config(), "model", 1), 0, Counter()
    tasks = {}
    core.tick(0)
    with closing(Feed(claim(store, job), core, 0.0)) as feed:
        group = join(core, "g", "both", window)
        for now in range(1, 10_000):
            feed.pump(now)
            if feed.finished:
                break
            watch(now, feed)
            tasks |= {x.attempt: x for x in sent(core, group) if isinstance(x, m.Prefill)}
            tasks = {attempt: task for attempt, task in tasks.items() if attempt in group.tasks}
            texts = {
                attempt: str(msgspec.msgpack.decode(task.request, type=Request).prompt)
                for attempt, task in tasks.items()
            }
            bad = [attempt for attempt, text in texts.items() if "poison" in text]
            if bad and code == WORKER_CRASHED:
                core.lose(group, "it crashed")
                group, deaths = join(core, "g", "both", window), deaths + 1
                continue
            core.handle(group, [m.Failed(x, Failure(code, "the logits hold NaN")) for x in bad])
            for attempt, text in texts.items():
                if attempt not in bad and (now >= slow_until or "slow" not in text):
                    core.handle(group, [finished(tasks[attempt])])
                    answered[text] += 1
    assert set(answered.values()) <= {1}, "a row was computed twice"
    return store.job(job.id), deaths


@pytest.fixture
def store(tmp_path):
    return JobStore(tmp_path / "home")


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("window", [8, 128])
def test_long_bad_rows_at_the_head_of_the_plan_do_not_fail_the_job(store, code, window):
    long = [f"{n} poison {'x' * 20_000}" for n in range(200)]
    job, _ = run(store, submit(store, rows([*map(str, range(1000)), *long])), code, window)
    assert (job.status, job.totals.completed, job.totals.errors) == ("completed", 1000, {code: 200})


@pytest.mark.parametrize("code", CODES)
def test_the_copies_of_one_bad_row_do_not_fail_the_job(store, code):
    texts = ["poison " * 1000] * 40 + [*map(str, range(100))]
    job, _ = run(store, submit(store, rows(texts)), code, window=1)
    assert (job.status, job.totals.completed, job.totals.errors) == ("completed", 100, {code: 40})


@pytest.mark.parametrize(("count", "status"), [(31, "completed"), (32, "failed")])
@pytest.mark.parametrize("code", CODES)
def test_it_takes_32_bad_rows_to_fail_a_job(store, code, count, status):
    job, _ = run(store, submit(store, rows(f"poison {n}" for n in range(count))), code)
    assert (job.status, job.totals.errors) == (status, {code: count})


def test_each_retry_of_a_job_that_only_crashes_tries_twice_as_many_rows(store):
    job = submit(store, rows(f"poison {n}" for n in range(200)))
    for least in (32, 64, 128):
        job, deaths = run(store, job, WORKER_CRASHED)
        tried = job.totals.failed
        assert job.status == "failed" and least < tried <= least + 8  # with the sample
        assert job.error.startswith(f"all {tried} rows that ran crashed a worker; the first: this")
        assert deaths < 3 * tried
        store.retry(job.id)
    job, _ = run(store, job, WORKER_CRASHED)
    assert (job.status, job.totals.failed) == ("completed", 200)


def test_slow_good_rows_ahead_of_many_quick_bad_ones_are_answered(store):
    texts = [*(f"slow {n} {'x' * 5000}" for n in range(3)), *(f"poison {n}" for n in range(60))]
    job, _ = run(store, submit(store, rows(texts)), NON_FINITE_LOGITS, 128, slow_until=20)
    assert (job.status, job.totals.completed, job.totals.failed) == ("completed", 3, 60)


def test_the_job_goes_on_at_the_samples_first_answer(store):
    bad = [f"poison {n} {'x' * 20_000}" for n in range(32)]
    job = submit(store, rows([*bad, f"slow {'x' * 5000}", *map(str, range(300))]))
    done = {}

    def watch(now, feed):
        done[now] = store.job(job.id).totals.completed

    ended, _ = run(store, job, NON_FINITE_LOGITS, slow_until=200, watch=watch)
    assert (done[199], ended.totals.completed) == (300, 301)


def test_the_sample_does_not_end_a_jobs_rest():
    core = Core(Config(), "model", 1)
    core.tick(0)
    job = core.open_job("job")
    core._rests.crashed(job)
    job = core.reopen_job(job)
    core.cluster.now += 10
    join(core, "g", "both")
    assert (job.crashes, job.rests_until) == (1, 40)


def test_a_cancel_comes_before_the_failure(store):
    job = submit(store, rows("ab"))
    with closing(claim(store, job)) as held:
        store.cancel(job.id)
        held.fail("its model is broken")
        assert held.finish().status == "cancelled"
