"""Every change of a task's stage, with the commands and the counts that go with it."""

from collections.abc import Collection

from coordinator.group import Group
from coordinator.tasks import DECODING, HELD, OVER, PREFILLING, PULLING, QUEUED, OpenRow, Task
from jobs.work import Answer
from protocol.errors import Failure
from protocol.messages import Abort, Decode, Finished, Handoff, Prefill, Release

_COUNTER_BITS = 40


class Ledger:
    """The tasks that have started and are not over. A task is in its groups' `tasks` too."""

    def __init__(self, epoch: int) -> None:
        self.tasks: dict[int, Task] = {}
        self._attempt = (epoch % (1 << 23)) << _COUNTER_BITS

    @property
    def last_attempt(self) -> int:
        return self._attempt

    def move(self, task: Task, stage: int) -> None:
        """From any stage. Steps that every row takes from a known stage do this for themselves."""
        counts, left = task.row.job.counts, task.stage
        counts[left] -= 1
        counts[stage] += 1
        if left == PREFILLING and task.source:
            task.source.prefilling -= 1
        elif left == PULLING and task.decoder:
            task.decoder.pulling -= 1
        task.stage = stage

    def prefill(self, task: Task, group: Group, max_len: int) -> None:
        row, job = task.row, task.row.job
        job.counts[QUEUED] -= 1
        job.counts[PREFILLING] += 1
        task.stage = PREFILLING
        task.attempt = self._attempt = attempt = self._attempt + 1
        choices = [*task.waiting]
        task.open.update(choices)
        job.choices += len(choices)
        row.attempts.append(attempt)
        if task.tries > row.tries:
            row.tries = task.tries
        self.tasks[attempt] = task
        task.source = group
        if keep := group.keeps:
            task.decoder = group
        group.prefilling += 1
        group.attach(task)
        request = row.work.requests[task.prompt]
        resume = task.saved[choices[0]].generation() if choices[0] in task.saved else None
        group.outbox.append(
            Prefill(
                attempt,
                request,
                choices,
                max_len,
                keep,
                task.urgent,
                resume,
                job.backlog,
                row.work.images,
            )
        )

    def hold(self, task: Task, source: Group, handoff: Handoff) -> None:
        counts = task.row.job.counts
        counts[PREFILLING] -= 1
        counts[HELD] += 1
        task.stage = HELD
        source.prefilling -= 1
        task.handoff = handoff
        task.handed = handoff.choices

    def decode(self, task: Task, group: Group) -> None:
        assert task.handoff and task.source and task.source.hello.source
        job = task.row.job
        job.counts[HELD] -= 1
        job.counts[PULLING] += 1
        task.stage = PULLING
        task.decoder = group
        group.pulling += 1
        group.attach(task)
        request = task.row.work.requests[task.prompt]
        source = task.source.hello.source
        group.outbox.append(
            Decode(task.attempt, request, task.handoff, source, task.urgent, job.backlog)
        )

    def unbind(self, task: Task) -> None:
        """Its decode group died during the pull, and the source still holds the KV."""
        assert task.decoder
        self.move(task, HELD)
        task.decoder.detach(task)
        task.decoder = None

    def decoding(self, task: Task, kv_bytes: int) -> None:
        self.move(task, DECODING)
        task.row.kv_bytes += kv_bytes
        if task.source and task.handed is not None:
            task.source.outbox.append(Release(task.attempt))
            task.handoff = None
            self._detach_source(task)

    def _detach_source(self, task: Task) -> None:
        # Finished for a choice that ended in prefill may come after Held. Until it does, the
        # source's death must take the task down.
        source, handed = task.source, task.handed
        if source and handed and source is not task.decoder and handed.keys() >= task.open:
            source.detach(task)
            task.source = None

    def finish(self, task: Task, event: Finished) -> None:
        row, choice = task.row, event.choice
        choices = row.choices[task.prompt]
        if not choices:
            row.prompt_tokens += event.prompt_tokens
            if event.cached_tokens:
                row.cached_tokens += min(event.cached_tokens, event.prompt_tokens)
        choices.append(choice)
        row.job.generated += choice.completion_tokens
        if choice.index in task.saved:  # its checkpoints were counted as they came
            row.job.generated -= len(task.saved[choice.index].tokens)
        if event.capped:
            row.capped = True
        row.missing -= 1
        self.settle(task, (choice.index,))
        if row.missing:
            row.note_progress()
        else:
            self._answer(row, row.answer())

    def settle(self, task: Task, choices: Collection[int]) -> None:
        """These choices have left the task's groups."""
        task.open.difference_update(choices)
        if not task.open:
            self.end(task, abort=HELD <= task.stage <= PULLING)
        elif task.stage == DECODING:
            self._detach_source(task)

    def end(self, task: Task, abort: bool = True) -> None:
        self.move(task, OVER)
        del self.tasks[task.attempt]
        task.row.job.choices -= len(task.waiting)
        for group in (task.decoder, task.source):
            if group and task.attempt in group.tasks:
                group.detach(task)
                if abort:
                    group.outbox.append(Abort(task.attempt))
        task.source = task.decoder = task.handoff = None

    def fail(self, row: OpenRow, failure: Failure) -> None:
        """Its tasks that are still queued are dropped when their turn comes."""
        if row.missing:
            row.missing = 0
            for attempt in row.attempts:
                if task := self.tasks.get(attempt):
                    self.end(task)
            self._answer(row, Answer(row.work.row, failure=failure, attempts=row.tries))

    def _answer(self, row: OpenRow, answer: Answer) -> None:
        job = row.job
        job.rows -= 1
        job.bytes -= row.work.size
        job.answers.append(answer)
