"""The prefill stage of a decoder that pools: such a prompt ends with its last chunk."""

from collections.abc import Callable
from dataclasses import dataclass, field

from model_runtime.step.loop import Output
from prefill_workers.pooled import PooledStep, PooledTask
from prefill_workers.scheduler import ChunkInFlight, PrefillScheduler
from tokenization.sequences import SequenceGroup
from tokenization.tokenizer import Tokenizer


@dataclass(eq=False, slots=True)
class PooledSequence(SequenceGroup):
    """A prompt with no choices, so nothing is drawn for it, or handed on."""

    task: PooledTask = field(kw_only=True)

    def tokens_so_far(self) -> list[int]:
        return self.prompt_ids


class PoolingScheduler(PrefillScheduler):
    report_pooled: Callable[[PooledStep], None]

    def add_pooled(self, tasks: list[PooledTask], tokenizer: Tokenizer) -> None:
        for task in tasks:
            command = task.command
            sequence = PooledSequence(
                attempt=command.attempt,
                request=command.request,
                urgent=command.urgent,
                backlog=command.backlog,
                tokenizer=tokenizer,
                prompt_ids=task.input.ids,
                max_tokens=0,
                matcher=None,
                choices={},
                task=task,
            )
            self.add(sequence, keep=True)

    def _take(self, chunks: list[ChunkInFlight], output: Output) -> None:
        assert output.pooled is not None
        tasks, rows = [], []
        for row, chunk in enumerate(chunks, len(output.pooled) - len(chunks)):
            sequence = chunk.prompt.seq_group
            ended = chunk.first_draw is not None and sequence.attempt in self._started
            if ended and isinstance(sequence, PooledSequence):
                sequence.task.cached_tokens = sequence.cached_tokens
                tasks.append(sequence.task)
                rows.append(row)
        if tasks:
            self.report_pooled(PooledStep(tasks, output.pooled[rows]))
        super()._take(chunks, output)
