"""Rank 0 of a worker group. Text and sockets have their own threads, off the step loop:

link -> reader (tokenises) -> step loop -> writer (detokenises) -> link
"""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import NoReturn

from msgspec.structs import replace

from kv_transfer.puller import Pulled
from model_specs.load import load_spec
from prefill_workers.pooled import PooledStep, PooledTasks, conclude_pooled
from protocol import messages as m
from protocol.config import Config, Placement
from protocol.link import CoordinatorLink, control_endpoint
from splitbatch._launch.commits import follow_cluster
from splitbatch._worker.engine import Assignment, Engine
from splitbatch._worker.group import Group
from splitbatch._worker.pooling_engines import EncoderEngine, PoolingEngine
from splitbatch._worker.reader import Delivered, Reader, failed
from splitbatch._worker.tuning import avoid_pauses, within_openmp_limits
from tokenization.grammars import Grammars
from tokenization.sequences import ChoiceState

log = logging.getLogger(__name__)

# None only wakes the step loop.
Incoming = Delivered | Pulled | m.Applied | None
# A Reset passes through all the queues, behind everything that it voids.
Outgoing = m.Event | ChoiceState | PooledStep | m.Reset


def run_worker(config: Config, placement: Placement) -> NoReturn:
    """Raises if the group cannot start. Later it ends the process, with every rank."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    control_endpoint(config)  # a bad address should not cost a model load
    if not load_spec(config).generates:  # there is nothing to decode
        placement = replace(placement, role="prefill")
    Worker(config, within_openmp_limits(placement)).run()


class Worker:
    def __init__(self, config: Config, placement: Placement) -> None:
        self._config = config
        self._inbox: SimpleQueue[Incoming] = SimpleQueue()
        self._outbox: SimpleQueue[list[Outgoing]] = SimpleQueue()
        self._reports: list[Outgoing] = []  # of this turn of the step loop

        self._group = group = Group(config, placement, self._inbox.put)
        self._spec = group.leader.runner.spec
        tokenizer = group.leader.context.tokenizer
        grammars = Grammars(tokenizer, self._spec.vocab_size)
        self._engine = engine = self._make_engine(grammars)
        self._reader = Reader(self._spec, tokenizer, grammars, engine.max_len, self._inbox.put)
        hello = m.Hello(
            group=placement.group,
            role=placement.role,
            identity=group.leader.identity,
            pids=group.pids,
            source=group.source,
            pages=engine.pages,
            max_len=engine.max_len,
            notes=self._spec.notes,
            generates=self._spec.generates,
        )
        avoid_pauses()
        signal.signal(signal.SIGTERM, lambda *_: self._outbox.put([m.Draining()]))
        log.info("connecting to the coordinator, with %d pages of KV", engine.pages)
        self._link = CoordinatorLink(config, hello, self._reader.commands.put, self._load)

    def _make_engine(self, grammars: Grammars) -> Engine | EncoderEngine:
        if self._spec.encoder:
            return EncoderEngine(self._group, self._reports.append)
        kind = PoolingEngine if self._spec.pooling else Engine
        return kind(self._group, grammars, self._reports.append, partial(self._inbox.put, None))

    def run(self) -> NoReturn:
        for part in (self._reader.read, self._reader.compile, self._write, self._watch):
            threading.Thread(target=self._or_exit, args=(part,), daemon=True).start()
        self._or_exit(self._step)

    def _or_exit(self, part: Callable[[], NoReturn]) -> NoReturn:
        try:
            part()
        except Exception as error:
            log.info("rank 0 failed", exc_info=True)
            cause = str(error).strip().partition("\n")[0]
            self._group.exit(1, f"{type(error).__name__}: {cause}")

    def _step(self) -> NoReturn:
        busy = False
        while True:
            aborted = set()
            for item in self._arrived(wait=not busy):
                if isinstance(item, m.Abort):
                    aborted.add(item.attempt)  # a cancel brings thousands: look for all at once
                else:
                    self._handle(item)
            if aborted:
                self._engine.abort(aborted.__contains__)
            busy = self._engine.step()
            if self._reports or aborted:
                self._outbox.put(self._reports.copy())
                self._reports.clear()

    def _arrived(self, wait: bool) -> Iterator[Incoming]:
        try:
            yield self._inbox.get(wait, timeout=0.5)
            for _ in range(self._inbox.qsize()):
                yield self._inbox.get()
        except Empty:
            return

    def _handle(self, item: Incoming) -> None:
        engine = self._engine
        match item:
            case Assignment() if isinstance(engine, Engine):
                if item.seq_group.truncated:
                    self._reports.append(m.Truncated(item.seq_group.attempt))
                engine.add(item)
            case Pulled() if isinstance(engine, Engine):
                engine.pulled(item)
            case m.Release(attempt) if isinstance(engine, Engine):
                engine.release(attempt)
            case PooledTasks(tasks) if isinstance(engine, PoolingEngine | EncoderEngine):
                engine.add_pooled(tasks)
            case m.Apply():
                self._group.apply(item)
            case m.Forget(last_stale):
                engine.forget(last_stale)
            case m.Failed() | m.Applied():
                self._reports.append(item)
            case m.Reset(reason):
                log.info("dropping all tasks: %s", reason)
                engine.abort(lambda _: True)
                # A Forget may have been lost. The answer to Hello says which attempts are stale.
                engine.forget(last_stale=-1)
                self._reports.append(item)
            case m.Dismiss(None):
                self._group.exit(0)
            case m.Dismiss(refusal, pinned):
                if follow_cluster(self._config, pinned):
                    refusal = f"{refusal}, or just start this worker again"
                self._group.exit(2, f"the coordinator refused this worker: {refusal}")

    def _write(self) -> NoReturn:
        while True:
            events: list[m.Event] = []
            for item in self._outbox.get():
                if isinstance(item, m.Reset):
                    events = []
                    self._link.rejoin()
                elif isinstance(item, PooledStep):
                    assert self._spec.pooling
                    events += conclude_pooled(item, self._spec.pooling)
                else:
                    events.append(_conclude(item) if isinstance(item, ChoiceState) else item)
            self._link.send(events)

    def _load(self) -> m.Load:
        """A call of a plugin's function counts as a step, so that `step_timeout` bounds it."""
        load, group = self._engine.load(), self._group
        busy = load.busy or bool(group.open_calls)
        return replace(load, steps=load.steps + group.answered_calls, busy=busy)

    def _watch(self) -> NoReturn:
        """Ends a group that is stuck, so that whoever started it can start another."""
        timeout = self._config.step_timeout
        steps, stuck = self._load().steps, 0.0
        while stuck <= timeout:
            # Counting naps, not the clock, leaves out time for which the whole process was stopped.
            time.sleep(0.5)
            load = self._load()
            steps, stuck = load.steps, stuck + 0.5 if load.busy and load.steps == steps else 0.0
        if names := list(self._group.open_calls.values()):
            self._group.exit(1, f"`apply {names[0]}` has not returned for {timeout:g} s")
        self._group.exit(1, f"no step has finished for {timeout:g} s: a rank is stuck")


def _conclude(choice: ChoiceState) -> m.Event:
    try:
        return choice.conclude()
    except Exception as error:
        return failed(choice.seq_group.attempt, error)
