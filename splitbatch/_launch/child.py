"""One process of a cluster, across its restarts."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from splitbatch._launch.health import Health
from splitbatch._launch.logs import LogFile
from splitbatch._launch.process import Process


@dataclass
class Child:
    name: str
    process: Process
    log: LogFile
    health: Callable[[int], Health]  # of the process with this pid, as the cluster sees it
    is_worker: bool = False
    restartable: bool = True

    started_at: float = field(default=0.0, init=False)
    ready: bool = field(default=False, init=False)  # it has been, since it last started
    _ran_at: float = field(default=0.0, init=False)
    _dead_at: float | None = field(default=None, init=False)

    def start(self) -> None:
        self.log.begin_life()
        self.process.start(self.log)
        self.started_at = self._ran_at = time.monotonic()
        self.ready, self._dead_at = False, None

    @property
    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        return self.process.poll()

    def probe(self) -> Health:
        if self.ready and not self.is_worker:
            return "ready"  # only workers are ever declared dead
        health = self.health(self.process.pid) if self.process.pid else "starting"
        if health == "ready" and not self.ready:
            self.ready = True
            self.process.note_ranks()
        return health

    def got_started(self) -> bool:
        """Unlike `ready`, also for a group that joined, got a row and died between two probes."""
        pid = self.process.pid
        return self.ready or bool(self.is_worker and pid and self.health(pid) != "starting")

    def seconds_dead(self) -> float:
        """Since one of these calls first found that the cluster had declared it dead, if any."""
        if self._dead_at is None and self.probe() == "dead":
            self._dead_at = time.monotonic()
        return 0.0 if self._dead_at is None else time.monotonic() - self._dead_at

    def seconds_stopped(self) -> float:
        """For how long a signal has kept one of its ranks from running, as these calls saw it."""
        if not self.process.is_stopped():
            self._ran_at = time.monotonic()
        return time.monotonic() - self._ran_at

    def ending(self) -> str:
        """How a process that has exited came to."""
        if self.process.lost:
            return f"was lost ({self.process.lost})"
        status = self.status or 0
        if status >= 0:
            return f"exited with status {status}: {self.log.last_words()}"
        if -status == signal.SIGKILL:
            return "was killed by SIGKILL, perhaps for want of memory"
        cause = signal.strsignal(-status) or "unknown"
        return f"was ended by signal {-status} ({cause}) after: {self.log.last_words()}"
