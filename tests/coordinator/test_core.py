"""The core's policies, one event at a time. The simulation covers their combinations."""

from collections import Counter, deque

import msgspec
import pytest

from coordinator import core as limits
from coordinator.core import Core
from coordinator.router import HEAD_START, SMALL_JOB
from coordinator.status import shortage, worker_statuses
from jobs.work import Work
from protocol import messages as m
from protocol.config import Config
from protocol.requests import Choice, Generation
from tests.coordinator.fake_worker import IDENTITY, hello, request


@pytest.fixture
def core():
    core = Core(Config(heartbeat_timeout=10, step_timeout=30), "model", epoch=1)
    core.tick(0)
    return core


def join(core, name, role, window=4, **changes):
    group = core.join(hello(name, role, **changes))
    core.handle(group, [m.Load(prefill_window=window, decode_window=window)])
    return group


def submit(core, rows, name="job", n=1, urgent=False, prefix=lambda row: 0):
    job = core.open_job(name, urgent)
    for row in rows:
        job.add(Work(row, [request(seed=row)], n, 10, prefix(row)))
    return job


def sent(core, group):
    core.dispatch()
    commands, group.outbox = group.outbox, []
    return commands


def rows_of(commands):
    return [command.request.sampling.seed for command in commands]


def held(command, tokens=1):
    choices = {choice: Generation([7]) for choice in command.choices}
    handoff = m.Handoff(
        ticket=b"t", prompt_ids=[1] * tokens, choices=choices, max_tokens=99, cached_tokens=0
    )
    return m.Held(command.attempt, handoff.seal())


def finished(command, index=0):
    choice = Choice(index=index, text="", finish_reason="stop", completion_tokens=1)
    return m.Finished(command.attempt, choice, 5, 0)


def test_held_tasks_wait_for_credit_and_are_released_after_the_pull(core):
    prefill, decode = join(core, "p", "prefill"), join(core, "d", "decode", window=1)
    submit(core, range(9))
    first = sent(core, prefill)
    assert rows_of(first) == [0, 1, 2, 3]
    core.handle(prefill, [held(command) for command in first[:3]])
    assert rows_of(sent(core, decode)) == [0]
    assert rows_of(sent(core, prefill)) == [4, 5, 6]

    late = join(core, "late", "decode")
    assert rows_of(sent(core, late)) == [1, 2]
    core.handle(decode, [m.Decoding(first[0].attempt)])
    assert sent(core, prefill) == [m.Release(first[0].attempt)]


def test_nothing_starts_until_both_stages_are_there_and_the_smallest_pool_caps_it(core):
    prefill = join(core, "p", "prefill")
    submit(core, [0])
    assert sent(core, prefill) == []
    assert shortage(core.cluster) == "waiting for a decode worker"
    join(core, "d", "decode", max_len=300)
    assert [command.max_len for command in sent(core, prefill)] == [300]


def test_a_task_too_long_for_every_decode_group_is_prefilled_again(core):
    prefill, decode = join(core, "p", "prefill"), join(core, "d", "decode")
    submit(core, [0])
    [first] = sent(core, prefill)
    core.handle(decode, [m.Draining()])
    small = join(core, "small", "decode", max_len=50)
    core.handle(prefill, [held(first)])
    abort, again = sent(core, prefill)
    assert (abort, again.max_len, small.outbox) == (m.Abort(first.attempt), 50, [])


def test_a_prompts_length_counts_towards_fitting_a_decode_group(core):
    prefill, decode = join(core, "p", "prefill"), join(core, "d", "decode", max_len=100)
    submit(core, [0, 1])
    fits, too_long = sent(core, prefill)
    core.handle(prefill, [held(fits, tokens=1), held(too_long, tokens=2)])
    assert rows_of(sent(core, decode)) == [0]


def test_preempted_choices_resume_singly_and_unstarted_ones_together_at_the_front(core):
    group = join(core, "g", "both", window=1)
    submit(core, range(2), n=4)
    [task] = sent(core, group)
    attempt = task.attempt
    checkpoints = [m.Checkpoint(attempt, 2, i, Generation([5 + i])) for i in range(2)]
    core.handle(group, [m.Decoding(attempt), *checkpoints, m.Preempted(attempt, [1, 2, 3])])
    core.handle(group, [m.Load(prefill_window=9, decode_window=9)])
    assert [(c.request.sampling.seed, c.choices, c.resume) for c in sent(core, group)] == [
        (0, [2], Generation([5, 6])),
        (0, [1, 3], None),
        (1, [0, 1, 2, 3], None),
    ]


def test_eviction_during_a_pull_aborts_it_and_its_late_answer_is_ignored(core):
    prefill, decode = join(core, "p", "prefill"), join(core, "d", "decode")
    job = submit(core, [0])
    [task] = sent(core, prefill)
    core.handle(prefill, [held(task)])
    sent(core, decode)
    core.handle(prefill, [m.Preempted(task.attempt, [0])])
    assert sent(core, decode) == [m.Abort(task.attempt)]
    core.handle(decode, [m.Decoding(task.attempt), finished(task)])
    assert job.answers == []
    assert sent(core, prefill)[-1].attempt > task.attempt


@pytest.mark.parametrize("tokens", [1, 500])
def test_held_kv_outlives_a_decode_group_that_dies_while_pulling(core, tokens):
    prefill, decode = join(core, "p", "prefill"), join(core, "d", "decode")
    submit(core, [0])
    core.handle(prefill, [held(*sent(core, prefill), tokens)])
    pulls = sent(core, decode)
    core.lose(decode, "killed")
    assert sent(core, join(core, "d", "decode")) == pulls
    assert prefill.outbox == []


def test_a_source_that_can_never_be_reached_fails_the_row_with_the_cause(core):
    prefill, decode = join(core, "p", "prefill"), join(core, "d", "decode")
    job = submit(core, [0])
    for _ in range(limits.FAILED_PULLS_TO_FAIL):
        core.handle(prefill, [held(sent(core, prefill)[-1])])
        core.handle(decode, [m.PullFailed(sent(core, decode)[-1].attempt, "no route")])
    assert job.answers[0].failure.message == "group d could not pull KV from group p: no route"


def test_a_small_job_gets_the_next_credits_and_an_urgent_one_needs_none(core):
    group = join(core, "g", "both")
    submit(core, range(100), "huge")
    first = sent(core, group)
    submit(core, [200, 201], "small")
    submit(core, [300], "urgent", urgent=True)
    [urgent] = sent(core, group)
    assert urgent.urgent
    core.handle(group, [m.Decoding(command.attempt) for command in [*first, urgent]])
    assert rows_of(sent(core, group)) == [200, 201, 4, 5]


def test_work_follows_free_kv(core):
    big, small = (join(core, str(kv), "both", 99, pages=kv) for kv in (300, 100))
    submit(core, range(400))
    first_rows = [[row for row in rows_of(sent(core, group)) if row < 40] for group in (big, small)]
    assert list(map(len, first_rows)) == [30, 10]


def test_the_tail_is_shared_although_one_window_could_take_it_all(core):
    first, second = join(core, "a", "both", window=99), join(core, "b", "both", window=0)
    submit(core, range(20))
    assert len(sent(core, first)) == 11
    core.handle(second, [m.Load(prefill_window=99, decode_window=99)])
    assert len(sent(core, second)) == 9


def test_a_prefix_stays_on_one_group_in_each_pool(core):
    prefills = [join(core, f"p{i}", "prefill") for i in range(2)]
    decodes = [join(core, f"d{i}", "decode", window=99) for i in range(2)]
    submit(core, range(48), prefix=lambda row: 1 + row // 12)
    places = set()
    for _ in range(6):
        for group in prefills:
            commands = sent(core, group)
            places |= {(row // 12, group.id) for row in rows_of(commands)}
            core.handle(group, map(held, commands))
    assert Counter(prefix for prefix, _ in places) == dict.fromkeys(range(4), 1)
    for group in decodes:
        prefixes = Counter(row // 12 for row in rows_of(sent(core, group)))
        assert sum(count for _, count in prefixes.most_common(2)) >= 20


def test_a_single_prefix_leaves_no_group_idle(core):
    groups = [join(core, str(i), "both") for i in range(3)]
    submit(core, range(30), prefix=lambda row: 1)
    assert [len(sent(core, group)) for group in groups] == [4, 4, 4]


def test_rows_and_bytes_in_flight_are_bounded(core):
    job = submit(core, range(limits.QUEUED_ROWS + 1))
    assert core.room(job) == (0, 0)
    other = core.open_job("large rows")
    assert core.room(other) == (limits.QUEUED_ROWS // 2 + 1, limits.QUEUED_BYTES // 2)
    other.add(Work(0, [request(0)], 1, limits.QUEUED_BYTES))
    assert core.room(other) == (0, 0)


@pytest.mark.parametrize(("groups", "rows"), [(64, 16), (512, 128)])
def test_the_bound_on_bytes_in_flight_grows_with_a_large_cluster(core, groups, rows):
    for number in range(groups):
        join(core, f"g{number}", "both")
    job = core.open_job("job")
    while core.room(job)[0]:
        job.add(Work(job.rows, [request(0)], 1, 8 << 20))
        core.dispatch()
    assert job.running == rows


def test_a_draining_group_finishes_its_tasks_and_gets_no_more(core):
    group = join(core, "g", "both", window=1)
    submit(core, range(5))
    [task] = sent(core, group)
    core.handle(group, [m.Draining(), m.Decoding(task.attempt)])
    assert (sent(core, group), group.farewell) == ([], None)
    core.handle(group, [finished(task)])
    core.dispatch()
    assert (group.farewell, worker_statuses(core.cluster)) == (m.Dismiss(), [])


@pytest.mark.parametrize(
    "change", [{"model": "other"}, {"dtype": "float16"}, {"plugins": ("a:b",)}]
)
def test_a_group_with_another_identity_is_refused(core, change):
    stranger = hello("x", "decode", identity=msgspec.structs.replace(IDENTITY, **change))
    assert bool(core.cluster.refusal(stranger)) == ("model" in change)
    join(core, "p", "prefill")
    assert IDENTITY.mismatch(stranger.identity) in core.cluster.refusal(stranger)


def test_silent_and_stuck_groups_die_and_are_shown_with_their_pids(core):
    join(core, "silent", "both", pids=(11, 12))
    stuck, slow, idle = (join(core, name, "both") for name in ("stuck", "slow", "idle"))
    died = {}
    for second in range(1, 60):
        for group, steps, busy in [(stuck, 1, True), (slow, second // 20, True), (idle, 1, False)]:
            core.handle(group, [m.Load(steps=steps, busy=busy)])
        core.tick(second)
        died = dict.fromkeys(core.cluster.dead, second) | died
    assert died == {"silent": 11, "stuck": 31}
    [silent] = [status for status in worker_statuses(core.cluster) if status.id == "silent"]
    assert (silent.state, silent.pids) == ("dead", (11, 12))


def test_a_stall_of_the_coordinator_kills_nobody(core):
    group = join(core, "g", "both")
    core.tick(3600)
    assert group.farewell is None


def run_to_the_end(core, job, rows, crashes):
    """One colocated group, which dies if `crashes(rows)`. Returns the rows of each of its turns."""
    turns, group = [], join(core, "g", "both", window=2000)
    while len(job.answers) < rows:
        commands = sent(core, group)
        turns.append(rows_of(commands))
        assert len(turns) < 200
        if crashes(turns[-1]):
            core.lose(group, "crashed")
            group = join(core, "g", "both", window=2000)
        else:
            core.handle(group, map(finished, commands))
    return turns


def test_a_crashing_row_is_found_among_thousands_and_fails_only_alone(core):
    job = submit(core, range(3000))
    turns = run_to_the_end(core, job, 3000, lambda rows: 1234 in rows)
    failures = {answer.row: answer.failure.code for answer in job.answers if answer.failure}
    assert failures == {1234: "worker_crashed"}
    crashes = [rows for rows in turns if 1234 in rows]
    assert crashes[-2:] == [[1234], [1234]]
    assert len(crashes) <= 8


@pytest.mark.parametrize("kills", [1, 2, 5])
def test_repeated_kills_neither_fail_rows_nor_run_them_one_by_one(core, kills):
    job = submit(core, range(3000))
    left = iter(range(kills))
    turns = run_to_the_end(core, job, 3000, lambda rows: next(left, None) is not None)
    assert not any(answer.failure for answer in job.answers)
    assert len(turns) < 10 * kills


def test_a_lone_row_that_gains_tokens_survives_any_number_of_kills(core):
    job = submit(core, [0])
    for kill in range(20):
        group = join(core, "g", "both")
        [task] = sent(core, group)
        assert task.resume == (Generation(list(range(kill))) if kill else None)
        checkpoint = m.Checkpoint(task.attempt, 0, kill, Generation([kill]))
        core.handle(group, [m.Decoding(task.attempt), checkpoint])
        core.lose(group, "killed")
    assert job.answers == []
    assert job.generated == 20


def roles(core):
    return [status.role for status in worker_statuses(core.cluster)]


def test_a_lone_flexible_group_runs_both_stages(core):
    group = join(core, "f", "flexible")
    submit(core, [0])
    assert [command.keep for command in sent(core, group)] == [True]
    assert roles(core) == ["both"]


def test_flexible_groups_follow_the_work(core):
    groups = [join(core, f"f{i}", "flexible", window=1) for i in range(4)]
    assert roles(core) == ["decode", "prefill", "decode", "prefill"]
    submit(core, range(100))
    for _ in range(9):  # decode takes nothing, so held tasks pile up
        for group in groups[1::2]:
            core.handle(group, map(held, sent(core, group)))
    core.tick(0.1)
    assert roles(core).count("prefill") == 1

    core.close_job(core.jobs["job"])
    submit(core, range(100))
    for second in range(1, 9):  # now the decode pool spends its time on prompts
        for group in groups:
            core.handle(group, [m.Load(prefill_tokens=1000 * second, generated_tokens=second)])
        core.tick(second)
    assert roles(core).count("prefill") == 3


def test_apply_gathers_answers_by_pool_group_and_rank_and_survives_a_death(core):
    decode, prefill = join(core, "a", "decode", pids=(1, 2)), join(core, "b", "prefill")
    core.calls.start("all", "f", None, [decode, prefill])
    core.calls.start("some", "f", "prefill", [decode, prefill])
    assert decode.outbox == [m.Apply("all", "f")]
    core.handle(prefill, [m.Applied(call, [m.RankAnswer(0, 42)]) for call in ("all", "some")])
    answer = {"pool": "prefill", "group": "b", "rank": 0, "result": 42, "error": None}
    assert core.calls.take_finished() == {"some": [answer]}
    core.lose(decode, "killed")
    first, *lost = core.calls.take_finished()["all"]
    assert first == answer
    assert [(a["rank"], "killed" in a["error"]) for a in lost] == [(0, True), (1, True)]


def test_a_group_that_joins_after_an_apply_is_told_which_kv_is_stale(core):
    prefill, decode = join(core, "p", "prefill"), join(core, "d", "decode")
    submit(core, [0])
    [task] = sent(core, prefill)
    core.handle(prefill, [held(task)])
    core.apply("call", "edit", "prefill")
    core.lose(decode, "messages from it were lost", died=False)
    forget, pull = sent(core, join(core, "d", "decode"))
    assert (forget, pull.attempt) == (m.Forget(task.attempt), task.attempt)


@pytest.mark.parametrize(("rows", "n"), [(2000, 1), (2, 128)])
def test_a_few_rows_pass_a_large_job_s_queue_in_both_stages(core, rows, n):
    prefill, decode = join(core, "p", "prefill", window=rows), join(core, "d", "decode", window=1)
    submit(core, range(3 * rows), "large", n=n)
    large = sent(core, prefill)
    assert len(large) == rows and not any(command.urgent for command in large)
    core.handle(prefill, [held(large[0])])
    assert rows_of(sent(core, prefill)) == [rows]
    assert rows_of(sent(core, decode)) == [0]

    submit(core, range(5), "small", prefix=lambda row: 1)
    small = sent(core, prefill)
    assert [command.urgent for command in small] == [True] * 5
    core.handle(prefill, map(held, [large[1], *small]))
    assert [(c.attempt, c.urgent) for c in sent(core, decode)] == [(c.attempt, True) for c in small]


def test_a_head_start_is_bounded(core):
    group = join(core, "g", "both", window=100)
    submit(core, range(1000), "first")
    sent(core, group)
    submit(core, range(SMALL_JOB), "second")
    assert len(sent(core, group)) == HEAD_START
    assert sent(core, group) == []


def test_a_large_job_does_not_starve_an_earlier_one_of_prefill(core):
    """The group finishes a row at a time, and puts urgent ones first as a worker does."""
    group = join(core, "g", "both", window=100)
    first = submit(core, range(2000), "first")
    queue = deque(sent(core, group))
    second = submit(core, range(2000), "second")
    for _ in range(1000):
        for command in sent(core, group):
            (queue.appendleft if command.urgent else queue.append)(command)
        core.handle(group, [finished(queue.popleft())])
    assert min(len(first.answers), len(second.answers)) > 400


@pytest.mark.parametrize("crash_seconds", [0, 20])
def test_a_job_of_crashing_rows_leaves_the_only_group_to_others_most_of_the_time(
    core, crash_seconds
):
    """An ordinary row takes a second, and a restart ten."""
    bad, good = submit(core, range(100), "bad"), submit(core, range(1000, 9000), "good")
    group, now, served = join(core, "g", "both"), 0, 0
    while now < 1500:
        commands = sent(core, group)
        if crashes := any(row < 100 for row in rows_of(commands)):
            for second in range(crash_seconds + 10):
                if second == crash_seconds:
                    core.lose(group, "crashed")
                core.handle(group, [m.Load()])
                core.tick(now := now + 1)
            group = join(core, "g", "both")
        else:
            core.handle(group, map(finished, commands))
            core.tick(now := now + 1)
        served += bool(commands) and not crashes
    assert served > 0.65 * now
    assert not any(answer.failure for answer in good.answers)
    assert {answer.failure.code for answer in bad.answers} == {"worker_crashed"}

    core.close_job(good)  # with nobody to yield to, it does not rest
    assert sent(core, group)
