"""Turns a job's input into rows and a plan. Nothing shows until all of it is committed."""

import fcntl
import os
import sqlite3
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from zlib import crc32

from msgspec.structs import replace

from jobs.input.reader import RawRow, check_usable, read_rows
from jobs.records import Job, NotFound, StoreError, Totals
from jobs.store import database, plan
from jobs.store.damage import spare_record
from jobs.store.database import Database, checksum, pack
from jobs.store.files import sha256_of
from jobs.store.images import ImageIntake
from jobs.store.request_seeds import RequestSeeds
from jobs.store.results import record
from jobs.validation.rows import Row, RowParser, repeated_id
from jobs.work import Answer
from model_specs.checkpoint.generation import sampling_defaults
from protocol.config import Config
from protocol.errors import UsageError

_GROUP_ROWS = 5000
_GROUP_BYTES = 4 << 20
# Named, since a migrated table has them in another order.
_ROWS = "rows (row, line, custom_id, form, payload, checksum, payload_checksum)"


def take_in(folder: Path, config: Config) -> Job:
    with database.opened(folder) as db, exclusive(folder):
        job = database.read_job(db)
        if job.planned or job.finished:
            return job
        try:
            with database.job_errors(folder):
                if job.spec.input_file_id or job.retries:  # else it was written just now
                    check_input(folder / "input", job)
                check_usable(folder / "input", config.max_job_bytes)
                return Intake(db, job, config, folder).run()
        except (UsageError, StoreError) as error:
            if not folder.exists():
                raise NotFound(f"job {job.id} was deleted") from None
            with database.editing(db) as job:
                _clear(db)
                if isinstance(error, StoreError):
                    raise  # not the file's fault, so the job stays `validating` for another try
                database.set_status(job, "failed", str(error))
            return job


def check_input(path: Path, job: Job) -> None:
    if job.input_sha256 not in ("", sha256_of(path)):
        raise UsageError(f"the stored input of job {job.id} is damaged; submit the file again")


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """The lock dies with its holder, so a crash leaves nothing to clean up."""
    descriptor = os.open(folder / "input.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _clear(db: sqlite3.Connection) -> None:
    db.execute("DROP INDEX IF EXISTS custom_ids")
    db.execute("DELETE FROM rows")
    db.execute("DELETE FROM results")


def _with_settings(job: Job, config: Config) -> Job:
    """Those that intake writes into the rows."""
    time = config.template_time(job.created_at) if config.template_date else None
    defaults = sampling_defaults(config)
    return replace(job, defaults=defaults, reproducible=config.reproducible, template_time=time)


class Intake:
    def __init__(self, db: Database, job: Job, config: Config, folder: Path) -> None:
        """`folder` has the job's input and images. In a repair, `db` is elsewhere."""
        self._db, self._input = db, folder / "input"
        self._images = ImageIntake(folder, config)
        self._config = config
        # A repair may have another config than the first intake had.
        self._job = job = job if job.planned else _with_settings(job, config)
        self._parser = RowParser(
            job.spec.model, job.seed, job.submitted_at, job.defaults, read_image=self._images.read
        )
        self._seeds = RequestSeeds(job.seed) if job.reproducible else None
        self._planner = plan.Planner(db) if config.prefix_sharing else None
        self._totals = Totals()

    def run(self, answered: Iterable[Answer] = ()) -> Job:
        """Rows that a repair has `answered` already are left out of the plan."""
        db = self._db
        db.execute("PRAGMA synchronous = NORMAL")  # the last commit makes all of them durable
        with database.editing(db):
            _clear(db)
            record(db, self._totals, answered)
        with closing(self._images), closing(self._seeds) if self._seeds else nullcontext():
            self._insert_rows(
                self._images.ahead(read_rows(self._input, self._config.max_job_bytes))
            )
            images = self._images.commit()
        db.execute("PRAGMA synchronous = FULL")
        with database.editing(db) as job:
            self._fail_repeated_ids()
            if self._planner:
                self._planner.write()
            else:
                plan.write_input_order(db)
            job.images = images
            self._open(job)
            spare_record.write(db.folder, job)
        return job

    def _insert_rows(self, rows: Iterator[RawRow]) -> None:
        """A commit needs no interpreter, so it runs on a thread while the next group is parsed."""
        db, committing = self._db, None
        with ThreadPoolExecutor(1, "commit") as thread:
            while True:
                valid, failed = self._parse_group(rows)
                if committing:
                    committing.result()
                if not db.folder.exists():
                    raise NotFound(f"job {db.folder.name} was deleted")
                if not (valid or failed):
                    return
                with ExitStack() as transaction:
                    transaction.enter_context(database.editing(db))
                    database.insert(db, _ROWS, 7, valid)
                    if self._planner:
                        self._planner.flush()
                    self._insert_failed(failed)
                    committing = thread.submit(transaction.pop_all().close)
                valid.clear()

    def _parse_group(self, rows: Iterator[RawRow]) -> tuple[list[object], list[Row]]:
        """The valid rows' columns, end to end, and the failed rows. Both are empty at the end.

        Parsed rows are let go one by one, which spares the collector.
        """
        valid: list[object] = []
        failed = []
        number = before = self._totals.rows
        size = 0
        parse, planner, seeds = self._parser.parse, self._planner, self._seeds
        for number, raw in enumerate(islice(rows, _GROUP_ROWS), before + 1):
            row = parse(number, raw)
            if seeds:
                seeds.reseed(row)
            if row.payload is None:
                failed.append(row)
                continue
            request, packed = row.payload.requests[0], row.packed
            label = number, row.line, row.custom_id, row.form
            valid += label
            # These are `checksum`s, without the calls.
            packed_label = pack(label)
            valid += bytearray(packed), crc32(packed_label), crc32(pack((number, packed)))
            if planner:
                planner.add(number, request, packed)
            size += len(packed) + len(packed_label)
            if size >= _GROUP_BYTES:
                break
        self._totals.rows = number
        return valid, failed

    def _insert_failed(self, rows: list[Row]) -> None:
        for row in rows:
            label = row.number, row.line, row.custom_id, 0
            values = *label, None, checksum(*label), checksum(row.number, None)
            self._db.execute(f"INSERT INTO {_ROWS} VALUES (?, ?, ?, ?, ?, ?, ?)", values)
        answers = (Answer(row.number, failure=row.failure, attempts=0) for row in rows)
        record(self._db, self._totals, answers)

    def _fail_repeated_ids(self) -> None:
        """The index is built last, by one sort: inserting into it row by row would thrash."""
        db = self._db
        with suppress(sqlite3.IntegrityError):  # in most files no id repeats
            db.execute("CREATE UNIQUE INDEX custom_ids ON rows (custom_id)")
            return
        db.execute("CREATE INDEX custom_ids ON rows (custom_id)")
        db.execute(
            "CREATE TEMP TABLE repeats AS "
            "SELECT later.row, later.line, custom_id, earlier.line AS first_line FROM "
            "(SELECT custom_id AS id, min(row) AS first FROM rows GROUP BY 1 HAVING count(*) > 1) "
            "CROSS JOIN rows later ON custom_id = id AND later.row > first "
            "CROSS JOIN (SELECT row, line FROM rows) earlier ON earlier.row = first ORDER BY 1"
        )
        answers = (
            Answer(row, failure=repeated_id(custom_id, line, first_line), attempts=0)
            for row, line, custom_id, first_line in db.execute("SELECT * FROM repeats")
        )
        record(db, self._totals, answers)
        db.executemany(
            "UPDATE rows SET payload = NULL, payload_checksum = ? WHERE row = ?",
            ((checksum(row, None), row) for (row,) in db.execute("SELECT row FROM repeats")),
        )

    def _open(self, job: Job) -> None:
        job.planned = True
        job.defaults, job.reproducible = self._job.defaults, self._job.reproducible
        job.template_time = self._job.template_time
        job.totals = self._totals
        job.has_duplicates = bool(self._db.execute("SELECT 1 FROM duplicates LIMIT 1").fetchone())
        job.other_models = sorted(self._parser.other_models)
        job.ignored_fields = sorted(self._parser.ignored_fields)
        job.unknown_fields = sorted(self._parser.unknown_fields)
        if job.status == "validating":
            database.set_status(job, "in_progress")
