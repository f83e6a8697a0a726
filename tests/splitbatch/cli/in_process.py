"""The real commands and the coordinator's feed in this process, with rows answered at once."""

import io
import json
import logging
import sys
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from hashlib import sha256
from pathlib import Path
from unittest.mock import patch

import msgspec

from coordinator.core import Core
from coordinator.feed import Feed
from jobs.progress import MemoryProgress
from jobs.store import JobStore
from protocol.config import Config
from protocol.requests import Request
from splitbatch._cli import app
from splitbatch._cli.commands import clusters
from splitbatch._cli.runs import run
from tests.jobs.samples import answer

_MAX_TURNS = 1000


def answer_to(work):
    """It depends on every byte of the request's prompt and settings, but for the seed."""
    request = msgspec.msgpack.decode(work.requests[0], type=Request)
    asked = request.prompt, msgspec.structs.replace(request.sampling, seed=0), work.n
    text = sha256(repr(asked).encode()).hexdigest()
    return answer(work.row, text * (100 if text.startswith("00") else 1))


class Commands:
    """After `stop_after` more rows, a `run` is interrupted as by Ctrl-C."""

    def __init__(self, home):
        self.store = JobStore(home)
        self.stop_after = None
        self.computed = 0

    def __call__(self, *arguments):
        """Returns the exit status, and all that was printed. A traceback is raised."""
        said = io.StringIO()
        with (
            patch.object(sys, "argv", ["splitbatch", *map(str, arguments), *self._home]),
            patch.object(run, "launch", self._launch),
            patch.object(run, "_POLL_SECONDS", 0),
            patch.object(clusters, "on_stop"),
            patch.object(logging.root, "handlers", []),
            patch.object(logging.root, "level", logging.root.level),
            redirect_stdout(said),
            redirect_stderr(said),
        ):
            try:
                status = app.run_command()
            except SystemExit as end:
                status = end.code
        return status, said.getvalue()

    def coordinate(self, job_id, owner):
        with closing(self.store.claim(job_id, owner, self.store.next_epoch(owner))) as claim:
            feed = Feed(claim, Core(Config(), "", 1), 0.0)
            feed.job.add = lambda work: self._compute(feed, work)
            for now in range(_MAX_TURNS):
                feed.pump(now)
                if feed.finished:
                    return
        raise AssertionError(f"job {job_id} hangs: {feed.progress(now, None).note}")

    @property
    def _home(self):
        return "--home", str(self.store.home)

    def _compute(self, feed, work):
        if self.stop_after == 0:
            self.stop_after = None
            feed.commit()
            raise KeyboardInterrupt
        if self.stop_after:
            self.stop_after -= 1
        self.computed += 1
        feed.job.answers.append(answer_to(work))

    @contextmanager
    def _launch(self, config, placements, owner):
        yield _Cluster(self, owner)


class Runs:
    """`run` on rows, to one output. A call returns how many rows were computed."""

    def __init__(self, sandbox, model):
        self.commands = Commands(sandbox.home)
        self.out = sandbox.folder / "out.jsonl"
        self.said = self.report = None
        self._sandbox, self._model = sandbox, model

    def __call__(self, rows, *options, status=0, piped=False):
        path = rows if isinstance(rows, Path) else self._sandbox.write_rows("in.jsonl", rows)
        report, before = self._sandbox.folder / "report.json", self.commands.computed
        usual = "-o", self.out, "--model", self._model, "--device", "cpu", "--report", report
        with path.open() as stdin, patch.object(sys, "stdin", stdin):
            ended, self.said = self.commands("run", "-" if piped else path, *usual, *options)
        assert ended in ((0, 3) if status is None else [status]), self.said
        self.report = json.loads(report.read_text()) if ended in (0, 3) else None
        return self.commands.computed - before


class _Cluster:
    def __init__(self, commands, owner):
        self._commands, self._owner = commands, owner
        self.progress = MemoryProgress()

    def check(self):
        for job in self._commands.store.jobs(self._owner):
            if job.runnable:
                self._commands.coordinate(job.id, self._owner)

    def can_finish_rows(self):
        return True
