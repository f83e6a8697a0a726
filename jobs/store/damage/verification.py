"""Reads all that a job has stored, to find damage before anything relies on it."""

from pathlib import Path

from jobs.records import Damaged, Job
from jobs.store import database
from jobs.store.claim import split_payload
from jobs.store.database import Database, checksum
from jobs.store.images import verify_images
from jobs.store.migration import migrate
from jobs.store.reading import ResultReader
from protocol.errors import UNDECODABLE

# A failed row needs its place too, for a retry.
_UNPLANNED = """
SELECT row FROM rows WHERE payload IS NOT NULL
AND NOT EXISTS (SELECT 1 FROM results WHERE results.row = rows.row AND error IS NULL)
AND row NOT IN (SELECT row FROM plan) AND row NOT IN (SELECT row FROM duplicates)
"""


def verify(folder: Path) -> None:
    """Raises Damaged. A coordinator may go on writing meanwhile."""
    migrate(folder)
    with database.opened(folder) as db:
        with database.editing(db):  # it is not marked, and takes writes
            pass
        db.execute("BEGIN")
        with db:
            job = database.read_record(db)
            (finding,) = db.execute("PRAGMA integrity_check(1)").fetchone()
            if finding != "ok":
                raise Damaged(job.id, finding.splitlines()[-1])
            if job.planned:
                _verify_rows(db, job)
                _verify_results(db, job)
                _verify_plan(db, job)
                verify_images(folder, job)


def _verify_rows(db: Database, job: Job) -> None:
    rows = db.execute(
        "SELECT row, line, custom_id, form, checksum, payload, payload_checksum FROM rows"
    )
    count = 0
    for row, line, custom_id, form, check, payload, payload_check in rows:
        count += 1
        sums = checksum(row, line, custom_id, form), checksum(row, payload)
        if row != count or sums != (check, payload_check) or not _decodes(payload):
            raise Damaged(job.id, f"row {count} is not as it was stored")
    if count != job.totals.rows:
        raise Damaged(job.id, f"it has {count:,} rows instead of {job.totals.rows:,}")


def _decodes(payload: bytes | None) -> bool:
    """Format 1 may have been damaged before it got its checksums."""
    try:
        return payload is None or bool(split_payload(payload))
    except UNDECODABLE:
        return False


def _verify_results(db: Database, job: Job) -> None:
    for _ in ResultReader(db, job, "all").read():
        pass
    counts = db.execute("SELECT count(*), count(error) FROM results").fetchone()
    if counts != (job.totals.done, job.totals.failed):
        raise Damaged(job.id, "its totals do not match its results")


def _verify_plan(db: Database, job: Job) -> None:
    for first, row, check in db.execute("SELECT first, row, checksum FROM duplicates"):
        if checksum(first, row) != check:
            raise Damaged(job.id, "its list of repeated rows fails its checksum")
    if missing := db.execute(_UNPLANNED).fetchone():
        raise Damaged(job.id, f"its plan lacks row {missing[0]}")
    if db.execute("SELECT 1 FROM plan WHERE position < 1").fetchone():
        raise Damaged(job.id, "its plan is out of order")
