"""A coordinator's hold on one job: work comes out in plan order, and answers go in."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import msgspec

from jobs.records import Conflict, Damaged, Deposed, Job, NotFound
from jobs.store import database
from jobs.store.damage import spare_record
from jobs.store.database import Database, checksum
from jobs.store.epochs import Epochs
from jobs.store.images import StoredImages
from jobs.store.results import record, with_duplicates
from jobs.work import MAX_N, Answer, Work
from protocol.errors import UNDECODABLE, Failure

# A records.Payload. Without a request or a choice, a row would wait for its answer for ever.
_Requests = Annotated[list[msgspec.Raw], msgspec.Meta(min_length=1)]
_Choices = Annotated[int, msgspec.Meta(ge=1, le=MAX_N)]
split_payload = msgspec.msgpack.Decoder(tuple[_Requests, _Choices]).decode

# An image's bytes count for less than text's, or too few scans would be in flight to fill a batch.
_IMAGE_DISCOUNT = 8

_UNRUN = """
SELECT position, row, prefix, payload, payload_checksum FROM plan CROSS JOIN rows USING (row)
WHERE position > ? AND NOT EXISTS (SELECT 1 FROM results WHERE results.row = plan.row)
ORDER BY position LIMIT ?
"""


class Claim:
    """For one thread at a time. A write raises Deposed under a newer coordinator, NotFound once
    the job is deleted, Conflict once it was retried, and StoreError on a full disk. A write that
    raises has changed nothing, and may be repeated. After Damaged, call `give_up`."""

    def __init__(self, folder: Path, db: Database, job: Job) -> None:
        self.job = job  # as of the last write or refresh
        self.exhausted = False  # every unrun row has been taken
        self.damaged: list[Answer] = []  # for rows that `take` could not read; yours to commit
        self._folder = folder
        self._db = db
        self._epoch = job.epoch
        self._retries = job.retries
        self._position = 0
        self._images = StoredImages(folder) if job.images else None
        self._thread = ThreadPoolExecutor(1, "commit")
        self._committing: tuple[Future[None], Job] | None = None
        self._reader: Database | None = None  # for `take`, while that thread has `_db`

    @classmethod
    def take_over(
        cls,
        folder: Path,
        epochs: Epochs,
        owner: str,
        epoch: int,
        fingerprint: str | None,
        precision: str | None,
        reproducible: bool,
    ) -> "Claim":
        db = database.connect(folder)
        try:
            with database.job_errors(folder), database.editing(db) as job:
                # Under the job's lock, so no newer coordinator has claimed it. The job's own epoch
                # cannot tell: it may have been counted in another home.
                epochs.require_newest(owner, epoch)
                if job.spec.owner != owner or not job.runnable:
                    raise Conflict(f"job {job.id} is {job.status} and belongs to {job.spec.owner}")
                job.epoch = epoch
                job.delivered = False  # it may gain answers
                if job.status == "in_progress":  # a cancel computes nothing, so any model will do
                    before = job.precision
                    _hold_to_model(job, fingerprint, precision, reproducible)
                    if job.precision != before:
                        spare_record.write(folder, job)
            if job.error:
                raise Conflict(job.error)
        except BaseException:
            db.close()
            raise
        return cls(folder, db, job)

    def take(self, limit: int, max_bytes: int = 16 << 20) -> list[Work]:
        """The next rows without a result, each once. It stops after the row that fills a bound."""
        taken = []
        wanted = limit + len(self.damaged)
        db = self._reader if self._reader and self._committing else self._db
        with database.job_errors(self._folder):
            cursor = db.execute(_UNRUN, (self._position, limit))
            for position, row, prefix, packed, check in cursor:
                if position <= self._position:
                    raise Damaged(self.job.id, "its plan is out of order")
                self._position = position
                try:
                    if checksum(row, packed) != check:
                        raise ValueError("it fails its checksum")
                    requests, n = split_payload(packed)
                    images = self._images.of(requests) if self._images else None
                except UNDECODABLE as error:
                    message = (
                        f"the row's data is damaged in the job store: {error!s:.200}; "
                        f"`splitbatch retry {self.job.id}` repairs it"
                    )
                    failure = Failure("server_error", message)
                    self.damaged.append(Answer(row, failure=failure, attempts=0))
                    continue
                size = len(packed)
                if images:
                    size += sum(map(len, images.values())) // _IMAGE_DISCOUNT
                taken.append(Work(row, requests, n, size, prefix, images))
                max_bytes -= size
                if max_bytes <= 0:
                    break
            else:
                self.exhausted = len(taken) + len(self.damaged) < wanted
            cursor.close()
        return taken

    def sample(self, count: int) -> list[Work]:
        """Up to so many rows without a result, from the first of them to the plan's end.

        `take` then starts again from the first row without a result.
        """
        rows: dict[int, Work] = {}
        try:
            with database.job_errors(self._folder):
                (end,) = self._db.execute("SELECT coalesce(max(position), 0) FROM plan").fetchone()
            for part in range(count):
                self._position = max(end * part // (count - 1) - 1, 0)
                rows |= {work.row: work for work in self.take(1)}
        finally:
            self._position, self.exhausted = 0, False
        return list(rows.values())

    def commit(self, answers: Sequence[Answer]) -> Job:
        """Stores a group durably. A row that already has a result keeps it."""
        with self._writing() as job:
            self._record(job, answers)
        return job

    def begin_commit(self, answers: Sequence[Answer]) -> None:
        """Leaves the writing and syncing, which need no interpreter, to a thread.

        Until `end_commit`, the answers do not count, and only `take` and `close` may be called.
        """
        self._reader = self._reader or database.connect(self._folder)
        with ExitStack() as transaction:
            job = transaction.enter_context(self._transaction())
            self._record(job, answers)
            self._committing = self._thread.submit(transaction.pop_all().close), job

    @property
    def commit_is_under_way(self) -> bool:
        return bool(self._committing and not self._committing[0].done())

    def end_commit(self) -> None:
        """Waits until the answers are on disk, or raises what `commit` would."""
        assert self._committing
        (written, job), self._committing = self._committing, None
        written.result()
        self.job = job

    def _record(self, job: Job, answers: Sequence[Answer]) -> None:
        rows = with_duplicates(self._db, answers) if job.has_duplicates else answers
        record(self._db, job.totals, rows)

    def finish(self) -> Job:
        """Ends a job once all that `take` can give is committed, or one that is `cancelling`."""
        with self._writing() as job:
            if job.status == "cancelling":
                database.set_status(job, "cancelled")
            elif job.status == "in_progress":
                done, rows = job.totals.done, job.totals.rows
                if done != rows:
                    raise Damaged(job.id, f"its plan gave {done:,} results for {rows:,} rows")
                database.set_status(job, "completed")
        return job

    def fail(self, cause: str) -> None:
        """Ends a job that cannot succeed. Its results stay, and it can be retried."""
        with self._writing() as job:
            if job.status == "in_progress":  # a cancel may have come first
                database.set_status(job, "failed", cause)

    def give_up(self, error: Damaged) -> None:
        """Fails the job, with its answers kept for a repair."""
        database.mark_damaged(self._folder, error)
        self.job.status, self.job.error = "failed", str(error)

    def refresh(self) -> Job:
        """Reads the job again, to see a cancel. It raises what a write would."""
        with database.job_errors(self._folder):
            self.job = self._checked(database.read_job(self._db))
        return self.job

    def close(self) -> None:
        self._thread.shutdown()
        if self._reader:
            self._reader.close()
        self._db.close()
        if self._images:
            self._images.close()

    @contextmanager
    def _writing(self) -> Iterator[Job]:
        with self._transaction() as job:
            yield job
        self.job = job

    @contextmanager
    def _transaction(self) -> Iterator[Job]:
        with database.job_errors(self._folder), database.editing(self._db) as job:
            yield self._checked(job)

    def _checked(self, job: Job) -> Job:
        if not self._folder.exists():
            raise NotFound(f"job {job.id} was deleted")
        if job.epoch != self._epoch:
            raise Deposed(f"job {job.id} has passed to epoch {job.epoch}")
        if job.retries != self._retries:
            raise Conflict(f"job {job.id} was retried, and must be claimed again")
        return job


def _hold_to_model(
    job: Job, fingerprint: str | None, precision: str | None, reproducible: bool
) -> None:
    advice = "submit it again, or start the cluster as it was and retry"
    if fingerprint not in (None, job.spec.fingerprint):
        cause = f"was submitted to another model, or other files of {job.spec.model}"
    elif precision and job.totals.completed and job.precision not in (None, precision):
        cause = f"has answers computed with {job.precision}, but this cluster has {precision}"
    elif reproducible and not job.reproducible:  # so its rows have random seeds
        cause = "was submitted without --reproducible, but this cluster has it"
        advice = f"see that the API has it too, and {advice}"
    else:
        job.precision = precision or job.precision
        return
    database.set_status(job, "failed", f"job {job.id} {cause}; {advice}")
