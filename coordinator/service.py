"""The coordinator as a service: the core, wired to the socket, the job store and Progress."""

import gc
import logging
import secrets
import threading
import time
from contextlib import ExitStack, closing, suppress

from coordinator import calls
from coordinator.control_socket import ControlSocket
from coordinator.core import Core
from coordinator.feed import Feed
from coordinator.progress_relay import LEASE_SECONDS, ProgressRelay
from coordinator.status import shortage, worker_statuses
from jobs.progress import ApplyCall, JobProgress, Progress
from jobs.records import Conflict, Deposed, NotFound, StoreError
from jobs.store import JobStore
from model_specs.checkpoint.fingerprint import earlier_fingerprint, fingerprint
from protocol.config import Config
from protocol.errors import UsageError
from protocol.identity import precision
from protocol.link import control_endpoint

log = logging.getLogger(__name__)

MAX_OPEN_JOBS = 64  # later ones wait for a place, unless they are urgent
_TICK_SECONDS = 0.05
_PUBLISH_SECONDS = 0.25
_RECLAIM_SECONDS = 1.0
# Rows die by reference count. At the default, searching them for cycles takes a third of the time.
_GC_ALLOCATIONS = 500_000


def run_coordinator(
    config: Config, store: JobStore, progress: Progress, owner: str, stop: threading.Event
) -> None:
    """Coordinates `owner`'s jobs whenever it holds the lease, until `stop` is set."""
    control_endpoint(config)  # a refusal should not wait for the lease
    model = fingerprint(config)
    holder = secrets.token_hex(8)
    while _await_lease(progress, holder, stop):
        try:
            with closing(ProgressRelay(store, progress, owner, holder)) as relay:
                Term(config, model, store, owner, relay).serve(stop)
        except Deposed as error:
            log.warning("standing down: %s", error)
        finally:
            progress.release_lease(holder)
        stop.wait(LEASE_SECONDS)  # so that the successor finds the lease free


def _await_lease(progress: Progress, holder: str, stop: threading.Event) -> bool:
    told = False
    while not stop.is_set():
        held = progress.hold_lease(holder, LEASE_SECONDS)
        if held:
            return True
        if held is False and not told:
            log.info("waiting for the lease, which another coordinator holds")
            told = True
        if held is None and told:
            _let_the_holder_renew(progress, stop)
        stop.wait(0.1)
    return False


def _let_the_holder_renew(progress: Progress, stop: threading.Event) -> None:
    """A Redis that comes back may have forgotten a lease whose holder is still at work."""
    while not progress.reachable():
        if stop.wait(0.1):
            return
    stop.wait(LEASE_SECONDS)


class Term:
    """One coordinator's time in charge, under one epoch."""

    def __init__(
        self, config: Config, model: str, store: JobStore, owner: str, relay: ProgressRelay
    ) -> None:
        self._config = config
        self._model, self._earlier_model = model, earlier_fingerprint(config)
        self._store = store
        self._owner = owner
        self._relay = relay
        self._epoch = store.next_epoch(owner)
        self._core = Core(config, model, self._epoch)
        self._feeds: dict[str, Feed] = {}
        self._unclaimed: dict[str, str] = {}  # runnable jobs, and why each is not open
        self._tick_at = self._publish_at = self._reclaim_at = 0.0
        self._groups_shown = 0

    def serve(self, stop: threading.Event) -> None:
        """Returns on `stop`, with every finished row committed; raises Deposed."""
        with ExitStack() as stack:
            control = stack.enter_context(closing(self._listen(stop)))
            stack.callback(self._close_feeds)
            stack.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(_GC_ALLOCATIONS)
            control.wake_on(self._relay.wakeup.fileno())
            log.info("coordinating at %s, epoch %d", self._config.coordinator_url, self._epoch)
            while not stop.is_set():
                if self._relay.lease_lost:
                    raise Deposed("another coordinator holds the lease")
                control.receive(_TICK_SECONDS)
                self._turn(control, time.monotonic())

    def _listen(self, stop: threading.Event) -> ControlSocket:
        deadline = time.monotonic() + LEASE_SECONDS  # a predecessor may still have the address
        while True:
            try:
                return ControlSocket(self._config, self._core, self._epoch)
            except UsageError:
                if time.monotonic() > deadline or stop.wait(0.1):
                    raise

    def _turn(self, control: ControlSocket, now: float) -> None:
        core = self._core
        if now >= self._tick_at:
            self._tick_at = now + _TICK_SECONDS
            core.tick(now)
        core.dispatch()
        control.flush()  # before the store is touched, so that the groups work meanwhile
        self._read_notices(now)
        for name in list(self._feeds):
            self._pump(name, now)
        core.dispatch()
        control.flush()
        for call, answers in core.calls.take_finished().items():
            self._relay.reply(call, calls.to_json(answers))
        if now >= self._publish_at or len(core.cluster.groups) != self._groups_shown:
            self._publish(now)

    def _read_notices(self, now: float) -> None:
        for notice in self._relay.notices():
            if isinstance(notice, ApplyCall):
                self._core.apply(notice.id, notice.name, notice.pool)
            elif notice in self._feeds:
                self._feeds[notice].look_again()
            else:
                self._open(notice, now)
        if now >= self._reclaim_at:
            self._reclaim_at = now + _RECLAIM_SECONDS
            for name in list(self._unclaimed)[:MAX_OPEN_JOBS]:
                self._open(name, now)

    def _open(self, name: str, now: float) -> None:
        try:
            job = self._store.job(name)
            if job.runnable and job.spec.owner == self._owner:
                exempt = job.spec.urgent or job.status == "cancelling"
                if len(self._feeds) >= MAX_OPEN_JOBS and not exempt:
                    self._unclaimed[name] = f"waiting: {MAX_OPEN_JOBS} jobs are running"
                    return
                earlier = job.spec.fingerprint == self._earlier_model
                claim = self._store.claim(
                    name,
                    self._owner,
                    self._epoch,
                    fingerprint=self._earlier_model if earlier else self._model,
                    precision=precision(self._config),
                    reproducible=self._config.reproducible,
                )
                self._feeds[name] = Feed(claim, self._core, now)
        except StoreError as error:
            if name not in self._unclaimed:
                log.error("job %s cannot start: %s", name, error)
            self._unclaimed[name] = f"paused: {error}"
            return
        except Conflict as error:
            log.warning("%s", error)
        except NotFound:
            pass
        self._unclaimed.pop(name, None)

    def _pump(self, name: str, now: float) -> None:
        feed = self._feeds[name]
        try:
            feed.pump(now)
            if not feed.finished:
                return
            self._reclaim_at = 0.0
        except Conflict:
            self._unclaimed[name] = "starting again"
        except NotFound:
            pass
        self._feeds.pop(name).close()
        self._publish_at = 0.0

    def _publish(self, now: float) -> None:
        cluster = self._core.cluster
        self._publish_at = now + _PUBLISH_SECONDS
        self._groups_shown = len(cluster.groups)
        note = shortage(cluster)
        jobs = {name: JobProgress(note=why) for name, why in self._unclaimed.items()}
        jobs |= {name: feed.progress(now, note) for name, feed in self._feeds.items()}
        self._relay.publish(jobs, worker_statuses(cluster))

    def _close_feeds(self) -> None:
        for feed in self._feeds.values():
            with suppress(Conflict, Deposed, NotFound, StoreError):  # those rows will be redone
                feed.commit()
            feed.close()
