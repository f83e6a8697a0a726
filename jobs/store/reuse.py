"""Gives a job's unrun rows the answers that an earlier job has for the same requests.

Both sides are listed in temporary tables and paired by sorting, so memory does not grow with them.
Answers are committed as they are copied, and after a kill the search starts over with the rest.

    wanted    the rows without a result
    offered   the earlier job's answers
    sampled   whether a row has a derived seed. Only then does an answer serve just one row
    name      a hash of the `custom_id`, or 0 if that is only the row's number, which may shift
    cap       `max_tokens`
    room      the most prompt tokens that this cap lets a row keep
    longest   the tokens of an answer's longest choice, or null if its cap has cut anything
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from jobs.records import Damaged, Job, Payload
from jobs.store import database
from jobs.store.database import Database, checksum
from jobs.store.reading import read_answer
from jobs.store.request_key import request_key
from jobs.store.results import record, with_duplicates
from jobs.validation.costs import MAX_CHOICES
from jobs.validation.rows import first_seed
from jobs.work import Answer, Origin
from protocol.errors import UNDECODABLE
from protocol.requests import Sampling
from tokenization.truncation import prompt_limit

_NO_CAP = 2**62
_CUT_SLACK = 16  # tokens by which a chat that is cut may fall short of its limit
_LISTED_AT_ONCE = 1000
_COMMITTED_AT_ONCE = 50_000

_TABLES = """
CREATE TEMP TABLE wanted (row INTEGER PRIMARY KEY, key, sampled, name, cap, room);
CREATE TEMP TABLE offered (
    row INTEGER PRIMARY KEY, key, sampled, name, cap, longest, prompt, origin
);
CREATE TEMP TABLE held (origin);
CREATE TEMP TABLE pairs (row, source, cap_fell);
"""
_UNRUN = """
SELECT row, custom_id, payload, payload_checksum FROM rows
WHERE payload IS NOT NULL AND NOT EXISTS (SELECT 1 FROM results WHERE results.row = rows.row)
"""
_ANSWERED = """
SELECT row, custom_id, payload, payload_checksum, answer, results.checksum
FROM rows CROSS JOIN results USING (row) WHERE error IS NULL
"""
_ANSWERS = "SELECT row, answer, checksum FROM results WHERE error IS NULL"
_ANSWER = f"{_ANSWERS} AND row = ?"

# From the closest likeness to the loosest: what is equal in a pair, and whether an answer that was
# not sampled may serve several rows. Among equals, the nth row gets the nth answer.
_PASSES = (("key, cap, name", False), ("key, cap", True), ("key, name", True), ("key", True))

_decode_payload = msgspec.msgpack.Decoder(Payload).decode


def reuse(folder: Path, earlier_folder: Path, context: int) -> bool:
    """Returns whether the job is now known to have every answer of the earlier one."""
    with database.opened(folder) as db, closing(database.connect(earlier_folder)) as source:
        job = database.read_job(db)
        with database.job_errors(earlier_folder):
            source.execute("BEGIN")  # it may be running
            earlier = database.read_record(source)
        # A pilot has too few rows for their order to tell which is which.
        by_number = job.spec.pilot or earlier.spec.pilot
        ours, theirs = _Rows(db, job, by_number), _Rows(source, earlier, by_number)
        db.executescript(_TABLES)
        _fill(db, "wanted", 6, ours.wanted(context))
        _fill(db, "offered", 8, theirs.offered(context))
        _fill(db, "held", 1, ours.origins())
        # An answer may have come here already, by way of a third job or before a kill.
        db.execute("CREATE TEMP TABLE known AS SELECT row FROM offered WHERE origin IN held")
        db.execute("DELETE FROM offered WHERE sampled AND row IN known")
        _pair(db)
        _commit(db, theirs.copies(db.execute("SELECT * FROM pairs ORDER BY row")))
        with database.editing(db) as job:
            job.searched[earlier.id] = earlier.totals.completed
            job.delivered = False  # the earlier job may now be removed
            if job.totals.done == job.totals.rows and job.status == "in_progress":
                database.set_status(job, "completed")
            else:  # or the coordinator would have to step over them
                db.execute(f"DELETE FROM plan WHERE row IN (SELECT row FROM ({_ANSWERS}))")
        passed_on = "SELECT count(*) FROM (SELECT source FROM pairs UNION SELECT row FROM known)"
        return bool(db.execute(passed_on).fetchone()[0] == earlier.totals.completed)


class _Rows:
    """One job's side of the search."""

    def __init__(self, db: Database, job: Job, by_number: bool) -> None:
        self._db, self._job, self._by_number = db, job, by_number
        self._first_seed = first_seed(job.seed)

    def wanted(self, context: int) -> Iterator[Iterable[object]]:
        for stored in self._db.execute(_UNRUN):
            described, sampling = self._describe(*stored)
            room = prompt_limit(sampling, context) if _yields_to_cap(sampling) else _NO_CAP
            yield *described, room

    def offered(self, context: int) -> Iterator[Iterable[object]]:
        count = 0
        with database.job_errors(self._db.folder):
            answered = self._db.execute(_ANSWERED)
            for row, custom_id, payload, payload_check, packed, check in answered:
                count += 1
                if payload is None:  # a repair has kept the answer to a request that is now refused
                    continue
                answer = read_answer(self._job.id, row, None, packed, check)
                described, sampling = self._describe(row, custom_id, payload, payload_check)
                if _was_cut_by_pool(answer, sampling, context):
                    continue
                longest = _longest(answer, sampling)
                yield *described, longest, answer.prompt_tokens, self._origin(answer).seed
        if count != self._job.totals.completed:
            raise Damaged(self._job.id, "its totals do not match its results")

    def origins(self) -> Iterator[Iterable[object]]:
        for row, packed, check in self._db.execute(_ANSWERS):
            yield [self._origin(read_answer(self._job.id, row, None, packed, check)).seed]

    def copies(self, pairs: Iterable[tuple[int, int, int]]) -> Iterator[Answer]:
        with database.job_errors(self._db.folder):
            for row, source, cap_fell in pairs:
                _, packed, check = self._db.execute(_ANSWER, (source,)).fetchone() or [0, b"", 0]
                answer = read_answer(self._job.id, source, None, packed, check)
                capped = answer.capped and not cap_fell
                yield replace(answer, row=row, capped=capped, origin=self._origin(answer))

    def _describe(
        self, row: int, custom_id: str, stored: bytes, check: int
    ) -> tuple[tuple[object, ...], Sampling]:
        """The columns that `wanted` and `offered` have in common, and the row's settings."""
        try:
            if checksum(row, stored) != check:
                raise ValueError
            payload = _decode_payload(stored)
            sampling = payload.requests[0].sampling
        except (*UNDECODABLE, IndexError):
            raise Damaged(self._job.id, f"row {row} is not as it was stored") from None
        sampled = sampling.seed == self._first_seed + row * MAX_CHOICES
        name = hash(custom_id) if self._by_number or custom_id != f"row-{row}" else 0
        cap = _NO_CAP if sampling.max_tokens is None else sampling.max_tokens
        return (row, bytearray(request_key(payload, sampled)), int(sampled), name, cap), sampling

    def _origin(self, answer: Answer) -> Origin:
        derived = self._first_seed + answer.row * MAX_CHOICES
        return answer.origin or Origin(derived, self._job.submitted_at)


def _fill(db: Database, table: str, width: int, rows: Iterator[Iterable[object]]) -> None:
    db.execute("BEGIN")
    with db:
        while values := list(chain.from_iterable(islice(rows, _LISTED_AT_ONCE))):
            database.insert(db, table, width, values)


def _yields_to_cap(sampling: Sampling) -> bool:
    """Whether the prompt is cut to what `max_tokens` leaves of the context."""
    return sampling.truncate_prompt_tokens == -1


def _was_cut_by_pool(answer: Answer, sampling: Sampling, context: int) -> bool:
    """Whether a small KV pool may have cut its prompt or a choice. Another pool might not."""
    prompt = answer.prompt_tokens if len(answer.choices) == 1 else 0  # or only their sum is known
    if answer.truncated and _yields_to_cap(sampling):
        limit = prompt_limit(sampling, context)
        if limit and prompt < limit - _CUT_SLACK:
            return True
    most = min(_NO_CAP if sampling.max_tokens is None else sampling.max_tokens, context - prompt)
    choices = chain.from_iterable(answer.choices)
    return any(x.finish_reason == "length" and x.completion_tokens < most for x in choices)


def _longest(answer: Answer, sampling: Sampling) -> int | None:
    if answer.truncated and _yields_to_cap(sampling):
        return None
    longest = 0
    for choice in chain.from_iterable(answer.choices):
        if choice.finish_reason == "length":
            return None
        longest = max(longest, choice.completion_tokens)
    return longest


def _pair(db: Database) -> None:
    for equal, shared in _PASSES:
        listing = f"SELECT row, cap, {{}}, {equal} FROM {{}} ORDER BY {equal}, row"
        wanted = db.execute(listing.format("room, sampled", "wanted"))
        offered = db.execute(listing.format("prompt, longest", "offered"))
        with closing(wanted), closing(offered):
            _fill(db, "pairs", 3, _merged(wanted, offered, shared))
        db.execute("DELETE FROM wanted WHERE row IN (SELECT row FROM pairs)")
        db.execute("DELETE FROM offered WHERE sampled AND row IN (SELECT source FROM pairs)")
        db.execute("DELETE FROM offered WHERE key NOT IN (SELECT key FROM wanted)")


def _merged(
    wanted: Iterator[Any], offered: Iterator[Any], shared: bool
) -> Iterator[tuple[int, int, int]]:
    """Both sides are sorted by their columns from the fifth on, in which a pair is equal."""
    offer = next(offered, None)
    for want in wanted:
        like = want[4:]
        while offer and offer[4:] < like:
            offer = next(offered, None)
        if offer is None:
            return
        if offer[4:] == like:
            row, cap, room, sampled = want[:4]
            source, its_cap, prompt, longest = offer[:4]
            if its_cap == cap or (longest is not None and longest <= cap and prompt <= room):
                yield row, source, int(cap < its_cap)
            if sampled or not shared:
                offer = next(offered, None)


def _commit(db: Database, answers: Iterator[Answer]) -> None:
    for first in answers:
        with database.editing(db) as job:
            group = chain([first], islice(answers, _COMMITTED_AT_ONCE - 1))
            record(db, job.totals, with_duplicates(db, group) if job.has_duplicates else group)
