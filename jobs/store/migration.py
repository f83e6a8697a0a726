"""From format 1 to format 2, which adds checksums. It is one transaction, so a kill undoes it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jobs.records import Job
from jobs.store import database
from jobs.store.damage import spare_record
from jobs.store.database import Database, checksum
from jobs.store.files import sha256_of

# A twin that damage has tied to another request gets no checksum, and so is noticed.
_SOUND_TWINS = """
SELECT first, row FROM twins WHERE
(SELECT task FROM rows WHERE rows.row = first) = (SELECT task FROM rows WHERE rows.row = twins.row)
"""


def migrate(folder: Path) -> None:
    with database.opened(folder) as db:
        if database.format_version(db) != 1:
            return
        db.execute("BEGIN IMMEDIATE")
        with db:
            if database.format_version(db) == 1:  # else another process was first
                job = complete_record(db)
                _add_checksums(db)
                db.execute("UPDATE job SET record = ?, checksum = ?", database.encode_job(job))
                db.execute("PRAGMA user_version = 2")


def complete_record(db: Database) -> Job:
    """The record with its input's digest, and its spare copy written. Hold the write lock."""
    job = database.read_record(db)
    with suppress(FileNotFoundError):  # past intake, only a repair needs the input
        job.input_sha256 = job.input_sha256 or sha256_of(db.folder / "input")
    spare_record.write(db.folder, job)
    return job


def _add_checksums(db: Database) -> None:
    for table in ("job", "rows", "twins", "results"):
        db.execute(f"ALTER TABLE {table} ADD COLUMN checksum INTEGER")
    db.execute("ALTER TABLE rows ADD COLUMN task_checksum INTEGER")
    db.executemany("UPDATE rows SET checksum = ?, task_checksum = ? WHERE row = ?", _of_rows(db))
    db.executemany(
        "UPDATE twins SET checksum = ? WHERE first = ? AND row = ?",
        ((checksum(*twin), *twin) for twin in db.execute(_SOUND_TWINS)),
    )
    results = db.execute("SELECT rowid, row, error, answer FROM results")
    db.executemany(
        "UPDATE results SET checksum = ? WHERE rowid = ?",
        ((checksum(*result), rowid) for rowid, *result in results),
    )


def _of_rows(db: Database) -> Iterator[tuple[int, int, int]]:
    for row, *label, task in db.execute("SELECT row, line, custom_id, chat, task FROM rows"):
        yield checksum(row, *label), checksum(row, task), row
