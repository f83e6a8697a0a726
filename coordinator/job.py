"""One job's tasks that wait for a group."""

from collections import deque

from coordinator.group import Group
from coordinator.tasks import DECODING, HELD, PREFILLING, PULLING, QUEUED, STAGES, OpenRow, Task
from jobs.work import Answer, Work

Run = deque[Task]  # neighbours in the plan that have the same `Work.prefix`


class OpenJob:
    """A run with a shared prefix belongs to the first group that takes from it."""

    def __init__(self, name: str, urgent: bool) -> None:
        self.name = name
        self.urgent = urgent
        self.cancelled = False
        self.answers: list[Answer] = []  # for the service to commit
        self.rows = 0  # in flight: taken from the store and not yet answered
        self.bytes = 0
        self.choices = 0  # in its tasks that groups have
        self.generated = 0  # tokens, as checkpoints and finished choices have brought them
        self.unanswered = 0  # rows, with those that are still in the store
        self.backlog = 0  # the same, for each group that decodes
        self.queued_bytes = 0  # of rows that have not started
        self.counts = [0] * len(STAGES)  # tasks
        self.prefill_turn = 0  # when it was last served, for taking turns
        self.decode_turn = 0
        self.crashes = 0  # deaths of groups that were put down to its rows
        self.rests_until = 0.0
        self.retries: deque[Task] = deque()  # these go first
        self.held: deque[Task] = deque()  # may also hold tasks that are over
        self._runs: deque[Run] = deque()
        self._claims: dict[Group, Run] = {}

    @property
    def running(self) -> int:
        counts = self.counts
        return counts[PREFILLING] + counts[HELD] + counts[PULLING] + counts[DECODING]

    def add(self, work: Work) -> None:
        prompts, choices = len(work.requests), range(work.n)
        row = OpenRow(self, work, [], prompts * work.n)
        self.rows += 1
        self.bytes += work.size
        self.queued_bytes += work.size
        self.counts[QUEUED] += prompts
        run = self._run_for(work.prefix)
        for prompt in range(prompts):
            row.choices.append([])
            run.append(Task(row, prompt, choices))

    def _run_for(self, prefix: int) -> Run:
        if self._runs and self._runs[-1][0].row.work.prefix == prefix:
            return self._runs[-1]
        if prefix:
            for run in self._claims.values():
                if run and run[0].row.work.prefix == prefix:
                    return run
        self._runs.append(deque())
        return self._runs[-1]

    def take(self, group: Group, urgent: bool) -> Task | None:
        """The next task that `group` should prefill."""
        if self.retries:
            return self.retries.popleft()
        run = self._claims.get(group) or self._claim(group, urgent)
        if not run:
            return None
        task = run.popleft()
        if not run and self._runs and self._runs[0] is run:
            self._runs.popleft()
        if task.prompt == 0:
            self.queued_bytes -= task.row.work.size
        return task

    def _claim(self, group: Group, urgent: bool) -> Run | None:
        if self._runs:
            if not self._runs[0][0].row.work.prefix:
                return self._runs[0]
            self._claims[group] = self._runs.popleft()
        elif self._claims and (urgent or not group.prefilling):
            # Computing a prefix a second time is better than standing idle.
            self._claims[group] = max(self._claims.values(), key=len)
        return self._claims.get(group)

    def disown(self, group: Group) -> None:
        """Frees the run of a group that will not come back for it."""
        run = self._claims.pop(group, None)
        if run and not any(run is other for other in self._claims.values()):
            self._runs.appendleft(run)
