"""Which of an earlier job's answers a job takes, and for which rows."""

import random
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from jobs.explain import explain
from jobs.records import Damaged
from jobs.store import JobStore
from jobs.work import Answer
from protocol.config import Config
from protocol.errors import Failure
from protocol.requests import Request
from tests.jobs.samples import answer, chat, claim, results, submit
from tests.jobs.store.test_damage import execute
from tests.jobs.store.test_store import in_a_process

CONTEXT = 100


def finish(store, job, length=lambda request: 2):
    """Each answer names the job and the row that computed it. Returns those rows."""
    if store.job(job.id).finished:
        return []
    with closing(claim(store, job)) as held:
        works, answers = held.take(10_000), []
        for work in works:
            request = msgspec.msgpack.decode(work.requests[0], type=Request)
            tokens = min(length(request), request.sampling.max_tokens or 10**6)
            reason = "stop" if tokens == length(request) else "length"
            text = f"{job.id} {work.row}"
            answers.append(answer(work.row, text, completion_tokens=tokens, finish_reason=reason))
        held.commit(answers)
        held.finish()
    return sorted(work.row for work in works)


def finished(store, rows, *earlier, **options):
    """The job, and the rows that it had to compute."""
    job = submit(store, rows)
    for other in earlier:
        store.reuse(job.id, other.id, CONTEXT)
    computed = finish(store, job, **options)
    assert store.repair(job.id, Config()) is None
    return job, computed


def said(store, job):
    rows = [row["response"] for row in results(store, job)]
    return [row and row["body"]["choices"][0]["message"]["content"] for row in rows]


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"seed": 7}, {"n": 3}], ids=str)
def test_an_answer_follows_its_request_to_any_place_and_id(store, settings):
    first, _ = finished(store, [chat(f"r{n}", f"q{n}", **settings) for n in range(4)])
    rows = [chat(f"s{n}", text, **settings) for n, text in enumerate(["q3", "new", "q0", "q1"])]
    second, computed = finished(store, rows, first)
    old = said(store, first)
    assert computed == [2]
    assert said(store, second) == [old[3], f"{second.id} 2", old[0], old[1]]
    assert [row["custom_id"] for row in results(store, second)] == ["s0", "s1", "s2", "s3"]


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 0.5},
        {"temperature": 0},
        {"seed": 0},
        {"n": 2},
        {"stop": "x"},
        {"logprobs": True},
        {"min_tokens": 1},
        {"guided_choice": ["a"]},
        {"chat_template_kwargs": {"a": 1}},
        {"messages": [{"role": "system", "content": "Name a colour."}]},
    ],
    ids=str,
)
def test_a_changed_request_is_computed_again(store, change):
    first, _ = finished(store, [chat("a"), chat("b", "other")])
    assert finished(store, [chat("a", **change), chat("b", "other")], first)[1] == [1]


def test_another_seed_is_a_change_but_not_another_way_to_write_the_row(store):
    first, _ = finished(store, [chat("a", seed=1), chat("b", "other", max_tokens=9)])
    messages = [{"content": "other", "role": "user"}]
    bare = {"max_completion_tokens": 9, "top_p": 1, "user": "me", "messages": messages}
    assert finished(store, [chat("a", seed=2), bare], first)[1] == [1]


def test_each_prompt_of_a_list_counts(store):
    first, _ = finished(store, [{"prompt": ["a", "b"], "max_tokens": 5}] * 2)
    rows = [{"prompt": ["a", other], "max_tokens": 9} for other in "cb"]
    assert finished(store, rows, first)[1] == [1]


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    ("cap", "computed"), [(9, [3, 4]), (None, [3, 4]), (5, []), (3, [2, 3, 4])]
)
def test_another_max_tokens_runs_only_the_rows_that_it_changes(store, named, cap, computed):
    def rows(cap):
        return [chat(f"r{n}" if named else None, "x" * n, max_tokens=cap) for n in (3, 5, 6, 20)]

    def length(request):
        return len(request.prompt.messages[0]["content"])

    first, _ = finished(store, rows(5), length=length)
    assert finished(store, rows(cap), first, length=length)[1] == computed


@pytest.mark.parametrize(("cut_to", "computed"), [(-1, [2, 3]), (90, [])])
def test_a_prompt_that_another_max_tokens_would_cut_otherwise_runs_again(store, cut_to, computed):
    def rows(cap):
        return [chat(n, n, max_tokens=cap, truncate_prompt_tokens=cut_to) for n in "abc"]

    first = submit(store, rows(10))
    sizes = [(1, 80, False), (2, 81, False), (3, 90, True)]
    with closing(claim(store, first)) as held:
        held.commit([replace(answer(row), prompt_tokens=n, truncated=cut) for row, n, cut in sizes])
    assert finished(store, rows(20), first)[1] == computed


@pytest.mark.parametrize("cap", [None, 60])
def test_what_a_small_kv_pool_has_cut_runs_again_but_not_what_the_context_has(store, cap):
    rows = [chat(n, n, max_tokens=cap, truncate_prompt_tokens=-1) for n in "abcd"]
    first, limit = submit(store, rows), 40 if cap else 75
    with closing(claim(store, first)) as held:
        for row, tokens in (1, CONTEXT - 45), (2, 19):
            cut_off = answer(row, completion_tokens=tokens, finish_reason="length")
            held.commit([replace(cut_off, prompt_tokens=45)])
        for row, tokens in (3, limit - 1), (4, limit - 32):
            held.commit([replace(answer(row), prompt_tokens=tokens, truncated=True)])
    assert finished(store, rows, first)[1] == [2, 4]


def test_of_identical_sampled_rows_the_ones_that_were_cut_off_run_again(store):
    lengths = iter([9, 9, 1, 1, 9, 9, 1, 1])  # it is asked twice for each row
    first, _ = finished(store, [chat(None, max_tokens=4)] * 4, length=lambda _: next(lengths))
    assert finished(store, [chat(None, max_tokens=20)] * 4, first)[1] == [1, 3]


def test_identical_sampled_rows_keep_their_own_answers(store):
    first, _ = finished(store, [chat(name) for name in "abc"])
    second, computed = finished(store, [chat(name) for name in "xcay"], first)
    a, b, c = said(store, first)
    assert (said(store, second)[:3], computed) == ([b, c, a], [4])


def test_rows_without_ids_keep_their_order(store):
    first, _ = finished(store, [chat(None)] * 3)
    second, _ = finished(store, [chat(None, "new"), *[chat(None)] * 3], first)
    assert said(store, second)[1:] == said(store, first)


@pytest.mark.parametrize("seed", range(2))
def test_no_sampled_answer_is_used_twice_or_paid_for_twice_over_many_jobs(store, seed):
    rng, jobs, paid = random.Random(seed), [], dict.fromkeys("abc", 0)
    for _ in range(6):
        prompts = rng.choices("abc", k=rng.randrange(1, 12))
        names = rng.sample(range(15), len(prompts))
        rows = [chat(rng.choice([None, n]), text) for n, text in zip(names, prompts, strict=True)]
        job, computed = finished(store, rows, *rng.sample(jobs, len(jobs)))
        assert len(set(said(store, job))) == len(rows)
        assert len(computed) == sum(max(prompts.count(text) - paid[text], 0) for text in paid)
        paid = {text: max(prompts.count(text), paid[text]) for text in paid}
        jobs.append(job)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"seed": 7}], ids=str)
def test_an_answer_that_would_be_the_same_serves_every_repeat(store, settings):
    first, _ = finished(store, [chat("a", **settings)])
    second, computed = finished(store, [chat(n, **settings) for n in range(300)], first)
    assert (set(said(store, second)), computed) == (set(said(store, first)), [])


def test_errors_are_not_reused_and_invalid_rows_get_no_answer(store):
    first = submit(store, [chat("a", "1"), chat("b", "2"), chat("c", "3")])
    with closing(claim(store, first)) as held:
        held.commit([Answer(1, failure=Failure("worker_crashed", "")), answer(2), answer(3)])
    second, computed = finished(store, [chat("a", "1"), chat("b", "2"), chat("b", "3")], first)
    assert computed == [1]
    assert results(store, second)[2]["error"]["code"] == "duplicate_custom_id"


def test_it_tells_whether_the_earlier_job_has_any_answer_of_its_own_left(store):
    rows = [chat(None), chat(None), chat(None, temperature=0), chat(None, temperature=0)]
    first, _ = finished(store, rows)
    part, whole = submit(store, rows[1:]), submit(store, [*rows, chat(None)])
    assert not store.reuse(part.id, first.id, CONTEXT)
    assert store.reuse(whole.id, first.id, CONTEXT)
    assert store.reuse(whole.id, part.id, CONTEXT)  # it has them all from the first
    assert store.job(whole.id).totals.completed == 4


def test_explain_shows_the_seed_that_a_reused_answer_had(store):
    first, _ = finished(store, [chat("a", "1"), chat("b", "2", seed=5)])
    second, _ = finished(store, [chat("b", "2", seed=5), chat("a", "1")], first)
    third, _ = finished(store, [chat("c"), chat("b", "2", seed=5), chat("a", "1")], second)
    for name in "ab":
        assert explain(store, third.id, name)["seed"] == explain(store, first.id, name)["seed"]


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE rows SET payload = CAST(replace(payload, 'q1', 'q2') AS BLOB)",
        "UPDATE results SET answer = CAST(replace(answer, 'batch', 'botch') AS BLOB)",
        "DELETE FROM results",
        "DROP TABLE results",
    ],
)
def test_damage_to_the_earlier_job_names_that_job_and_spreads_no_further(store, statement):
    first, _ = finished(store, [chat("a", "q1")])
    execute(store, first, statement)
    second = submit(store, [chat("a", "q1"), chat("b", "q2")])
    with pytest.raises(Damaged, match=first.id):
        store.reuse(second.id, first.id, CONTEXT)
    assert finish(store, second) == [1, 2]


@pytest.mark.parametrize("commits", [0, 2])
def test_a_kill_during_reuse_loses_nothing(store, commits):
    first, _ = finished(store, [chat(None, f"q{n % 3}") for n in range(10)])
    second = submit(store, [chat(None, f"q{n % 3}") for n in range(12)])
    code = f"""
from jobs.store import reuse
def until_killed(*arguments, record=reuse.record, calls=iter(range(9))):
    record(*arguments)
    if next(calls) == {commits}:
        os.kill(os.getpid(), 9)
reuse.record, reuse._COMMITTED_AT_ONCE = until_killed, 4
store.reuse(job.id, {first.id!r}, {CONTEXT})
"""
    assert in_a_process(store, second, code).returncode == -9
    assert store.job(second.id).totals.completed == 4 * commits
    assert JobStore(store.home).reuse(second.id, first.id, CONTEXT)
    assert finish(store, second) == [11, 12]
    assert said(store, second)[:10] == said(store, first)
