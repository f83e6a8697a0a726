"""Finds the row that crashes workers, by running suspects apart from everything else."""

from collections import deque
from collections.abc import Collection, Sequence

from coordinator.group import Group
from coordinator.job import OpenJob
from coordinator.rests import Rests
from coordinator.tasks import HELD, OpenRow, Task

# Both count deaths between which the row gained no token, so ordinary kills rarely add up.
DEATHS_TO_SUSPECT = 2
DEATHS_ALONE_TO_FAIL = 2
_PARTS = 8  # a crash costs a restart and a clean run very little, so split more than in two


class Quarantine:
    """One cohort of one job's suspects runs at a time, on groups that get no other work."""

    def __init__(self, rests: Rests) -> None:
        self._rests = rests
        self._cohorts: deque[list[Task]] = deque()
        self.queue: deque[Task] = deque()  # of the cohort that runs now
        self.held: deque[Task] = deque()
        self.groups: list[Group] = []  # the first prefills and the last decodes; may be just one

    def add(self, tasks: Sequence[Task]) -> None:
        """Splits tasks that went down together into smaller cohorts: by job, or else by row."""
        by_job: dict[OpenJob, dict[OpenRow, list[Task]]] = {}
        for task in tasks:
            task.quarantined = True
            by_job.setdefault(task.row.job, {}).setdefault(task.row, []).append(task)
        parts = _PARTS if len(by_job) == 1 else 1
        for by_row in by_job.values():
            rows = list(by_row.values())
            for part in reversed(range(min(parts, len(rows)))):
                self._cohorts.appendleft([task for row in rows[part::parts] for task in row])

    def vacate(self, group: Group) -> None:
        """The group has left, is about to, or has changed its pool."""
        if group in self.groups:
            self.groups = []
            if self.queue:
                self._cohorts.appendleft(list(self.queue))
                self.queue.clear()

    def advance(self, groups: Sequence[Group], jobs: Collection[OpenJob]) -> None:
        """Reserves groups, starts each cohort once they are idle, and frees them after the last."""
        while self.held and self.held[0].stage != HELD:
            self.held.popleft()
        if self.queue or self.held:
            self.groups = self.groups or _pick_groups(groups)
            return
        if any(task.quarantined for group in self.groups for task in group.tasks.values()):
            return
        self._rests.trial_ended()
        cohort = self._next_cohort(jobs) if self._cohorts else None
        self.groups = (self.groups or _pick_groups(groups)) if cohort else []
        if cohort and self.groups and not any(group.tasks for group in self.groups):
            self._cohorts.remove(cohort)
            self.queue.extend(cohort)
            self._rests.trial_began(cohort[0].row.job)

    def _next_cohort(self, jobs: Collection[OpenJob]) -> list[Task] | None:
        """Suspects that are likely to be innocent go first."""
        self._cohorts = deque(each for each in self._cohorts if not each[0].row.job.cancelled)
        resting = self._rests.resting(jobs)
        due = [cohort for cohort in self._cohorts if cohort[0].row.job not in resting]
        return min(due, key=lambda cohort: cohort[0].row.job.crashes, default=None)


def _pick_groups(groups: Sequence[Group]) -> list[Group]:
    emptiest = sorted(groups, key=lambda group: group.choices)
    prefill = next((group for group in emptiest if not group.keeps), None)
    decode = next((group for group in emptiest if group.keeps), None)
    if decode and decode.prefills:
        return [decode]
    if prefill and decode:
        return [prefill, decode]
    return [group for group in emptiest if group.keeps and group.prefills][:1]
