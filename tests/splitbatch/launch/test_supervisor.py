"""The supervisor's rules, on shell scripts: a real worker takes seconds to die once."""

import itertools
import logging
import os
import signal
import subprocess
import sys
from unittest.mock import patch

import psutil
import pytest

from protocol.config import Config
from protocol.errors import UsageError
from splitbatch._launch import supervisor as module
from splitbatch._launch.child import Child
from splitbatch._launch.logs import LogFile
from splitbatch._launch.process import LocalProcess, _lives
from splitbatch._launch.reaper import Reaper
from splitbatch._launch.supervisor import LaunchError, Supervisor
from tests.cluster import wait_for


@pytest.fixture
def supervise(tmp_path):
    children = []

    def supervise(script, health=lambda pid: "ready", rows_done=lambda: 0):
        supervisor = Supervisor(Config(heartbeat_timeout=0.2), rows_done)
        log = LogFile(tmp_path / "child.log")
        command = ["/bin/sh", "-c", script]
        process = LocalProcess(command, os.environ, reaper.process_group)
        children.append(Child("decode-0", process, log, health, is_worker=True))
        supervisor.start(children[-1])
        return supervisor

    with Reaper(tmp_path) as reaper:
        yield supervise
        for child in children:
            child.process.kill()


def restarts(caplog):
    return sum(message.startswith("restarting decode-0") for message in caplog.messages)


def test_a_usage_error_while_starting_stays_one(supervise):
    supervisor = supervise("echo 'error: no such plugin'; exit 2", lambda pid: "starting")
    with pytest.raises(UsageError, match=r"decode-0 failed while starting.*: no such plugin"):
        wait_for(lambda: not supervisor.starting())


def test_it_gives_up_on_a_child_that_cannot_start_again(supervise, caplog, monkeypatch):
    monkeypatch.setattr(module, "_MAX_FAILED_STARTS", 2)
    supervisor = supervise("echo out of memory; exit 1", lambda pid: "starting")
    with pytest.raises(LaunchError, match=r"decode-0 died 2 times.*out of memory"):
        wait_for(supervisor.tend)
    assert restarts(caplog) == 1


def test_a_group_that_joins_and_dies_between_two_looks_did_start(supervise, monkeypatch):
    """As one does that gets a row which crashes it. Isolating the row takes more such deaths."""
    monkeypatch.setattr(module, "_MAX_FAILED_STARTS", 2)
    monkeypatch.setattr(module, "_MAX_WORKER_DEATHS", 3)
    supervisor = supervise("exit 1", lambda pid: "dead")
    with pytest.raises(LaunchError, match="decode-0 died 3 times"):
        wait_for(supervisor.tend)


def test_deaths_count_only_while_no_row_finishes(supervise, caplog, monkeypatch):
    monkeypatch.setattr(module, "_MAX_WORKER_DEATHS", 3)
    rows = itertools.chain(range(5), itertools.repeat(4))
    supervisor = supervise("exec sleep 60", rows_done=lambda: next(rows))
    supervisor.children[0].health = lambda pid: os.kill(pid, signal.SIGKILL) or "ready"
    with pytest.raises(LaunchError, match=r"died 3 times.*SIGKILL"):
        wait_for(supervisor.tend)
    assert restarts(caplog) == 6


def test_a_group_declared_dead_is_killed_with_its_ranks(supervise, caplog):
    ranks = []

    def health(pid):
        ranks.extend(psutil.Process(pid).children())
        return "dead" if ranks else "ready"

    supervisor = supervise("sleep 600 & wait", health)
    wait_for(lambda: supervisor.tend() or restarts(caplog))
    assert not ranks[0].is_running() or ranks[0].status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("rank", ["$$", "$!"], ids=["first", "other"])
def test_a_stopped_rank_restarts_a_group_that_nobody_declares_dead(supervise, caplog, rank):
    supervisor = supervise(
        f"sleep 600 & kill -s STOP {rank}; wait",
        lambda pid: "ready" if psutil.Process(pid).children() else "starting",
    )
    wait_for(lambda: supervisor.tend() or restarts(caplog))
    assert "stopped responding" in caplog.text


def test_the_cause_is_the_first_line_of_the_exception(supervise):
    script = f"{sys.executable} -c 'raise OSError(\"no device\\nTry a debug build.\")'"
    supervisor = supervise(script, lambda pid: "starting")
    with pytest.raises(LaunchError, match=r"status 1: OSError: no device \(its log"):
        wait_for(lambda: not supervisor.starting())


def test_a_worker_that_drains_while_it_is_looked_at_is_not_restarted(supervise, caplog):
    supervisor = supervise("exit 0")
    process = supervisor.children[0].process
    wait_for(lambda: process.poll() == 0)
    with patch.object(process, "poll", side_effect=itertools.chain([None], itertools.repeat(0))):
        supervisor.tend()
    supervisor.tend()
    assert (supervisor.children, restarts(caplog)) == ([], 0)


def test_a_drained_worker_is_let_go_and_its_warnings_are_shown_once(supervise, caplog):
    stamp = "2026-01-01 00:00:00,000"
    supervisor = supervise(
        f"echo '{stamp} INFO loading'; echo '{stamp} WARNING slow'; echo '{stamp} WARNING slow'"
    )
    wait_for(lambda: supervisor.children[0].status == 0)
    with caplog.at_level(logging.INFO):
        supervisor.tend()
    assert supervisor.children == []
    assert caplog.messages == ["decode-0: slow", "decode-0 has drained and left"]


LAUNCHER = """
import pathlib, subprocess, sys
from splitbatch._launch.reaper import Reaper

reaper = Reaper(pathlib.Path(sys.argv[1]))
print(subprocess.Popen(["sleep", "60"], process_group=reaper.process_group).pid, flush=True)
sys.stdin.read()
"""


def test_no_child_outlives_a_launcher_whose_reaper_was_killed_first(tmp_path):
    def shells():
        others = set(psutil.Process(launcher.pid).children()) - {child}
        return list(filter(_lives, others))

    def is_replaced(old):
        # A dying process closes its pipes before it is a zombie, so the new shell may come first.
        return not _lives(old) and shells()

    command = [sys.executable, "-c", LAUNCHER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        child = psutil.Process(int(launcher.stdout.readline()))
        try:
            for _ in range(2):
                [shell] = shells()
                shell.kill()
                wait_for(lambda old=shell: is_replaced(old), "another shell", timeout=10)
            launcher.kill()
            wait_for(lambda: not _lives(child), "the child's end", timeout=10)
        finally:
            if _lives(child):
                child.kill()
    assert list(tmp_path.iterdir()) == []
