"""Moves one job's rows from the store to the core, and its answers back."""

import logging
from contextlib import suppress

from coordinator.core import Core
from coordinator.tasks import DECODING, HELD, PREFILLING, PULLING, QUEUED
from coordinator.throughput import ThroughputMeter
from jobs.progress import JobProgress
from jobs.records import Damaged, StoreError
from jobs.store.claim import Claim
from protocol.errors import NON_FINITE_LOGITS, WORKER_CRASHED

log = logging.getLogger(__name__)

COMMIT_SECONDS = 0.25
_COMMIT_ROWS = 4096
_THREAD_ROWS = 1024  # a commit of so many takes long enough for the groups to run dry meanwhile
_RETRY_SECONDS = 1.0
_BROKEN_ROWS_TO_FAIL = 32


class Feed:
    def __init__(self, claim: Claim, core: Core, now: float) -> None:
        self._claim = claim
        self._core = core
        self.job = core.open_job(claim.job.id, claim.job.spec.urgent)
        self._due = now + COMMIT_SECONDS
        self._paused: str | None = None  # why
        self._committing = 0  # how many of the first answers are on their way to the disk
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

    def _broken_model(self) -> str | None:
        """Why the job should end now, if every row so far crashed a worker or had NaN logits.

        Such rows can end long before good ones, so they must also far outnumber those that are
        still decoding. A job that is retried goes through all its rows, since the first may have
        been the bad ones.
        """
        stored, counts = self._claim.job, self.job.counts
        errors = stored.totals.errors
        failed, code = max((errors.get(x, 0), x) for x in (NON_FINITE_LOGITS, WORKER_CRASHED))
        if failed < _BROKEN_ROWS_TO_FAIL or stored.totals.completed or stored.retries:
            return None
        answered = any(answer.failure is None for answer in self.job.answers)
        if answered or failed < 10 * (counts[HELD] + counts[PULLING] + counts[DECODING]):
            return None
        cause = stored.totals.first_errors[code]
        if code == WORKER_CRASHED:
            return f"the first {failed} rows that ran all crashed a worker; the first: {cause}"
        return f"in all of the first {failed} rows that ran, {cause}"

    def _advance(self, now: float) -> None:
        try:
            self._commit_if_due(now)
            if self._claim.job.status == "in_progress":
                self._refill()
            if over := self._claim.job.status == "cancelling" or self._all_answered():
                self.commit()
            if self._claim.job.status == "in_progress" and (cause := self._broken_model()):
                self._end_commit()
                self._claim.fail(cause)
            elif over:
                self._claim.finish()
        except Damaged as error:
            log.error("%s", error)
            with suppress(Damaged):
                self.commit()
            self._claim.give_up(error)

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
