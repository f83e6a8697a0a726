"""Which task goes next, and to which group."""

from collections.abc import Collection, Sequence
from heapq import heapify, heappop, heapreplace
from math import inf

from coordinator.group import Group
from coordinator.job import OpenJob
from coordinator.ledger import Ledger
from coordinator.quarantine import Quarantine
from coordinator.tasks import DECODING, HELD, OVER, QUEUED, Task

MAX_HELD = 4096  # prefill gains nothing by running further ahead of decode
# A job with fewer choices than this in the groups passes one that has over twice as many.
HEAD_START = 16
# It must have at most this many rows left, or it would keep the other from starting any for long.
SMALL_JOB = 256
_LOOKAHEAD = 8  # prompts queued in a group, for each that it has room to decode
_HOMES = 4096  # prefixes whose decode group is remembered
_HOME_SLACK = 2.0  # a prefix's own group may be under this many times the least pressure


def _by_pressure(groups: Sequence[Group]) -> list[tuple[float, int, Group]]:
    heap = [(group.pressure(), place, group) for place, group in enumerate(groups)]
    heapify(heap)
    return heap


def _share(jobs: Collection[OpenJob], groups: Sequence[Group]) -> int:
    """A group's part of the tasks that are not decoding yet. In a job's tail this is below the
    windows, and keeps the first groups to ask from queueing up all that is left."""
    return sum(sum(job.counts[:DECODING]) for job in jobs) // max(len(groups), 1) + 1


def _may_pull(group: Group, share: float = inf) -> bool:
    return group.pulling < group.load.decode_window and group.pulling < share


def _may_prefill(group: Group, share: float = inf, contested: bool = False) -> bool:
    """`contested`: another group could run its tasks, or another job could use its turn."""
    if group.pool == "decode" and group.pulling:  # flexible, and the prefill pool is feeding it
        return False
    if contested and group.keeps and group.prefilling >= _LOOKAHEAD * group.load.decode_window:
        return False  # it is nearly full, so more would only sit there
    return group.prefilling < group.load.prefill_window and group.prefilling < share


class Router:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._turn = 0
        self._homes: dict[int, Group] = {}

    def bind_held(self, jobs: Collection[OpenJob], decoders: Sequence[Group]) -> list[Task]:
        """Gives held tasks to decode groups, job by job in turn. Returns those that fit none."""
        waiting = [job for job in jobs if job.held]
        misfits: list[Task] = []
        if not waiting:
            return misfits
        share = _share(jobs, decoders)
        heap = _by_pressure([group for group in decoders if _may_pull(group, share)])
        while waiting and decoders:
            job = waiting[0] if len(waiting) == 1 else min(waiting, key=_decode_order)
            while heap and not _may_pull(heap[0][2], share):
                heappop(heap)
            if not (heap or job.held[0].urgent):
                break
            task = job.held.popleft()
            if not job.held:
                waiting.remove(job)
            if task.stage != HELD:
                continue
            least = heap[0][2] if heap else min(decoders, key=Group.pressure)
            if group := self._decoder_for(task, least, decoders):
                self._ledger.decode(task, group)
                job.decode_turn = self._turn = self._turn + 1
                if len(heap) > 1:
                    heapreplace(heap, (least.pressure(), heap[0][1], least))
            else:
                misfits.append(task)
        return misfits

    def _decoder_for(self, task: Task, least: Group, decoders: Sequence[Group]) -> Group | None:
        """The group with its KV or its prefix, unless that leaves `least` short of work."""
        assert task.handoff and task.source
        prefix = task.row.work.prefix
        home = task.source if task.source.keeps else self._homes.get(prefix)
        group = least
        if (
            home
            and least.tasks
            and _may_pull(home)
            and home.pressure() <= _HOME_SLACK * least.pressure()
            and home in decoders
        ):
            group = home
        length = task.handoff.sealed_tokens + task.handoff.max_tokens
        if length > group.hello.max_len:  # it joined after the task was prefilled
            fitting = [other for other in decoders if length <= other.hello.max_len]
            return next(filter(_may_pull, fitting), None)
        if prefix:
            self._homes[prefix] = group
            if len(self._homes) > _HOMES:
                del self._homes[next(iter(self._homes))]
        return group

    def start_queued(
        self, jobs: Collection[OpenJob], groups: Sequence[Group], max_len: int
    ) -> None:
        """Urgent jobs and head starts go past the windows. Then the job with least running."""
        waiting = [job for job in jobs if job.counts[QUEUED]]
        if not (waiting and groups):
            return
        crowded = len(jobs) > 1 and max(job.choices for job in jobs) > 2 * HEAD_START
        for job in waiting:
            passes = crowded and max(job.unanswered, job.counts[QUEUED]) <= SMALL_JOB
            while job.urgent or (passes and job.choices < HEAD_START):
                if not self._start(job, min(groups, key=Group.pressure), max_len, urgent=True):
                    break
        held = sum(job.counts[HELD] for job in jobs)
        if held >= MAX_HELD:
            return
        share = _share(jobs, groups)
        contested = len(groups) > 1 or len(jobs) > 1
        if held:  # those have the first claim on decode stages
            groups = [group for group in groups if not group.keeps]
        heap = _by_pressure([group for group in groups if _may_prefill(group, share, contested)])
        while heap:
            _, place, group = heap[0]
            if len(waiting) > 1:
                waiting.sort(key=_prefill_order)
            for job in waiting:
                if started := self._start(job, group, max_len, job.urgent):
                    break
            if not (started and _may_prefill(group, share, contested)):
                heappop(heap)
            elif len(heap) > 1:
                heapreplace(heap, (group.pressure(), place, group))

    def _start(self, job: OpenJob, group: Group, max_len: int, urgent: bool) -> bool:
        while task := job.take(group, urgent):
            if task.row.missing:
                task.urgent = urgent
                self._ledger.prefill(task, group, max_len)
                job.prefill_turn = self._turn = self._turn + 1
                return True
            self._ledger.move(task, OVER)
        return False

    def run_quarantined(self, quarantine: Quarantine, max_len: int) -> list[Task]:
        """Like the two above, for the suspects and the groups that are reserved for them."""
        prefill, decode = quarantine.groups[0], quarantine.groups[-1]
        misfits = []
        while quarantine.held and _may_pull(decode):
            task = quarantine.held.popleft()
            if task.stage != HELD:
                continue
            if self._decoder_for(task, decode, [decode]):
                self._ledger.decode(task, decode)
            else:
                misfits.append(task)
        while quarantine.queue and _may_prefill(prefill):
            task = quarantine.queue.popleft()
            if task.row.missing and not task.row.job.cancelled:
                task.urgent = task.row.job.urgent
                self._ledger.prefill(task, prefill, max_len)
            else:
                self._ledger.move(task, OVER)
        return misfits


def _prefill_order(job: OpenJob) -> tuple[int, int]:
    return job.choices, job.prefill_turn


def _decode_order(job: OpenJob) -> tuple[bool, int]:
    return not job.held[0].urgent, job.decode_turn
