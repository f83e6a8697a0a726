"""One job's SQLite database: its schema, its format version and its transactions.

Hot paths bind blobs as bytearrays, because the sqlite3 module looks for an adapter for any `bytes`.
"""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from zlib import crc32

import msgspec

from jobs.records import Damaged, DiskError, Job, NotFound, Status, StoreError
from protocol.errors import UNDECODABLE

FORMAT_VERSION = 2
# A usual page holds one vector, and costs several system calls. Other answers are small, and the
# scattered writes to their index would grow with the page.
VECTOR_PAGE_BYTES = 16384

# Results arrive in plan order. With `row` as a unique index, not the primary key, they are appended
# and only the small index takes scattered writes.
# A `checksum` covers the columns before it. A payload has its own, since output never reads it.
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN;
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE job (record TEXT NOT NULL, checksum INTEGER);
CREATE TABLE rows (
    row INTEGER PRIMARY KEY, line INTEGER NOT NULL, custom_id TEXT, form INTEGER NOT NULL,
    checksum INTEGER, payload_checksum INTEGER, payload BLOB
);
CREATE TABLE plan (position INTEGER PRIMARY KEY, row INTEGER NOT NULL, prefix INTEGER NOT NULL);
CREATE TABLE duplicates (
    first INTEGER, row INTEGER, checksum INTEGER, PRIMARY KEY (first, row)
) WITHOUT ROWID;
CREATE TABLE results (
    row INTEGER NOT NULL UNIQUE, error TEXT, answer BLOB NOT NULL, checksum INTEGER
);
COMMIT;
"""
# Long enough to wait out the sorting of a huge job.
_LOCK_TIMEOUT = 300.0
_ROWS_PER_INSERT = 100
_DISK_FAULTS = (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN)
# The statements are fixed, so a missing table or a broken constraint is the file's fault too.
_DAMAGE = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_CONSTRAINT,
)

pack = msgspec.msgpack.Encoder().encode


class Database(sqlite3.Connection):
    folder: Path


class Foreign(Damaged):
    """Another job's database is in this job's folder, as after a wrong restore."""


def checksum(*values: object) -> int:
    """MessagePack keeps the values apart, and tells their types.

    It is not a function in SQL, because SQLite would report a Ctrl-C in it as it reports damage.
    """
    return crc32(pack(values))


@contextmanager
def storage_errors(folder: Path) -> Iterator[None]:
    """Turns the failures of a disk into one error that says what to do."""
    try:
        yield
    except (sqlite3.DatabaseError, OSError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        kind = DiskError if isinstance(error, OSError) or code in _DISK_FAULTS else StoreError
        raise kind(
            f"the job store in {folder} cannot be used: {error}. Committed rows are kept; "
            "if the disk is full, free some space and resume"
        ) from error


@contextmanager
def job_errors(folder: Path) -> Iterator[None]:
    """Like `storage_errors`, but raises Damaged where the fault is in this job's database."""
    with storage_errors(folder):
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if is_damage(error, folder / "job.db"):
                raise Damaged(folder.name, error) from error
            raise


def is_damage(error: Exception, path: Path) -> bool:
    code = getattr(error, "sqlite_errorcode", None)
    if code is None:  # text that is not UTF-8, in a value or in SQLite's own message
        return isinstance(error, sqlite3.OperationalError | UnicodeDecodeError)
    if code == sqlite3.SQLITE_READONLY:  # then it is the header that says so
        return os.access(path, os.W_OK)
    return code & 0xFF in _DAMAGE


def mark_damaged(folder: Path, error: Damaged) -> None:
    """Fails the job until it is repaired. The mark is a file: the database may take no writes."""
    with storage_errors(folder):
        (folder / "damaged").touch(0o600)
        (folder / "damaged").write_text(error.cause)


def marked_damage(folder: Path) -> Damaged | None:
    try:
        return Damaged(folder.name, (folder / "damaged").read_text(errors="replace"))
    except FileNotFoundError:
        return None


def create(folder: Path, job: Job) -> None:
    path = folder / "job.db"
    path.touch(0o600)  # SQLite gives its side files the same permissions
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(f"PRAGMA page_size = {job.spec.page_bytes}")
        db.executescript(_SCHEMA)
        db.execute("INSERT INTO job VALUES (?, ?)", encode_job(job))


def connect(folder: Path) -> Database:
    """A connection that one thread at a time may use. Only `read_job` works on format 1 too."""
    path = folder / "job.db"
    with job_errors(folder):
        try:
            db = sqlite3.connect(
                f"{path.as_uri()}?mode=rw",
                uri=True,
                timeout=_LOCK_TIMEOUT,
                isolation_level=None,
                check_same_thread=False,
                factory=Database,
            )
            db.folder = folder
            _prepare(db)
        except sqlite3.DatabaseError:
            if path.exists():
                raise
            if folder.is_dir():  # a job is deleted by renaming its folder
                raise Damaged(folder.name, "job.db is missing") from None
            raise NotFound(f"no job {folder.name}") from None
    return db


def _prepare(db: Database) -> None:
    try:
        version = format_version(db)
        if version < 1:
            raise Damaged(db.folder.name, "job.db has no format version")
        if version > FORMAT_VERSION:
            raise StoreError(
                f"job {db.folder.name} is stored in format version {version}; "
                f"this release reads versions 1 to {FORMAT_VERSION}"
            )
        # A counted row must outlive the machine, not just the process.
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA temp_store = FILE")
        db.execute("PRAGMA cache_size = -16384")
        db.execute(f"PRAGMA journal_size_limit = {64 << 20}")
    except BaseException:
        db.close()
        raise


def format_version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


@contextmanager
def opened(folder: Path) -> Iterator[Database]:
    with job_errors(folder), closing(connect(folder)) as db:
        yield db


def insert(
    db: sqlite3.Connection, table: str, width: int, values: list[object], marks: str = ""
) -> int:
    """`values` holds the rows end to end. A statement for each row would cost twice as much.

    Returns how many went in: one whose key is taken is skipped.
    """
    before = db.total_changes
    marks = marks or f"({','.join('?' * width)})"
    for start in range(0, len(values), width * _ROWS_PER_INSERT):
        part = values[start : start + width * _ROWS_PER_INSERT]
        rows = ",".join([marks] * (len(part) // width))
        db.execute(f"INSERT OR IGNORE INTO {table} VALUES {rows}", part)
    return db.total_changes - before


def encode_job(job: Job) -> tuple[str, int]:
    record = msgspec.json.encode(job).decode()
    return record, checksum(record)


def decode_job(job_id: str, stored: object) -> Job:
    """`stored` is what `encode_job` gave. Format 1 has the record alone."""
    match stored:
        case [str(record), *check] if check in ([], [checksum(record)]):
            try:
                job = msgspec.json.decode(record, type=Job)
            except UNDECODABLE as error:
                raise Damaged(job_id, f"its record does not decode ({error})") from None
            if job.id != job_id:
                raise Foreign(job_id, f"its record is that of {job.id}")
            return job
    raise Damaged(job_id, "its record is missing or fails its checksum")


def read_record(db: Database) -> Job:
    return decode_job(db.folder.name, db.execute("SELECT * FROM job").fetchone())


def read_job(db: Database) -> Job:
    """The record, which a mark of damage overrules."""
    job = read_record(db)
    if damage := marked_damage(db.folder):
        job.status, job.error = "failed", str(damage)
    return job


@contextmanager
def editing(db: Database) -> Iterator[Job]:
    """A write transaction. Changes to the job are committed with all else, or nothing is."""
    db.execute("BEGIN IMMEDIATE")
    with db:
        if damage := marked_damage(db.folder):  # a repair may be copying the database
            raise damage
        job = read_record(db)
        yield job
        db.execute("UPDATE job SET record = ?, checksum = ?", encode_job(job))


def set_status(job: Job, status: Status, error: str | None = None) -> None:
    job.status = status
    job.error = error
    job.times[status] = int(time.time())
