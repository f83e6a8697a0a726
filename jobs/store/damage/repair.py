"""Rebuilds a damaged job: its rows and plan from its input, around the answers that are intact.

The new database is built aside and goes in at one stroke, so after a kill the repair starts over.
"""

import logging
import os
import sqlite3
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from jobs.input.reader import check_usable
from jobs.records import Damaged, Job, StoreError, Totals
from jobs.store import database
from jobs.store.damage import spare_record
from jobs.store.damage.salvage import intact_answers
from jobs.store.damage.verification import verify
from jobs.store.folders import Folders, sync_folder
from jobs.store.intake import Intake, check_input, exclusive
from jobs.work import Answer
from protocol.config import Config
from protocol.errors import UsageError

log = logging.getLogger(__name__)


def repair(folders: Folders, job_id: str, config: Config) -> Job | None:
    folder = folders.path(job_id)
    if not _damage(folder):
        return None
    with database.storage_errors(folder), exclusive(folder):
        if not (damage := _damage(folder)):  # another process has repaired it
            return None
        try:
            with folders.scratch() as scratch:
                job = _rebuild(folder, scratch / job_id, damage, config)
        except UsageError as error:
            raise StoreError(
                f"job {job_id} is damaged: {damage.cause}. It cannot be repaired: {error}. "
                f"`splitbatch delete {job_id}` removes it"
            ) from error
    kept, left = job.totals.completed, job.totals.rows - job.totals.done
    outcome = f"answers kept: {kept:,}, rows to run: {left:,}"
    log.warning("job %s was damaged (%s) and is repaired; %s", job_id, damage.cause, outcome)
    return job


def _damage(folder: Path) -> Damaged | None:
    try:
        verify(folder)
    except Damaged as error:
        return error
    return None


def _rebuild(folder: Path, draft: Path, damage: Damaged, config: Config) -> Job:
    old = _last_record(folder)
    if not (folder / "input").is_file():
        raise UsageError("its input is missing")
    check_input(folder / "input", old)
    check_usable(folder / "input", config.max_job_bytes)
    database.mark_damaged(folder, damage)  # from here on, nobody writes to it
    draft.mkdir(0o700)
    answers: Iterable[Answer] = ()
    if not _is_foreign(folder):
        answers = intact_answers(_snapshot(folder, draft / "damaged.db"), old.spec.page_bytes)
    database.create(draft, _blank(old))
    with database.opened(draft) as db:
        job = Intake(db, old, config, folder).run(answers)
        if old.planned and job.totals.rows != old.totals.rows:
            raise UsageError(f"its input has {job.totals.rows:,} rows, not {old.totals.rows:,}")
        with database.editing(db) as job:
            if job.totals.done == job.totals.rows:
                database.set_status(job, "completed")
    _install(draft, folder)
    spare_record.write(folder, job)
    (folder / "damaged").unlink()
    return job


def _last_record(folder: Path) -> Job:
    with suppress(Damaged), database.opened(folder) as db:
        return database.read_record(db)
    if job := spare_record.read(folder):
        return job
    raise UsageError("it has no other copy of its record")


def _is_foreign(folder: Path) -> bool:
    """Then its answers pass their checksums, but are to other requests."""
    try:
        with database.opened(folder) as db:
            database.read_record(db)
    except Damaged as error:
        return isinstance(error, database.Foreign)
    return False


def _blank(job: Job) -> Job:
    """As submitted, but it counts as a retry, so that a coordinator claims it anew."""
    return replace(
        job,
        status="validating",
        times={},
        retries=job.retries + 1,
        planned=False,
        error=None,
        totals=Totals(),
        withdrawn=[],
        delivered=False,
    )


def _snapshot(folder: Path, copy: Path) -> Path:
    """A file with the database's pages, including those that are still in the write-ahead log.

    The database itself is read only if SQLite cannot open it, since closing a descriptor of it
    drops the locks of this process's connections.
    """
    path = folder / "job.db"
    with closing(_connect(path)) as source, closing(_connect(copy)) as target:
        with suppress(Damaged), database.job_errors(folder):
            source.execute("BEGIN IMMEDIATE")  # waits for a commit that began before the mark
        source.rollback()
        with suppress(Damaged), database.job_errors(folder):
            source.backup(target)
            return copy
    return path


def _install(draft: Path, folder: Path) -> None:
    """Through SQLite, which keeps other connections right. If it cannot, there are none."""
    path = folder / "job.db"
    with suppress(Damaged), database.job_errors(folder):
        with closing(_connect(draft / "job.db")) as source, closing(_connect(path)) as target:
            source.backup(target)
        return
    for suffix in ("-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    os.replace(draft / "job.db", path)
    sync_folder(folder)


def _connect(path: Path) -> sqlite3.Connection:
    if not path.exists():
        path.touch(0o600)
    return sqlite3.connect(path, timeout=300, isolation_level=None)
