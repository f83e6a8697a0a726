"""Makes the coordinator's commands ready for the step loop, on two threads.

One tokenises. A row with a long grammar leaves it for the other, which compiles, so that other rows
can pass it.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby, islice
from queue import Empty, Queue, SimpleQueue
from typing import NoReturn, cast

from decode_workers.handoffs import prepare_decode
from model_specs.spec import ModelSpec
from prefill_workers.pooled import PooledTasks, prepare_pooled
from prefill_workers.prompts import prepare_prefill
from protocol import messages as m
from protocol.errors import Failure, RowError
from splitbatch._worker.engine import Assignment
from tokenization.grammars import Grammars
from tokenization.pooled_inputs import PooledInputs
from tokenization.prompts import encode_ahead
from tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ENCODED_AT_ONCE = 64  # prompts: enough for all cores, without keeping the first ones waiting
_POOLED_AT_ONCE = 512  # a step of an encoder takes about as many

Delivered = Assignment | PooledTasks | m.Command | m.Failed


class Reader:
    """`read` and `compile` each need a thread, and both call `deliver`."""

    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        grammars: Grammars,
        max_len: int,
        deliver: Callable[[Delivered], None],
    ) -> None:
        self.commands: SimpleQueue[list[m.Command]] = SimpleQueue()
        self._to_compile: Queue[m.Prefill | m.Decode | m.Abort] = Queue()
        self._spec, self._tokenizer, self._grammars = spec, tokenizer, grammars
        self._max_len, self._deliver = max_len, deliver
        self._pooled = PooledInputs(tokenizer, spec) if spec.pooling else None

    def read(self) -> NoReturn:
        while True:
            commands = self.commands.get()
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
                for item in prepare_pooled(part, inputs, self._max_len):
                    self._deliver(item)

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
                    self._deliver(self._assignment(command, ids))
                continue
            if isinstance(command, m.Abort) and self._to_compile.unfinished_tasks:
                self._to_compile.put(command)  # its task may be there, and it must follow that
            elif isinstance(command, m.Reset):
                self._drop_uncompiled()
            self._deliver(command)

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

    def compile(self) -> NoReturn:
        while True:
            command = self._to_compile.get()
            if isinstance(command, m.Abort):
                self._deliver(command)
            else:
                with suppress(Exception):  # as in `_is_slow`
                    self._grammars.compile_ahead(command.request)
                self._deliver(self._assignment(command, None))
            self._to_compile.task_done()

    def _assignment(
        self, command: m.Prefill | m.Decode, ids: list[int] | None
    ) -> Assignment | m.Failed:
        tokenizer, grammars = self._tokenizer, self._grammars
        try:
            if isinstance(command, m.Decode):
                return Assignment(command, prepare_decode(command, tokenizer, grammars))
            seq_group = prepare_prefill(
                command, tokenizer, grammars, self._spec.vocab_size, self._max_len, ids
            )
            return Assignment(command, seq_group)
        except Exception as error:
            return failed(command.attempt, error)


def failed(attempt: int, error: Exception) -> m.Failed:
    """Whatever goes wrong with one row's text fails that row alone."""
    if isinstance(error, RowError):
        return m.Failed(attempt, error.failure)
    log.exception("a row's text could not be handled")
    return m.Failed(attempt, Failure("server_error", f"{type(error).__name__}: {error}"))
