"""Each kind of process is killed while one job has rows in every state."""

import os
import resource
import signal
import time
from collections import deque
from contextlib import contextmanager, suppress

import pytest

from tests.chaos.rows import MIXED, prompts_computed, row
from tests.cluster import flags

OPTIONS = flags(
    prefill=1,
    decode=1,
    decode_tp=2,
    kv_cache_tokens=8192,
    max_sequences=8,
    prefill_chunk=16,
    heartbeat_timeout=4,
)
ROLES = ("prefill", "decode")


@contextmanager
def commits_held_back(rig):
    """A row is finished but not committed for a moment only, unless the commit cannot write."""
    pid = rig.process.service("coordinator").pid
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)


def feed_decode(rig, states):
    """Lets prefill run only a little ahead, so that rows stay queued until the last kill."""
    if states["held"] < 4:
        rig.gates.allow("prefill", 1)


def commit_more(rig, job, before):
    def more():
        feed_decode(rig, rig.states(job))
        return rig.done(job) > before

    rig.until(more, "more rows", decode=4)


def fill_every_state(rig, job):
    """Returns with rows in every state, commits paused, and both groups stuck inside a step."""
    readings = deque(maxlen=8)  # `status` lags by a quarter of a second

    def frozen():
        states, note = rig.states(job), rig.client.status(job)["progress"]["note"]
        stuck = [rig.is_mid_step(f"{role}-0") and not rig.gates.steps_left(role) for role in ROLES]
        assert states["queued"], "the job is too short"
        feed_decode(rig, states)
        if not (states["decoding"] and states["uncommitted"] and rig.is_mid_step("prefill-0")):
            rig.gates.allow("decode", 4)
        readings.append(all([*states.values(), *stuck, "paused" in (note or "")]) and states)
        return readings[0] and readings.count(states) == readings.maxlen

    rig.until(frozen, "rows in every state")


def kill(rig, victim, rank):
    if rank is None:
        rig.process.service(victim).kill()
        rig.process.wait_to_say(f"restarting {victim}, which was killed by SIGKILL")
    else:
        pids = rig.pids(victim)
        os.kill(pids[rank], signal.SIGKILL)
        rig.wait_for_restart(victim, pids)


@pytest.mark.parametrize("first", [[], pytest.param([("decode-0", 0)], marks=pytest.mark.slow)])
def test_each_kind_of_process_is_killed_with_rows_in_every_state(rig, first):
    victims = [*first, ("api", None), ("prefill-0", 0), ("coordinator", None)]
    victims += [("decode-0", 1), ("redis", None)]
    (rig.folder / "prompts.log").unlink(missing_ok=True)
    rig.gates.close(*ROLES)
    job = rig.client.submit(MIXED)
    counted, history = [], []
    for victim, rank in victims:
        commit_more(rig, job, len(counted))
        with commits_held_back(rig):
            fill_every_state(rig, job)
            counted = list(rig.client.results(job))
            assert len(counted) == rig.done(job)
            history.append((victim, counted, len(prompts_computed(rig.folder))))
            assert all(rig.states(job).values()), (victim, rig.states(job))
            kill(rig, victim, rank)

    output, computed = rig.finish(job, MIXED), prompts_computed(rig.folder)
    assert len(computed) > len(set(computed)) == len(MIXED)  # the log does show repeats
    for victim, counted, moment in history:
        assert [row for row in counted if row not in output] == [], victim
        assert not {row["custom_id"] for row in counted} & set(computed[moment:]), victim
    assert rig.client.status(job)["request_counts"] == {"total": 120, "completed": 120, "failed": 0}


def test_a_finished_row_is_out_of_a_crashs_reach_within_two_seconds(rig):
    """The other row keeps the job open, and nothing else happens that might prompt a commit."""
    rig.gates.close("decode")
    (rig.folder / "prompts.log").write_text("")
    job = rig.client.submit([row("endless", 200, 8), row("ends in prefill", 201, 1)])
    rig.until(lambda: len(prompts_computed(rig.folder)) == 2, "both prompts")
    deadline = time.monotonic() + 2
    while (asked := time.monotonic()) and not rig.done(job):
        assert asked < deadline
        time.sleep(0.05)
    assert rig.client.status(job)["status"] == "in_progress"
    (rig.folder / "prompts.log").unlink()  # other tests expect only MIXED rows there


@pytest.mark.slow
def test_a_stopped_rank_restarts_its_group(rig):
    rows = MIXED[:12]
    rig.gates.close("decode")
    job = rig.client.submit(rows)
    rig.until(lambda: rig.is_mid_step("decode-0"), "a decode step")
    pids = rig.pids("decode-0")
    os.kill(pids[1], signal.SIGSTOP)
    rig.gates.open_all()
    rig.wait_for_restart("decode-0", pids)
    assert "restarting decode-0, which stopped responding" in rig.process.stderr
    rig.finish(job, rows)
