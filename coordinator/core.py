"""The coordinator's decisions: events in, commands out, with no I/O and no clock of its own.

Commands pile up in each `Group.outbox`, and finished rows in each `OpenJob.answers`.
"""

import logging
from collections.abc import Collection, Iterable

from coordinator.calls import Calls
from coordinator.cluster import Cluster
from coordinator.group import Group
from coordinator.job import OpenJob
from coordinator.ledger import Ledger
from coordinator.quarantine import DEATHS_ALONE_TO_FAIL, DEATHS_TO_SUSPECT, Quarantine
from coordinator.rests import Rests
from coordinator.roles import Roles
from coordinator.router import Router
from coordinator.tasks import DECODING, HELD, PREFILLING, PULLING, QUEUED, OpenRow, Task
from protocol import messages as m
from protocol.config import Config
from protocol.errors import WORKER_CRASHED, Failure

log = logging.getLogger(__name__)

# Bounds on rows and on their input bytes, shared equally by the jobs.
QUEUED_ROWS, QUEUED_BYTES = 4096, 8 << 20
IN_FLIGHT_ROWS, IN_FLIGHT_BYTES = 1 << 17, 128 << 20
IN_FLIGHT_GROUPS = 64  # what those two can keep full; they grow with a larger cluster
FAILED_PULLS_TO_FAIL = 10


class Core:
    def __init__(self, config: Config, model: str, epoch: int) -> None:
        self.cluster = Cluster(config, model)
        self.jobs: dict[str, OpenJob] = {}
        self.calls = Calls()
        self.roles = Roles()
        self._ledger = Ledger(epoch)
        self._router = Router(self._ledger)
        self._rests = Rests(self.cluster)
        self._quarantine = Quarantine(self._rests)
        self._forget: m.Forget | None = None  # of the last `apply`

    # Jobs

    def open_job(self, name: str, urgent: bool = False) -> OpenJob:
        job = self.jobs[name] = OpenJob(name, urgent)
        return job

    def close_job(self, job: OpenJob) -> None:
        """Forgets the job, and aborts whatever it still has running."""
        del self.jobs[job.name]
        job.cancelled = True
        if job.running:
            for task in [task for task in self._ledger.tasks.values() if task.row.job is job]:
                self._ledger.end(task)

    def reopen_job(self, job: OpenJob) -> OpenJob:
        """The same job without any of its rows."""
        self.close_job(job)
        emptied = self.open_job(job.name, job.urgent)
        emptied.generated = job.generated
        self._rests.hand_over(job, emptied)
        return emptied

    def room(self, job: OpenJob) -> tuple[int, int]:
        """How many more rows and bytes the job may add. One row may overshoot the bytes."""
        jobs = len(self.jobs)
        share = max(len(self.cluster.groups) / IN_FLIGHT_GROUPS, 1) / jobs
        rows_left = int(IN_FLIGHT_ROWS * share) - job.rows
        bytes_left = int(IN_FLIGHT_BYTES * share) - job.bytes
        rows = min(QUEUED_ROWS // jobs + 1 - job.counts[QUEUED], rows_left)
        size = min(QUEUED_BYTES // jobs - job.queued_bytes, bytes_left)
        return (rows, size) if rows > 0 and size > 0 else (0, 0)

    # Groups

    def join(self, hello: m.Hello) -> Group:
        """For a Hello that `cluster.refusal` lets in, under an id that no live group has."""
        others = self._working()
        group = self.cluster.add(hello)
        self.roles.place(group, others)
        self._rests.group_joined()
        if self._forget:  # other groups may still hold KV from before the call
            group.outbox.append(self._forget)
        log.info("group %s joined as %s", group.id, hello.role)
        return group

    def apply(self, call: str, name: str, pool: str | None) -> None:
        groups = self.cluster.groups.values()
        self.calls.start(call, name, pool, groups)
        self._forget = m.Forget(last_stale=self._ledger.last_attempt)
        for group in groups:  # those outside the pool too, which cache the KV that it sends
            group.outbox.append(self._forget)

    def lose(self, group: Group, reason: str, died: bool = True) -> None:
        """Requeues a group's work. Without `died`, only its connection broke."""
        log.warning("group %s is %s: %s", group.id, "dead" if died else "cut off", reason)
        self._expel(group, m.Reset(reason), reason, died)
        tasks = list(group.tasks.values())
        if died:
            self._blame(group, tasks)
        suspects: list[Task] = []
        for task in reversed(tasks):  # each goes to the front, so the oldest ends up first
            if not task.row.missing:
                continue
            if task.quarantined or task.row.deaths >= DEATHS_TO_SUSPECT:
                self._ledger.end(task)
                task.row.job.counts[QUEUED] += len(successors := task.successors(task.open))
                suspects += successors
            elif task.stage == PULLING and task.source is not group:
                self._ledger.unbind(task)
                task.row.job.held.appendleft(task)
            else:
                self._restart(task)
        self._quarantine.add(suspects)

    def _blame(self, group: Group, tasks: list[Task]) -> None:
        running: dict[OpenRow, None] = {
            task.row: None
            for task in tasks
            if task.stage in (PREFILLING, PULLING) or task.decoder is group
        }
        for row in running:
            row.deaths_alone += len(running) == 1 and row.deaths >= DEATHS_TO_SUSPECT
            row.deaths += 1
            if row.deaths_alone >= DEATHS_ALONE_TO_FAIL:
                message = (
                    f"this row crashed or hung a worker {row.deaths} times, "
                    f"{row.deaths_alone} of them while it ran alone (last: group {group.id})"
                )
                self._ledger.fail(row, Failure(WORKER_CRASHED, message))
        jobs = {row.job for row in running}
        # A job is first found out when its rows go down again with no other job beside them.
        proven = len(jobs) == 1 and any(row.deaths >= DEATHS_TO_SUSPECT for row in running)
        for job in jobs:
            if proven or job.crashes:
                self._rests.crashed(job)

    def _expel(self, group: Group, farewell: m.Reset | m.Dismiss, why: str, died: bool) -> None:
        group.farewell = farewell
        self.cluster.remove(group, died)
        self.calls.lose(group, why)
        self._retire(group)

    def _retire(self, group: Group) -> None:
        self._quarantine.vacate(group)
        for job in self.jobs.values():
            job.disown(group)

    def _working(self) -> list[Group]:
        return [group for group in self.cluster.groups.values() if not group.draining]

    # Events

    def handle(self, group: Group, events: Iterable[m.Event]) -> None:
        group.heard_at = self.cluster.now
        tasks, ledger = group.tasks, self._ledger
        for event in events:
            # Every row brings the first three, and a class pattern costs several times as much.
            if type(event) is m.Finished:
                if (task := tasks.get(event.attempt)) and event.choice.index in task.open:
                    ledger.finish(task, event)
            elif type(event) is m.Decoding:
                task = tasks.get(event.attempt)
                if task and group is task.decoder and task.stage != DECODING:
                    ledger.decoding(task, event.kv_bytes)
            elif type(event) is m.Held:
                task = tasks.get(event.attempt)
                if task and task.stage == PREFILLING and task.decoder is None:
                    ledger.hold(task, group, event.handoff)
                    (self._quarantine.held if task.quarantined else task.row.job.held).append(task)
            elif (attempt := getattr(event, "attempt", None)) is not None:
                if task := tasks.get(attempt):
                    self._off_the_usual_path(task, group, event)
            elif isinstance(event, m.Load):
                group.report(event, self.cluster.now)
            elif isinstance(event, m.Applied):
                self.calls.answer(group, event)
            elif isinstance(event, m.Draining):
                group.draining = True
                self._retire(group)

    def _off_the_usual_path(self, task: Task, group: Group, event: m.Event) -> None:
        match event:
            case m.Checkpoint() if event.choice in task.open:
                task.checkpoint(event.choice, event.start, event.generation)
            case m.Preempted() if task.stage in (HELD, PULLING):
                self._restart(task)  # evicted; a pull under way may or may not have got it all
            case m.Preempted() if task.stage == PREFILLING or group is task.decoder:
                choices = task.open.intersection(event.choices)
                self._ledger.settle(task, choices)
                self._requeue(task, choices)
            case m.PullFailed() if task.stage == PULLING:
                self._pull_failed(task, group, event.reason)
            case m.Truncated():
                task.row.truncated = True
            case m.Failed():
                self._ledger.fail(task.row, event.failure)

    def _pull_failed(self, task: Task, group: Group, reason: str) -> None:
        assert task.source
        row = task.row
        row.failed_pulls += 1
        message = f"group {group.id} could not pull KV from group {task.source.id}: {reason}"
        if row.failed_pulls < FAILED_PULLS_TO_FAIL:
            log.log(logging.WARNING if row.failed_pulls == 3 else logging.DEBUG, "%s", message)
            self._restart(task)
        else:
            self._ledger.fail(row, Failure("kv_transfer_failed", message))

    def _restart(self, task: Task) -> None:
        self._ledger.end(task)
        self._requeue(task, task.open)

    def _requeue(self, task: Task, choices: Collection[int]) -> None:
        job, successors = task.row.job, task.successors(choices)
        job.counts[QUEUED] += len(successors)
        quarantined = task.quarantined and task.row.deaths >= DEATHS_TO_SUSPECT
        if quarantined and not self._quarantine.groups:
            self._quarantine.add(successors)
            return
        for successor in reversed(successors):
            successor.quarantined = quarantined
            (self._quarantine.queue if quarantined else job.retries).appendleft(successor)

    # Time and dispatch

    def tick(self, clock: float) -> None:
        """Call it several times a second, with any monotonic clock."""
        self.cluster.advance(clock)
        for group, reason in self.cluster.overdue():
            self.lose(group, reason)
        if not self.cluster.groups and not self.jobs:
            self.cluster.forget_identity()
        queued = sum(job.counts[QUEUED] for job in self.jobs.values())
        held = sum(job.counts[HELD] for job in self.jobs.values())
        if moved := self.roles.steer(self._working(), queued, held, self.cluster.now):
            self._quarantine.vacate(moved)

    def dispatch(self) -> None:
        """Spends whatever credit the groups have. Call it after each round of events."""
        groups, jobs, max_len = self._working(), self.jobs.values(), self.cluster.max_len
        self._quarantine.advance(groups, jobs)
        reserved = self._quarantine.groups
        free = [group for group in groups if group not in reserved] if reserved else groups
        decoders = [group for group in free if group.keeps]
        for job in jobs:
            job.backlog = job.unanswered // max(len(decoders), 1)
        # With no decode group to spare, the quarantine first finishes what is already prefilled.
        misfits = self._router.bind_held(jobs, decoders or reserved[-1:])
        if reserved:
            misfits += self._router.run_quarantined(self._quarantine, max_len)
        for task in misfits:
            self._restart(task)
        if decoders:
            resting = self._rests.resting(jobs)
            awake = [job for job in jobs if job not in resting]
            self._router.start_queued(awake, [group for group in free if group.prefills], max_len)
        if len(groups) < len(self.cluster.groups):
            self._drain(anyone_decodes=any(group.keeps for group in groups))

    def _drain(self, anyone_decodes: bool) -> None:
        for group in [group for group in self.cluster.groups.values() if group.draining]:
            for task in [task for task in group.tasks.values() if task.stage == HELD]:
                # Only quarantine groups pull a suspect, and there may be none until this one goes.
                if not (self._quarantine.groups if task.quarantined else anyone_decodes):
                    self._restart(task)
            if not group.tasks:
                log.info("group %s has drained", group.id)
                self._expel(group, m.Dismiss(), "it drained", died=False)
