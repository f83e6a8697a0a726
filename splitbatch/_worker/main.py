"""Rank 0 of a worker group. Text and sockets have their own threads, off the step loop:

link -> reader (tokenises) -> step loop -> writer (detokenises) -> link

A row with a long grammar leaves the reader for a compiler thread, so that others can pass it.
"""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from queue import Empty, Queue, SimpleQueue
from typing import NoReturn, cast

from msgspec.structs import replace

from decode_workers.handoffs import prepare_decode
from kv_transfer.puller import Pulled
from model_specs.load import load_spec
from prefill_workers.pooled import PooledStep, PooledTasks, conclude_pooled, prepare_pooled
from prefill_workers.prompts import prepare_prefill
from protocol import messages as m
from protocol.config import Config, Placement
from protocol.errors import Failure, RowError
from protocol.link import CoordinatorLink, control_endpoint
from splitbatch._launch.commits import follow_cluster
from splitbatch._worker.engine import Assignment, Engine
from splitbatch._worker.group import Group
from splitbatch._worker.pooling_engines import EncoderEngine, PoolingEngine
from splitbatch._worker.tuning import avoid_pauses, within_openmp_limits
from tokenization.grammars import Grammars
from tokenization.pooled_inputs import PooledInputs
from tokenization.prompts import encode_ahead
from tokenization.sequences import ChoiceState

log = logging.getLogger(__name__)

_ENCODED_AT_ONCE = 64  # prompts: enough for all cores, without keeping the first ones waiting
_POOLED_AT_ONCE = 512  # a step of an encoder takes about as many

# None only wakes the step loop.
Incoming = Assignment | PooledTasks | Pulled | m.Command | m.Failed | m.Applied | None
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
        self._commands: SimpleQueue[list[m.Command]] = SimpleQueue()
        self._to_compile: Queue[m.Prefill | m.Decode | m.Abort] = Queue()
        self._inbox: SimpleQueue[Incoming] = SimpleQueue()
        self._outbox: SimpleQueue[list[Outgoing]] = SimpleQueue()
        self._reports: list[Outgoing] = []  # of this turn of the step loop

        self._group = group = Group(config, placement, self._inbox.put)
        self._spec = group.leader.runner.spec
        self._tokenizer = group.leader.context.tokenizer
        self._grammars = Grammars(self._tokenizer, self._spec.vocab_size)
        self._pooled = PooledInputs(self._tokenizer, self._spec) if self._spec.pooling else None
        self._engine = engine = self._make_engine()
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
        self._link = CoordinatorLink(config, hello, self._commands.put, self._load)

    def _make_engine(self) -> Engine | EncoderEngine:
        if self._spec.encoder:
            return EncoderEngine(self._group, self._reports.append)
        kind = PoolingEngine if self._spec.pooling else Engine
        return kind(
            self._group, self._grammars, self._reports.append, partial(self._inbox.put, None)
        )

    def run(self) -> NoReturn:
        for part in (self._read, self._compile, self._write, self._watch):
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

    def _read(self) -> NoReturn:
        while True:
            commands = self._commands.get()
            if self._pooled:
                self._take_in_pooled(commands, self._pooled)
            else:
                self._take_in_parts(commands)

    def _take_in_pooled(self, commands: list[m.Command], inputs: PooledInputs) -> None:
        """A model that does not generate gets every Prefill here, if only to refuse it."""
        generates = self._spec.generates

        def is_pooled(command: m.Command) -> bool:
            return type(command) is m.Prefill and (
                command.request.sampling.pooling is not None or not generates
            )

        for pooled, run in groupby(commands, is_pooled):
            if not pooled:
                self._take_in_parts(list(run))
            while part := cast(list[m.Prefill], list(islice(run, _POOLED_AT_ONCE))):
                for item in prepare_pooled(part, inputs, self._engine.max_len):
                    self._inbox.put(item)

    def _take_in_parts(self, commands: list[m.Command]) -> None:
        for first in range(0, len(commands), _ENCODED_AT_ONCE):
            self._take_in(commands[first : first + _ENCODED_AT_ONCE])

    def _take_in(self, commands: list[m.Command]) -> None:
        requests = [command.request for command in commands if isinstance(command, m.Prefill)]
        encoded = iter(encode_ahead(self._tokenizer, requests))
        for command in commands:
            if isinstance(command, m.Prefill | m.Decode):
                ids = next(encoded) if isinstance(command, m.Prefill) else None
                if self._is_slow(command):
                    self._to_compile.put(command)
                else:
                    self._inbox.put(self._assignment(command, ids))
                continue
            if isinstance(command, m.Abort) and self._to_compile.unfinished_tasks:
                self._to_compile.put(command)  # its task may be there, and it must follow that
            elif isinstance(command, m.Reset):
                self._drop_uncompiled()
            self._inbox.put(command)

    def _drop_uncompiled(self) -> None:
        """Waits only for the row that is being compiled, which must not follow the Reset."""
        with suppress(Empty):
            while True:
                self._to_compile.get_nowait()
                self._to_compile.task_done()
        self._to_compile.join()

    def _is_slow(self, command: m.Prefill | m.Decode) -> bool:
        try:
            return self._grammars.is_slow(command.request)
        except Exception:  # `_assignment` meets it again, for this row alone
            return False

    def _compile(self) -> NoReturn:
        while True:
            command = self._to_compile.get()
            if isinstance(command, m.Abort):
                self._inbox.put(command)
            else:
                with suppress(Exception):  # as in `_is_slow`
                    self._grammars.compile_ahead(command.request)
                self._inbox.put(self._assignment(command, None))
            self._to_compile.task_done()

    def _assignment(
        self, command: m.Prefill | m.Decode, ids: list[int] | None
    ) -> Assignment | m.Failed:
        tokenizer, grammars = self._tokenizer, self._grammars
        try:
            if isinstance(command, m.Decode):
                return Assignment(command, prepare_decode(command, tokenizer, grammars))
            seq_group = prepare_prefill(
                command, tokenizer, grammars, self._spec.vocab_size, self._engine.max_len, ids
            )
            return Assignment(command, seq_group)
        except Exception as error:
            return _failed(command.attempt, error)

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
        return _failed(choice.seq_group.attempt, error)


def _failed(attempt: int, error: Exception) -> m.Failed:
    """Whatever goes wrong with one row's text fails that row alone."""
    if isinstance(error, RowError):
        return m.Failed(attempt, error.failure)
    log.exception("a row's text could not be handled")
    return m.Failed(attempt, Failure("server_error", f"{type(error).__name__}: {error}"))
