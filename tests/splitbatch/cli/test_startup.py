"""A new job is taken in while the model loads."""

import time
from types import SimpleNamespace

import pytest

from jobs.store.intake import Intake
from splitbatch._cli.runs import run as runs
from splitbatch._launch.supervisor import LaunchError
from tests.splitbatch.cli import in_process

ROWS = [{"prompt": "a"}, {"prompt": "b"}]


@pytest.fixture
def run(sandbox, tiny_model):
    return in_process.Runs(sandbox, tiny_model)


@pytest.mark.parametrize(("intake", "startup"), [(3, 10), (10, 3)])
def test_the_job_s_time_has_all_of_intake_and_no_waiting(run, monkeypatch, intake, startup):
    clock, parse = SimpleNamespace(now=0, sleep=time.sleep), Intake._parse_group
    clock.monotonic = lambda: clock.now

    def parse_slowly(self, rows):
        clock.now = intake
        return parse(self, rows)

    def wait_until_ready(cluster):
        if cluster.ready_at is None:
            assert [job.runnable for job in run.commands.store.jobs()] == [False]
        cluster.ready_at, clock.now = startup, max(clock.now, startup)
        return startup

    monkeypatch.setattr(runs, "time", clock)
    monkeypatch.setattr(Intake, "_parse_group", parse_slowly)
    monkeypatch.setattr(in_process._Cluster, "wait_until_ready", wait_until_ready)
    assert run(ROWS) == 2
    assert (run.report["startup_seconds"], run.report["job_seconds"]) == (startup, intake)


def test_a_failed_start_ends_intake_and_leaves_no_job(run, monkeypatch):
    def check(cluster):
        raise LaunchError("worker-0 failed while starting")

    monkeypatch.setattr(in_process._Cluster, "check", check)
    run(ROWS, status=1)
    assert run.said.endswith("error: worker-0 failed while starting\n")
    assert not run.commands.store.ids()
