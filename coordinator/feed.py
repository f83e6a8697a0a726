"""Moves one job's rows from the store to the core, and its answers back."""

import logging
from contextlib import suppress

from coordinator.broken_model import broken_model
from coordinator.core import Core
from coordinator.tasks import DECODING, HELD, PREFILLING, PULLING, QUEUED
from coordinator.throughput import ThroughputMeter
from jobs.progress import JobProgress
from jobs.records import Damaged, StoreError
from jobs.store.claim import Claim

log = logging.getLogger(__name__)

COMMIT_SECONDS = 0.25
_COMMIT_ROWS = 4096
_THREAD_ROWS = 1024  # a commit of so many takes long enough for the groups to run dry meanwhile
_RETRY_SECONDS = 1.0
_SAMPLE_ROWS = 8


class Feed:
    def __init__(self, claim: Claim, core: Core, now: float) -> None:
        self._claim = claim
        self._core = core
        self.job = core.open_job(claim.job.id, claim.job.spec.urgent)
        self._due = now + COMMIT_SECONDS
        self._paused: str | None = None  # why
        self._committing = 0  # how many of the first answers are on their way to the disk
        self._sampling = False  # only a sample of the rows runs, to see whether any gets an answer
        self._throughput = ThroughputMeter(claim.job.totals.done)

    @property
    def finished(self) -> bool:
        return self._claim.job.finished

    def look_again(self) -> None:
        """The job has changed in the store."""
        self._due = 0.0

    def pump(self, now: float) -> None:
        """A store that cannot be used pauses the job, and damage to it fails the job.

        Other errors are those of `Claim`.
        """
        if self._paused and now < self._due:
            return
        try:
            self._advance(now)
        except StoreError as error:
            if not self._paused:
                log.error("job %s is paused: %s", self.job.name, error)
            self._paused = f"paused: {error}"
            self._due = now + _RETRY_SECONDS
        else:
            if self._paused:
                log.warning("job %s goes on", self.job.name)
            self._paused = None

    def _advance(self, now: float) -> None:
        try:
            self._commit_if_due(now)
            if self._claim.job.status == "in_progress" and not self._sampling:
                self._refill()
            if over := self._claim.job.status == "cancelling" or self._all_answered():
                self.commit()
            running = self._claim.job.status == "in_progress"
            if running and self._sampling:
                self._judge_sample()
            elif running and broken_model(self._claim.job, self.job):
                self._start_sample()
            elif over:
                self._claim.finish()
        except Damaged as error:
            log.error("%s", error)
            with suppress(Damaged):
                self.commit()
            self._claim.give_up(error)

    def _start_sample(self) -> None:
        """The first rows do not speak for the rest: the plan puts long and similar ones together.

        So all rows in flight go back to the store, and a few from all over the plan run instead.
        """
        self._put_rows_back()
        for work in self._claim.sample(_SAMPLE_ROWS):
            self.job.add(work)
        self._sampling = True

    def _judge_sample(self) -> None:
        if self._claim.job.totals.completed or not self.job.rows:
            self._put_rows_back()
            if cause := broken_model(self._claim.job, self.job):
                self._claim.fail(cause)
            self._sampling = False

    def _put_rows_back(self) -> None:
        """Only around `Claim.sample`, after which the store gives them again."""
        self.commit()
        self.job = self._core.reopen_job(self.job)

    def _all_answered(self) -> bool:
        return self._claim.exhausted and not self.job.rows

    def _commit_if_due(self, now: float) -> None:
        answers = self.job.answers
        # Once another full group waits, so does the coordinator, or answers would pile up.
        if self._claim.commit_is_under_way and len(answers) - self._committing < _COMMIT_ROWS:
            return
        self._end_commit()
        if now >= self._due or len(answers) >= (1 if self.job.urgent else _COMMIT_ROWS):
            self._due = now + COMMIT_SECONDS
            if not answers:
                self._claim.refresh()  # to see a cancel or a newer coordinator without Redis
            elif len(answers) < _THREAD_ROWS or self._paused:  # a pause ends only on a success
                self.commit()
            else:
                self._claim.begin_commit(answers)
                self._committing = len(answers)

    def commit(self) -> None:
        """Returns once every answer is on disk."""
        self._end_commit()
        if self.job.answers:
            self._claim.commit(self.job.answers)
            self.job.answers.clear()

    def _end_commit(self) -> None:
        """The answers of a commit that has failed stay, for the next one."""
        if count := self._committing:
            self._committing = 0
            self._claim.end_commit()
            del self.job.answers[:count]

    def _refill(self) -> None:
        self.job.unanswered = self._claim.job.totals.rows - self._claim.job.totals.done
        rows, size = self._core.room(self.job)
        if rows and not self._claim.exhausted and 8 * rows >= self.job.counts[QUEUED]:
            for work in self._claim.take(rows, size):
                self.job.add(work)
            self.job.answers += self._claim.damaged
            self._claim.damaged.clear()

    def close(self) -> None:
        self._core.close_job(self.job)
        self._claim.close()

    def progress(self, now: float, note: str | None) -> JobProgress:
        """The stages count rows, or for a row that is split up, its parts."""
        totals, job, counts = self._claim.job.totals, self.job, self.job.counts
        left = totals.rows - totals.done
        rate, eta = self._throughput.update(now, job.generated, totals.done, job.running, left)
        return JobProgress(
            queued=max(0, left - job.running - len(job.answers)),
            prefilling=counts[PREFILLING],
            held=counts[HELD],
            pulling=counts[PULLING],
            decoding=counts[DECODING],
            tokens_per_second=rate,
            eta_seconds=eta,
            note=self._paused or note,
        )
