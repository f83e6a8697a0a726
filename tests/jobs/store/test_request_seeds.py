"""What `reproducible` and `template_date` give to a job's rows."""

from datetime import UTC, date, datetime

from protocol.config import Config
from tests.jobs.samples import chat, submit


def requests(store, job, names):
    return [store.row(job.id, name).payload.requests for name in names]


def seeds(store, rows, names, **settings):
    job = submit(store, rows, **{"reproducible": True} | settings)
    return [[x.sampling.seed for x in each] for each in requests(store, job, names)]


def test_a_seed_follows_from_the_request_and_its_number_among_identical_rows(store):
    a, b, c = chat("a"), chat("b"), chat("c", "Name a river.")
    first, second, other = seeds(store, [a, b, c], "abc")
    assert first != second != other != first
    assert seeds(store, [c, chat("x", "Hello."), b, a], "bac") == [first, second, other]
    assert seeds(store, [c], "c") == [other]
    assert seeds(store, [chat("c", "Name a river.", max_tokens=9)], "c") == [other]
    assert seeds(store, [c], "c", reproducible=False) != seeds(store, [c], "c", reproducible=False)


def test_rows_that_differ_in_their_cap_get_the_same_seeds_in_any_order(store):
    a, b, c = chat("a", max_tokens=5), chat("b", max_tokens=9), chat("c", max_tokens=None)
    assert seeds(store, [a, b, c], "abc") == seeds(store, [c, b, a], "abc")


def test_own_seeds_and_greedy_rows_stay_and_each_prompt_of_a_row_gets_a_seed(store):
    rows = [chat("a", seed=7), chat("b", temperature=0), {"custom_id": "c", "prompt": ["x", "x"]}]
    own, greedy, (first, second) = seeds(store, [*rows, {"prompt": 3}], "abc")
    assert (own, greedy) == ([7], [0]) and first != second


def test_a_repair_without_the_settings_keeps_the_seeds_and_the_date(store, tmp_path):
    job = submit(store, [chat("a"), chat("b")], reproducible=True, template_date=date(2025, 3, 4))
    before = requests(store, job, "ab")
    assert datetime.fromtimestamp(before[0][0].submitted_at, UTC).date() == date(2025, 3, 4)
    [database] = tmp_path.rglob("job.db")
    database.write_bytes(b"damaged" * 1000)
    assert store.repair(job.id, Config())
    assert requests(store, job, "ab") == before
