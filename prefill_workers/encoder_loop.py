"""An encoder's scheduler and step loop. Texts run whole, and the CPU stays a step ahead."""

from collections import deque
from collections.abc import Callable

import torch

from model_runtime.step.batch import Batch
from model_runtime.step.encoder_runner import EncoderRunner
from prefill_workers.pooled import PooledStep, PooledTask

# Beside the two under way, these wait in the worker while the coordinator commits answers.
_STEPS_AHEAD = 8
_MOST_TASKS = 16384


class EncoderLoop:
    def __init__(
        self,
        runner: EncoderRunner,
        announce: Callable[[Batch], None],
        report: Callable[[PooledStep], None],
    ) -> None:
        """`announce` hands a batch to the other ranks."""
        self._runner, self._announce, self._report = runner, announce, report
        self._waiting: deque[PooledTask] = deque()
        self._finish: Callable[[], None] | None = None
        self._typical_tokens = float(runner.spec.context) / 4
        self.steps = self.computed_tokens = 0
        self.busy = False

    @property
    def window(self) -> int:
        tasks = _STEPS_AHEAD * self._runner.sizes.prefill_chunk / self._typical_tokens
        return min(max(int(tasks), _STEPS_AHEAD), _MOST_TASKS)

    def add(self, tasks: list[PooledTask]) -> None:
        for task in tasks:
            (self._waiting.appendleft if task.command.urgent else self._waiting.append)(task)

    def abort(self, is_aborted: Callable[[int], bool]) -> None:
        """A task that is in a step is still answered, and the coordinator ignores that."""
        self._waiting = deque(x for x in self._waiting if not is_aborted(x.command.attempt))

    def step(self) -> bool:
        """Runs one turn. False if there was nothing to run and nothing to read."""
        finish = self._finish
        self.busy = bool(self._waiting) or finish is not None
        self._finish = self._queue(*self._schedule()) if self._waiting else None
        if finish:
            finish()
            self.steps += 1
        return self.busy

    def _schedule(self) -> tuple[list[PooledTask], Batch]:
        """A text that is longer than a step has one to itself."""
        waiting, sizes = self._waiting, self._runner.sizes
        tasks: list[PooledTask] = []
        tokens: list[int] = []
        while waiting and len(tasks) < sizes.max_prompts:
            ids = waiting[0].input.ids
            if tasks and len(tokens) + len(ids) > sizes.prefill_chunk:
                break
            tasks.append(waiting.popleft())
            tokens += ids
        self.computed_tokens += len(tokens)
        self._typical_tokens += (len(tokens) / len(tasks) - self._typical_tokens) / 4
        lengths = [len(task.input.ids) for task in tasks]
        seconds = [task.input.second_text for task in tasks] if tasks[0].input.second_text else []
        return tasks, Batch(tokens, lengths, chunk_sizes=lengths, second_texts=seconds)

    def _queue(self, tasks: list[PooledTask], batch: Batch) -> Callable[[], None]:
        self._announce(batch)
        pooled = self._runner.forward(batch)
        values = pooled.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream().record_event() if pooled.is_cuda else None

        def finish() -> None:
            if done is not None:
                done.synchronize()
            self._report(PooledStep(tasks, values.numpy()))

        return finish
