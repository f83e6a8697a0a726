"""Watches a cluster's processes: fails fast while they start, and restarts them afterwards."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from protocol.config import Config
from protocol.errors import UsageError
from splitbatch._launch.child import Child

# Isolating a row that crashes its worker takes about a dozen deaths, with no row finishing.
_MAX_WORKER_DEATHS = 24
_MAX_SERVICE_DEATHS = 8
_MAX_FAILED_STARTS = 4
_FORGIVEN_AFTER_SECONDS = 3600.0
# A group's connection closes before its exit status, which has the cause, is known.
_EXIT_SECONDS = 2.0
_SLOW_SERVICE_SECONDS = 30.0  # unlike a worker, a service has no model to load

log = logging.getLogger(__name__)


class LaunchError(Exception):
    """The cluster cannot start or go on. The command exits with status 1."""


@dataclass
class _Record:
    """A child's run of deaths during which no row finished."""

    rows_done: int = -1
    deaths: int = 0
    failed_starts: int = 0
    restart_at: float | None = None


class Supervisor:
    def __init__(self, config: Config, rows_done: Callable[[], int]) -> None:
        self.children: list[Child] = []
        self._config = config
        self._rows_done = rows_done
        self._records: dict[str, _Record] = {}
        self._relayed: dict[str, float] = {}
        self._slow: set[str] = set()

    def start(self, child: Child) -> None:
        self.children.append(child)
        self._records[child.name] = _Record()
        child.start()

    def starting(self) -> list[Child]:
        """The children that are not ready yet. Raises if one has failed or is overdue."""
        for child in self.children:
            if child.status is not None:
                kind = UsageError if child.status == 2 else LaunchError
                raise kind(_blame(child, f"failed while starting: it {child.ending()}"))
            self._relay(child)
        waiting = [child for child in self.children if not child.ready and child.probe() != "ready"]
        if any(map(self._is_overdue, waiting)):
            # Workers cannot get ready without the services.
            culprit = min(waiting, key=lambda child: child.is_worker)
            raise LaunchError(_blame(culprit, self._overdue(culprit)))
        for child in waiting:
            self._warn_if_slow(child)
        return waiting

    def tend(self) -> None:
        """Restarts what has died. Raises if something keeps dying."""
        for child in list(self.children):
            record = self._records[child.name]
            status = child.status  # read once, or a clean exit just now would count as a death
            self._relay(child)
            if record.restart_at is not None:
                if time.monotonic() >= record.restart_at:
                    record.restart_at = None
                    child.start()
            elif child.is_worker and status == 0:
                log.info("%s has drained and left", child.name)
                self.children.remove(child)
                child.process.close()
            elif cause := self._cause_of_hang(child) if status is None else child.ending():
                started = child.got_started()
                child.process.kill()
                if not child.restartable:
                    raise LaunchError(_blame(child, cause))
                self._schedule_restart(child, record, cause, started)

    def _cause_of_hang(self, child: Child) -> str | None:
        if child.process.pid is None:  # its node may be long in coming, and the others work on
            child.started_at = time.monotonic()
            return None
        # Nobody declares a service dead, or a group that fell silent before its coordinator began.
        stopped = child.seconds_stopped() > self._config.heartbeat_timeout
        if stopped or child.seconds_dead() > _EXIT_SECONDS:
            return "stopped responding"
        return self._overdue(child) if self._is_overdue(child) else None

    def _schedule_restart(self, child: Child, record: _Record, cause: str, started: bool) -> None:
        now, rows_done = time.monotonic(), self._rows_done()
        if rows_done != record.rows_done or (
            child.ready and now - child.started_at > _FORGIVEN_AFTER_SECONDS
        ):
            record.rows_done, record.deaths, record.failed_starts = rows_done, 0, 0
        record.deaths += 1
        record.failed_starts = 0 if started else record.failed_starts + 1
        limit = _MAX_WORKER_DEATHS if child.is_worker else _MAX_SERVICE_DEATHS
        if record.deaths >= limit or record.failed_starts >= _MAX_FAILED_STARTS:
            story = f"died {record.deaths} times with no row finished in between"
            raise LaunchError(_blame(child, f"{story}; the last time it {cause}"))
        delay = max(min(0.05 * 2**record.deaths, 2.0), 0.5 * (2**record.failed_starts - 1))
        record.restart_at = now + delay
        log.warning("restarting %s, which %s", child.name, cause)

    def _warn_if_slow(self, child: Child) -> None:
        slow = time.monotonic() - child.started_at > _SLOW_SERVICE_SECONDS
        if slow and not child.is_worker and child.name not in self._slow:
            self._slow.add(child.name)
            log.warning("%s is slow to start: %s", child.name, child.log.last_words())

    def _is_overdue(self, child: Child) -> bool:
        return (
            not child.ready and time.monotonic() - child.started_at > self._config.startup_timeout
        )

    def _overdue(self, child: Child) -> str:
        return (
            f"hung while starting: it was not ready after {self._config.startup_timeout:g} s "
            f"(--startup-timeout), and got as far as: {child.log.last_words()}"
        )

    def _relay(self, child: Child) -> None:
        """Shows a child's warnings. One that every rank gives, or that repeats, is shown once."""
        now = time.monotonic()
        for warning in child.log.new_warnings():
            self._relayed = {text: at for text, at in self._relayed.items() if now - at < 60}
            if warning not in self._relayed:
                self._relayed[warning] = now
                log.warning("%s: %s", child.name, warning)


def _blame(child: Child, story: str) -> str:
    return f"{child.name} {story} (its log is {child.log.path})"
