"""From format 1 to format 2, which adds checksums and renames a table and two columns.

It is one transaction, so a kill undoes it.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jobs.records import Job
from jobs.store import database
from jobs.store.damage import spare_record
from jobs.store.database import Database, checksum
from jobs.store.files import sha256_of

# A duplicate that damage has tied to another request gets no checksum, and so is noticed.
_SOUND_DUPLICATES = """
SELECT first, row FROM duplicates WHERE
(SELECT payload FROM rows WHERE rows.row = first)
= (SELECT payload FROM rows WHERE rows.row = duplicates.row)
"""


def migrate(folder: Path) -> None:
    with database.opened(folder) as db:
        if database.format_version(db) != 1:
            return
        db.execute("BEGIN IMMEDIATE")
        with db:
            if database.format_version(db) == 1:  # else another process was first
                job = complete_record(db)
                _rename(db)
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


def _rename(db: Database) -> None:
    db.execute("ALTER TABLE twins RENAME TO duplicates")
    db.execute("ALTER TABLE rows RENAME COLUMN task TO payload")
    db.execute("ALTER TABLE rows RENAME COLUMN chat TO form")


def _add_checksums(db: Database) -> None:
    for table in ("job", "rows", "duplicates", "results"):
        db.execute(f"ALTER TABLE {table} ADD COLUMN checksum INTEGER")
    db.execute("ALTER TABLE rows ADD COLUMN payload_checksum INTEGER")
    db.executemany("UPDATE rows SET checksum = ?, payload_checksum = ? WHERE row = ?", _of_rows(db))
    db.executemany(
        "UPDATE duplicates SET checksum = ? WHERE first = ? AND row = ?",
        ((checksum(*pair), *pair) for pair in db.execute(_SOUND_DUPLICATES)),
    )
    results = db.execute("SELECT rowid, row, error, answer FROM results")
    db.executemany(
        "UPDATE results SET checksum = ? WHERE rowid = ?",
        ((checksum(*result), rowid) for rowid, *result in results),
    )


def _of_rows(db: Database) -> Iterator[tuple[int, int, int]]:
    for row, *label, payload in db.execute("SELECT row, line, custom_id, form, payload FROM rows"):
        yield checksum(row, *label), checksum(row, payload), row
