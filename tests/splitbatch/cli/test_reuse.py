"""`run` never pays twice for a row."""

import json
import os
import random
import shutil
from itertools import islice
from unittest.mock import Mock, patch

import pytest

from jobs.store import reuse
from splitbatch._cli.runs.retention import KEPT_COMPLETED_RUNS, KEPT_FOR_REUSE_SECONDS
from tests.cluster import completions, read_rows, texts
from tests.jobs.store.test_damage import execute
from tests.splitbatch.cli.in_process import Runs


@pytest.fixture
def run(sandbox, tiny_model):
    return Runs(sandbox, tiny_model)


@pytest.mark.parametrize("count", [300, pytest.param(100_000, marks=pytest.mark.slow)])
def test_after_10_rows_are_inserted_and_10_edited_exactly_20_are_computed(run, count):
    rng, rows = random.Random(0), [{"prompt": f"row {n}", "max_tokens": 8} for n in range(count)]
    assert run(rows) == count
    for n in rng.sample(range(count), 10):
        rows[n] = rows[n] | {"prompt": f"edited {n}"}
    for n in range(10):
        rows.insert(rng.randrange(count), {"prompt": f"inserted {n}"})
    assert run(rows) == 20
    assert f"kept {count - 10:,} answers, with 20 rows to run" in run.said
    assert (run.report["resumed_rows"], run.report["rows"]) == (count - 10, count + 10)
    reused = texts(read_rows(run.out))
    assert run(rows, "--fresh") == count + 10
    assert texts(read_rows(run.out)) == reused


def test_the_model_is_not_loaded_if_every_answer_is_there(run):
    run(completions(5))
    assert run([*completions(5)[::-2], {"prompt": ""}], status=3) == 0
    assert "loading" not in run.said and run.report["resumed_rows"] == 3


def test_another_output_model_or_arithmetic_keeps_nothing(run, sandbox, tiny_model):
    run(completions(3))
    other = shutil.copytree(tiny_model, sandbox.folder / "other")
    for options in (["-o", sandbox.folder / "2"], ["--model", other], ["--dtype", "bfloat16"]):
        assert run(completions(4), *options) == 4
    assert run(completions(4), "--max-sequences", 7) == 1


def test_another_spelling_of_the_models_folder_keeps_every_answer(run, tiny_model):
    run(completions(3))
    assert run(completions(3), "--model", f"{tiny_model}/") == 0
    assert run(completions(4), "--model", os.path.relpath(tiny_model)) == 1


def test_the_same_input_with_other_settings_starts_over_as_a_benchmark_needs(run):
    run(completions(2))
    run(completions(3))
    run.commands.stop_after = 1
    assert run(completions(3), "--decode-steps", 2, status=1) == 1
    assert run(completions(3), "--decode-steps", 2) == 2


def test_piped_jobs_neither_take_nor_give(run, sandbox):
    (sandbox.folder / "null").symlink_to(os.devnull)
    assert [run(completions(n), "-o", sandbox.folder / "null") for n in (1, 2)] == [1, 2]
    assert run(completions(3), piped=True) == 3
    assert run(completions(4)) == 4
    assert run(completions(5), piped=True) == 5


def test_answers_from_before_fresh_never_come_back(run):
    run(completions(4))
    run.commands.stop_after = 1
    assert run(completions(5), "--fresh", status=1) == 1
    assert run(completions(6)) == 5


def test_a_resumed_job_takes_what_later_ones_computed(run):
    run.commands.stop_after = 2
    run(completions(8), status=1)
    assert run(completions(6)) == 4
    assert run(completions(8)) == 2
    assert run.report["resumed_rows"] == 6


def test_the_same_command_goes_on_after_an_interrupted_search(run):
    run(completions(5))

    def half(db, answers, commit=reuse._commit):
        commit(db, islice(answers, 2))
        raise KeyboardInterrupt

    with patch.object(reuse, "_commit", half):
        run(completions(6), status=1)
    assert (run(completions(6)), run.report["resumed_rows"]) == (1, 5)


def test_one_of_two_interrupted_jobs_with_the_same_answers_stays_protected(run):
    for count, rows in ((8, 2), (9, 0), (8, 0)):
        run.commands.stop_after = rows
        run(completions(count), status=1)
        jobs = list(run.commands.store.jobs())
        assert [job.totals.rows for job in jobs if job.has_undelivered_answers] == [count]


def test_an_earlier_version_of_the_input_still_counts(run):
    assert [run(completions(3, top_k=k)) for k in (1, 2)] == [3, 3]
    assert run(completions(4, top_k=1)) == 1


@pytest.mark.parametrize(
    ("statement", "computed"),
    [("UPDATE results SET checksum = 0 WHERE row = 2", 2), ("DELETE FROM job", 1)],
)
def test_a_damaged_earlier_job_gives_its_intact_answers(run, statement, computed):
    run(completions(4))
    execute(run.commands.store, *run.commands.store.jobs(), statement)
    assert run(completions(5)) == computed
    assert "is repaired" in run.said


def test_an_earlier_job_that_waits_for_a_repair_gives_its_answers(run, sandbox):
    run(completions(2))
    (sandbox.home / "jobs" / run.commands.store.ids()[0] / "damaged").write_text("its plan")
    assert run(completions(3)) == 1


def test_an_earlier_job_beyond_repair_is_named_and_passed_over(run, sandbox):
    run(completions(2))
    [job] = run.commands.store.jobs()
    execute(run.commands.store, job, "DROP TABLE rows")
    (sandbox.home / "jobs" / job.id / "input").unlink()
    assert run(completions(3)) == 3
    assert f"job {job.id} is damaged" in run.said


class TestRetention:
    OTHERS = KEPT_COMPLETED_RUNS + 2

    def other_work(self, run, days_later=0):
        for folder in run.commands.store.home.glob("logs/*"):
            os.utime(folder, (0, folder.stat().st_mtime - days_later * 24 * 3600))
        for number in range(self.OTHERS):
            run(completions(1), "-o", f"{run.out}{number}")

    @pytest.mark.parametrize(("days", "computed"), [(6, 1), (8, 4)])
    def test_answers_are_kept_for_a_week(self, run, days, computed):
        assert KEPT_FOR_REUSE_SECONDS == 7 * 24 * 3600
        run(completions(3))
        self.other_work(run, days)
        assert run(completions(4)) == computed

    def test_a_disk_without_room_keeps_only_the_latest(self, run):
        with patch("shutil.disk_usage", return_value=Mock(free=1000)):
            self.other_work(run)
        assert len(run.commands.store.ids()) == KEPT_COMPLETED_RUNS

    def test_one_output_keeps_only_its_latest_versions(self, run):
        assert [run(completions(n + 1)) for n in range(self.OTHERS)] == [1] * self.OTHERS
        assert len(json.loads(run.commands("status", "--json")[1])) == KEPT_COMPLETED_RUNS
