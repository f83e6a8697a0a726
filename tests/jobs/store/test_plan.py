import random
import subprocess
import sys
from itertools import groupby

import pytest

from jobs.work import Answer
from protocol.errors import Failure
from tests.jobs.samples import answer, chat, claim, results, submit


def planned(store, rows, **settings):
    return claim(store, submit(store, rows, **settings)).take(10_000)


def words(rng, count):
    return " ".join(f"{rng.randrange(10**4):04}" for _ in range(count))


@pytest.mark.parametrize("form", ["chat", "text", "ids"])
def test_rows_that_share_a_prefix_are_adjacent(store, form):
    rng = random.Random(0)
    preamble = words(rng, 200)
    instructions = [preamble + words(rng, 1000) for _ in range(4)]
    kinds = [rng.randrange(5) for _ in range(200)]
    texts = [(instructions[k] if k < 4 else "") + words(rng, rng.randint(1, 100)) for k in kinds]
    make = {
        "chat": lambda text: chat(None, text),
        "text": lambda text: {"prompt": text},
        "ids": lambda text: {"prompt": [int(word) for word in text.split()]},
    }[form]
    works = planned(store, [make(text) for text in texts])

    assert sorted(work.row for work in works) == list(range(1, 201))
    runs = [run for run, _ in groupby((kinds[w.row - 1], w.prefix) for w in works)]
    shared = [run for run in runs if run[0] < 4]
    assert len(shared) == len({prefix for _, prefix in shared} - {0}) == 4
    assert {prefix for kind, prefix in runs if kind == 4} == {0}


@pytest.mark.parametrize(("system", "document"), [(1000, 300), (1030, 300), (9000, 64)])
def test_a_short_prefix_after_a_long_one_is_found_too(store, system, document):
    rng = random.Random(0)
    start, *documents = (rng.choices(range(999), k=k) for k in [system] + [document] * 20)
    asked = rng.sample(list(range(20)) * 5, 100)
    rows = [{"prompt": start + documents[d] + rng.choices(range(999), k=20)} for d in asked]
    works = claim(store, submit(store, rows)).take(100, 1 << 30)
    assert sorted(d for d, _ in groupby(asked[work.row - 1] for work in works)) == list(range(20))


def test_long_rows_start_early_without_splitting_a_branch(store):
    shared = "s" * 600
    rows = [(shared + "a", 4), ("b", 40), ("c", 4000), (shared + "d", 400), ("e", 40)]
    works = planned(store, [{"prompt": text, "max_tokens": cap} for text, cap in rows])
    assert [work.row for work in works] == [3, 4, 1, 2, 5]


@pytest.mark.parametrize("preamble", [0, 40, 1000])
def test_the_longest_branch_runs_first_under_any_preamble(store, preamble):
    rng = random.Random(0)
    start, *documents = (words(rng, count) for count in [preamble] + [200] * 8)
    asked = rng.sample(list(range(8)) * 5, 40)
    caps = [32 << d if asked.index(d) == row else 1 for row, d in enumerate(asked)]
    rows = [
        {"prompt": start + documents[d] + words(rng, 40), "max_tokens": cap}
        for d, cap in zip(asked, caps, strict=True)
    ]
    order = [work.row - 1 for work in planned(store, rows)]
    assert [asked[row] for row in order] == sorted(asked, reverse=True)
    assert [caps[row] for row in order[::5]] == sorted(caps, reverse=True)[:8]


def test_a_few_shared_bytes_do_not_hold_a_long_row_back(store):
    rng = random.Random(0)
    system = words(rng, 1000)[: 5 * 128 - 3]  # so each question's first word ends a piece
    openings, caps = ["Who ", "Why ", "How "] * 20, rng.choices([4, 4000], k=60)
    rows = [
        {"prompt": system + opening + words(rng, 40), "max_tokens": cap}
        for opening, cap in zip(openings, caps, strict=True)
    ]
    rows.append({"prompt": system + "What", "max_tokens": 4})
    assert [(*caps, 4)[work.row - 1] for work in planned(store, rows)] == sorted([*caps, 4])[::-1]


@pytest.mark.parametrize("seed", range(10))
def test_every_branch_of_a_random_trie_stays_together(store, seed):
    rng = random.Random(seed)
    paths = ["".join(rng.choices("abc", k=rng.randint(0, 5))) for _ in range(150)]
    rows = [
        {"prompt": "".join(c * 256 for c in path) + "?", "max_tokens": 1 << rng.randrange(10)}
        for path in paths
    ]
    works = claim(store, submit(store, rows)).take(150, 1 << 30)
    assert sorted(work.row for work in works) == list(range(1, 151))
    for start in {path[:depth] for path in paths for depth in range(6)}:
        places = [i for i, work in enumerate(works) if paths[work.row - 1].startswith(start)]
        assert places == list(range(places[0], places[-1] + 1))
        caps = [rows[works[i].row - 1]["max_tokens"] for i in places]
        assert max(caps) <= max(caps[0], 2)  # a prompt's length counts a little too


def test_without_sharing_the_order_is_the_inputs(store):
    rows = [{"prompt": c * 600, "temperature": 0} for c in "abab"]
    works = planned(store, rows, prefix_sharing=False)
    assert [(work.row, work.prefix) for work in works] == [(1, 0), (2, 0), (3, 0), (4, 0)]


def test_identical_greedy_rows_run_once(store):
    job = submit(store, [chat(str(i), temperature=i % 2) for i in range(6)])
    held = claim(store, job)
    assert [work.row for work in held.take(10)] == [1, 2, 4, 6]
    held.commit([Answer(1, failure=Failure("crashed", "")), *map(answer, (2, 4, 6))])
    assert held.finish().totals.errors == {"crashed": 3}

    held = claim(store, store.retry(job.id))
    assert [work.row for work in held.take(10)] == [1]
    held.commit([answer(1, "once")])
    assert held.finish().totals.completed == 6
    bodies = [row["response"]["body"] for row in results(store, job)[::2]]
    assert [body["choices"][0]["message"]["content"] for body in bodies] == ["once"] * 3
    assert [body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in bodies] == [1, 5, 5]


# Rows in 5,000 interleaved families, a tenth of them repeated. Prints the peak after each job.
GROWING_JOBS = r"""
import pathlib, re, sys
from jobs.store import JobStore
from protocol.config import Config
from tests.jobs.samples import SPEC

store = JobStore(pathlib.Path(sys.argv[1]))
for count in (250_000, 750_000):
    line = b'{"prompt": "%04d' + b"x" * 300 + b'%d", "temperature": 0}\n'
    lines = (line % (row % 5000, row % (count * 9 // 10)) for row in range(count))
    job = store.intake(store.create(SPEC, lines).id, Config())
    assert job.has_duplicates and (job.totals.rows, job.totals.done) == (count, 0)
    store.delete(job.id)
    print(re.search(r"VmHWM:\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_planning_three_times_the_rows_takes_no_more_memory(tmp_path):
    peaks = subprocess.check_output([sys.executable, "-c", GROWING_JOBS, tmp_path])
    small, large = map(int, peaks.split())
    assert large < 1.1 * small
