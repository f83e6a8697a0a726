"""A copy of a job's record beside its database: whose job it is, and what a repair starts from.

It is written only when something changes that a repair could not work out again, so its status and
totals are stale.
"""

import os
from pathlib import Path

import msgspec

from jobs.records import Damaged, Job
from jobs.store import database
from jobs.store.files import write_private
from protocol.errors import UNDECODABLE

_NAME = "record.json"


def write(folder: Path, job: Job) -> None:
    """For one writer at a time: the job's creator, or the holder of its write lock."""
    if job.spec.urgent:  # it lasts for one request, which should not wait for the disk again
        return
    draft = folder / f".{_NAME}"
    draft.unlink(missing_ok=True)
    write_private(draft, [msgspec.json.encode(database.encode_job(job))])
    os.replace(draft, folder / _NAME)


def read(folder: Path) -> Job | None:
    """None if it is missing, as in format 1, or is damaged itself."""
    try:
        stored = msgspec.json.decode((folder / _NAME).read_bytes(), type=tuple[str, int])
        return database.decode_job(folder.name, stored)
    except (OSError, Damaged, *UNDECODABLE):
        return None
