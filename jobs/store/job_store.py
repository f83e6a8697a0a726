"""The job store: the truth about every job, shared by processes through the home folder.

Any method may raise NotFound or StoreError, and may be called from any thread.
"""

import logging
import os
import secrets
import sqlite3
import time
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from threading import Event
from typing import Any

from msgspec.structs import replace

from jobs.records import (
    Conflict,
    Damaged,
    DiskError,
    ImageChanges,
    Job,
    JobSpec,
    NotFound,
    RowDetail,
    StoreError,
)
from jobs.store import database
from jobs.store.claim import Claim
from jobs.store.damage import spare_record
from jobs.store.epochs import Epochs
from jobs.store.files import FileStore, new_id, read_chunks, write_private
from jobs.store.folders import Folders, sync_folder
from jobs.store.migration import complete_record, migrate
from jobs.store.output import rows as output_rows
from jobs.store.reading import Kind, ResultReader, follow_answers
from jobs.work import Answer
from protocol.config import Config
from protocol.errors import UsageError

log = logging.getLogger(__name__)


class JobStore:
    def __init__(self, home: Path) -> None:
        self.home = home.expanduser().absolute()
        self.files = FileStore(self.home / "files")
        self._folders = Folders(self.home / "jobs", "job")
        self._epochs = Epochs(self.home)

    # Submitting

    def create(
        self,
        spec: JobSpec,
        content: Iterable[bytes] | None = None,
        seed: int | None = None,
        shun: Iterable[Job] = (),
    ) -> Job:
        """A `validating` job, whose input is `content` or else the file `spec.input_file_id`.

        The jobs to `shun` count as searched, so that it reuses none of their present answers.
        """
        seed = secrets.randbits(63) if seed is None else seed
        job = Job(id=new_id("batch_"), spec=spec, seed=seed, created_at=int(time.time()))
        job.searched = {other.id: other.totals.completed for other in shun}
        with self._folders.creating(job.id) as folder:
            if content is None:
                _share(self.files.path(spec.input_file_id), folder / "input")
                job.input_sha256 = self.files.get(spec.input_file_id).sha256
            else:
                job.input_sha256 = write_private(folder / "input", content)
            database.create(folder, job)
            spare_record.write(folder, job)
        return job

    def intake(self, job_id: str, config: Config) -> Job:
        """Reads, validates and plans the input; an unusable file fails the job.

        It blocks for as long as that takes. Call it for any unfinished job that is not `planned`:
        it starts over after a crash, and waits for another caller who is already at it.
        """
        from jobs.store.intake import take_in  # not needed to read a status

        with self._failing_on_damage(job_id):
            return take_in(self._migrated(job_id), config)

    def adopt_images(
        self, job_id: str, earlier_id: str, changed: Container[str], config: Config
    ) -> None:
        """Before `intake`, gives a job the unchanged images of another with the same input."""
        from jobs.store.images import ImageIntake  # not needed to read a status

        folder = self._folders.path(job_id)
        with database.storage_errors(folder), closing(ImageIntake(folder, config)) as images:
            images.adopt(self._folders.path(earlier_id), changed)
            images.commit()

    def keep_table(self, job_id: str, content: Iterable[bytes]) -> None:
        """Keeps the table that the job's rows were made from. The store never reads it."""
        folder = self._folders.path(self.job(job_id).id)
        with database.storage_errors(folder), self._folders.scratch() as scratch:
            write_private(scratch / "table", content)
            os.replace(scratch / "table", folder / "table")
            sync_folder(folder)

    def reuse(self, job_id: str, earlier_id: str, context: int) -> bool:
        """Gives a planned job's unrun rows the answers that another job has for the same requests.

        The caller vouches that both have one model, with this `context`, and that no coordinator
        has the job. Returns whether the job now has every answer of the other. It can be repeated
        after any failure.
        """
        from jobs.store.reuse import reuse  # not needed to read a status

        return reuse(self._migrated(job_id), self._migrated(earlier_id), context)

    # Reading

    def table(self, job_id: str) -> Path | None:
        """What `keep_table` was last given."""
        path = self._folders.path(job_id) / "table"
        return path if path.is_file() else None

    def job(self, job_id: str) -> Job:
        with database.opened(self._folders.path(job_id)) as db:
            return database.read_job(db)

    def identify(self, job_id: str) -> Job:
        """A record to read the job's `spec` from, even if its database cannot be read."""
        return spare_record.read(self._folders.path(job_id)) or self.job(job_id)

    def input_sha256(self, job_id: str) -> str:
        """For format 1 it is worked out once, without migrating the job."""
        if known := self.identify(job_id).input_sha256:
            return known
        with database.opened(self._folders.path(job_id)) as db, db:
            db.execute("BEGIN IMMEDIATE")
            return complete_record(db).input_sha256

    def compare_images(self, job: Job, config: Config) -> ImageChanges:
        """How what its rows' paths and URLs now give differs from what it has stored."""
        from jobs.store.images import compare_images  # not needed to read a status

        with database.storage_errors(folder := self._folders.path(job.id)):
            return ImageChanges() if job.images is None else compare_images(folder, config)

    def ids(self) -> list[str]:
        """Newest first, whether they can be read or not."""
        return self._folders.names()

    def resolve(self, name: str) -> str:
        """The one id that starts with `name`, which may leave out `batch_`; or else `name`."""
        start = name.removeprefix("batch_")
        if not start or self._folders.path(name).exists():
            return name
        found = [job_id for job_id in self.ids() if job_id.startswith(f"batch_{start}")]
        if len(found) > 1:
            raise UsageError(f"{len(found)} jobs start with {name}, such as {', '.join(found[:3])}")
        return found[0] if found else name

    def size(self, job_id: str) -> int:
        """The bytes that the job takes on disk."""
        return self._folders.size(job_id)

    def watch(self, job_id: str) -> Generator[Job, None, None]:
        """The job as it is whenever the next is asked for. Opening is most of what `job` costs."""
        folder = self._folders.path(job_id)
        with database.opened(folder) as db:
            while folder.exists():
                yield database.read_job(db)
        raise NotFound(f"job {job_id} was deleted")

    def jobs(
        self,
        owner: str | None = None,
        *,
        after: str | None = None,
        urgent: bool = False,
        strict: bool = False,
    ) -> Iterator[Job]:
        """Newest first, read lazily, from the one after `after`. Urgent jobs only if asked for.

        A job that cannot be read is named in a warning and left out. With `strict`, a disk that
        lets none be read raises DiskError.
        """
        ids = (job_id for job_id in self.ids() if after is None or job_id < after)
        for job in _readable(ids, self.job, strict):
            if owner in (None, job.spec.owner) and (urgent or not job.spec.urgent):
                yield job

    def identities(self) -> Iterator[Job]:
        """`identify` for each batch job, newest first, so with those that need a repair."""
        jobs = _readable(self.ids(), self.identify, strict=True)
        return (job for job in jobs if not job.spec.urgent)

    def owned_by(self, owner: str) -> Iterator[str]:
        return (job.id for job in self.identities() if job.spec.owner == owner)

    def results(
        self, job_id: str, kind: Kind = "all", as_base64: bool = False
    ) -> Generator[bytes, None, None]:
        """The rows finished so far as JSONL in input order, in chunks of whole lines.

        `as_base64` spares a reader that wants the bytes of vectors from parsing their decimals.
        """
        return output_rows.stream(self._migrated(job_id), self.job(job_id), kind, as_base64)

    def answers(self, job_id: str) -> Generator[Answer, None, None]:
        """The results of a job that has ended, in input order, as they are stored."""
        with database.opened(self._migrated(job_id)) as db:
            for *_, answer in ResultReader(db, database.read_job(db), "all").read():
                yield answer

    def follow(self, job_id: str, stop: Event) -> Generator[Answer, None, None]:
        """The same while the job runs. Raises Conflict unless it completes before `stop`."""
        with database.opened(self._migrated(job_id)) as db:
            yield from follow_answers(db, stop)

    def row(self, job_id: str, custom_id: str) -> RowDetail:
        """The first row with this `custom_id`."""
        with database.opened(self._migrated(job_id)) as db:
            return output_rows.detail(db, database.read_job(db), custom_id)

    # Changing. Follow each with `Progress.announce`, so that the coordinator looks.

    def cancel(self, job_id: str) -> Job:
        """Makes the job `cancelling`, until its coordinator stops it. A finished job stays."""
        with self._editing(job_id) as (_, job):
            if job.status in ("validating", "in_progress"):
                database.set_status(job, "cancelling")
        return job

    def retry(self, job_id: str, config: Config | None = None) -> Job:
        """Reopens a finished job for its failed and unrun rows. Invalid rows stay failed.

        A job that completed with every row answered is returned as it is. One that failed during
        intake is `validating` again, and needs `intake`. A damaged job is repaired, in any state.
        """
        if repaired := self.repair(job_id, config or Config()):
            return repaired
        with self._editing(job_id) as (db, job):
            if not job.finished:
                raise Conflict(f"job {job_id} is still {job.status}; wait for it or cancel it")
            if job.status == "completed" and not job.totals.failed:
                return job
            if job.planned:
                _clear_failures(db, job)
            job.retries += 1
            job.delivered = False
            job.times.clear()
            job.withdrawn.clear()
            database.set_status(job, "in_progress" if job.planned else "validating")
        return job

    def repair(self, job_id: str, config: Config) -> Job | None:
        """Checks all that the job has stored, and returns None if it is sound.

        A damaged job is rebuilt from its input and its intact answers, and is then `in_progress`,
        or `completed` if no row is left to run. One that cannot be rebuilt raises StoreError.
        """
        from jobs.store.damage.repair import repair  # not needed to read a status

        return repair(self._folders, job_id, config)

    def mark_delivered(self, seen: Job) -> None:
        """Records that a job's answers are safe elsewhere, unless it has more than were `seen`."""
        with self._editing(seen.id) as (_, job):
            job.delivered = job.totals.completed == seen.totals.completed

    def respecify(self, job_id: str, **changes: Any) -> Job:
        """Changes fields of the job's spec, of those that its rows and answers do not depend on."""
        with self._editing(job_id) as (db, job):
            job.spec = replace(job.spec, **changes)
            spare_record.write(db.folder, job)
        return job

    def withdraw(self, job_id: str, kind: str) -> None:
        """Marks one of the job's result files as deleted. The rows stay."""
        with self._editing(job_id) as (_, job):
            job.withdrawn = sorted({*job.withdrawn, kind})

    def delete(self, job_id: str) -> None:
        """Removes a job in any state."""
        self._folders.remove(job_id)

    # Coordinating

    def next_epoch(self, owner: str) -> int:
        """For a coordinator that has just won the lease: above every earlier one, from 1."""
        return self._epochs.advance(owner)

    def claim(
        self,
        job_id: str,
        owner: str,
        epoch: int,
        fingerprint: str | None = None,
        precision: str | None = None,
        reproducible: bool = False,
    ) -> Claim:
        """Takes over a `runnable` job and locks out earlier coordinators.

        Raises Deposed if there is a newer one, and Conflict if the job is not `owner`'s or not
        runnable. A job submitted to a model other than `fingerprint`, or that has answers in
        another `precision`, is failed, with a Conflict. So is one that lacks the seeds of a
        `reproducible` cluster.
        """
        with self._failing_on_damage(job_id):
            folder = self._migrated(job_id)
            return Claim.take_over(
                folder, self._epochs, owner, epoch, fingerprint, precision, reproducible
            )

    def _migrated(self, job_id: str) -> Path:
        """The job's folder, in today's format. Reading a status does without, and stays quick."""
        folder = self._folders.path(job_id)
        migrate(folder)
        return folder

    @contextmanager
    def _editing(self, job_id: str) -> Iterator[tuple[database.Database, Job]]:
        with database.opened(self._migrated(job_id)) as db, database.editing(db) as job:
            yield db, job

    @contextmanager
    def _failing_on_damage(self, job_id: str) -> Iterator[None]:
        """For work that would otherwise be tried again for ever."""
        try:
            yield
        except Damaged as error:
            database.mark_damaged(self._folders.path(job_id), error)
            raise


def _readable(ids: Iterable[str], read: Callable[[str], Job], strict: bool) -> Iterator[Job]:
    fault, any_read = None, False
    for job_id in ids:
        try:
            job = read(job_id)
        except NotFound:
            continue
        except StoreError as error:  # one damaged job must not hide the rest
            fault = error if isinstance(error, DiskError) else fault
            warn_once(str(error))
            continue
        any_read = True
        yield job
    if strict and fault and not any_read:  # it must not pass for having no jobs
        raise fault


@lru_cache(1024)
def warn_once(message: str) -> None:
    """Jobs are listed again and again."""
    log.warning("%s", message)


def _share(source: Path, target: Path) -> None:
    with suppress(OSError):  # not every file system has hard links
        os.link(source, target)
        return
    write_private(target, read_chunks(source))


def _clear_failures(db: sqlite3.Connection, job: Job) -> None:
    db.execute(
        "DELETE FROM results WHERE error IS NOT NULL "
        "AND (SELECT payload IS NOT NULL FROM rows WHERE rows.row = results.row)"
    )
    job.totals.errors = dict(
        db.execute("SELECT error, count(*) FROM results WHERE error IS NOT NULL GROUP BY error")
    )
    job.totals.failed = sum(job.totals.errors.values())
    for code in job.totals.first_errors.keys() - job.totals.errors.keys():
        del job.totals.first_errors[code]
