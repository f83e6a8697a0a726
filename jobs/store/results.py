"""Puts answers into a job's `results` table, and keeps its totals in step."""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec
from msgspec.structs import replace

from jobs.records import Damaged, Totals
from jobs.store import database
from jobs.store.database import Database, checksum
from jobs.work import Answer
from protocol.errors import Failure

_MAX_MESSAGE = 300
_RECORDED_AT_ONCE = 100
_RECORD_OVERHEAD = 100  # bytes of a result beside its answer
_DUPLICATES = "SELECT row, checksum FROM duplicates WHERE first = ?"

_encode = msgspec.msgpack.Encoder().encode


def record(db: sqlite3.Connection, totals: Totals, answers: Iterable[Answer]) -> None:
    """Inserts and counts results, but for rows that have one."""
    rest = iter(answers)
    limit = db.getlimit(sqlite3.SQLITE_LIMIT_LENGTH) - _RECORD_OVERHEAD
    while part := list(islice(rest, _RECORDED_AT_ONCE)):
        values: list[object] = []
        for answer in part:
            packed = _encode(answer)
            if len(packed) > limit:  # SQLite would refuse the whole commit, at every try
                answer = part[len(values) // 4] = _too_large(answer, len(packed), limit)
                packed = _encode(answer)
            code = answer.failure.code if answer.failure else ""  # None is far slower to bind
            row = answer.row
            values += row, code, bytearray(packed), checksum(row, code or None, packed)
        new = database.insert(db, "results", 4, values, "(?, nullif(?, ''), ?, ?)")
        if new < len(part):  # those that went in have the highest rowids
            first = {answer.row: answer for answer in reversed(part)}
            newest = db.execute("SELECT row FROM results ORDER BY rowid DESC LIMIT ?", (new,))
            # Any other row is damage, and leaves the totals short for `finish` to notice.
            part = [first[row] for (row,) in newest if row in first][::-1]
        _count(totals, part)


def with_duplicates(db: Database, answers: Iterable[Answer]) -> Iterator[Answer]:
    """Each answer, and a copy for every row that the plan left out as a repeat of its row."""
    for answer in answers:
        yield answer
        for row, check in db.execute(_DUPLICATES, (answer.row,)):
            if checksum(answer.row, row) != check:
                raise Damaged(db.folder.name, "its list of repeated rows fails its checksum")
            yield replace(answer, row=row, cached_tokens=answer.prompt_tokens, kv_bytes=0)


def _too_large(answer: Answer, size: int, limit: int) -> Answer:
    message = (
        f"the answer takes {size:,} bytes, and the job store holds {limit:,} for a row; "
        "ask for fewer choices or logprobs"
    )
    return Answer(answer.row, failure=Failure("server_error", message), attempts=answer.attempts)


def _count(totals: Totals, answers: list[Answer]) -> None:
    """Sums are kept in locals, since a struct's field takes several times as long to set."""
    completed = capped = truncated = prompt = cached = kv_bytes = generated = reasoning = 0
    cut_off, empty = set(), set()  # rows
    for answer in answers:
        if answer.failure:
            code = answer.failure.code
            totals.failed += 1
            totals.errors[code] = totals.errors.get(code, 0) + 1
            totals.first_errors.setdefault(code, answer.failure.message[:_MAX_MESSAGE])
            continue
        completed += 1
        capped += answer.capped
        truncated += answer.truncated
        prompt += answer.prompt_tokens
        cached += answer.cached_tokens
        kv_bytes += answer.kv_bytes
        for choices in answer.choices:
            for choice in choices:
                generated += choice.completion_tokens
                reasoning += choice.reasoning_tokens
                # A row that only scores its prompt asked for no tokens, so it lost none.
                if choice.finish_reason == "length" and choice.completion_tokens > 0:
                    cut_off.add(answer.row)
                if not (choice.tool_calls or choice.text.strip() or choice.pooled):
                    empty.add(answer.row)
    totals.completed += completed
    totals.capped += capped
    totals.truncated += truncated
    totals.prompt_tokens += prompt
    totals.cached_tokens += cached
    totals.kv_bytes += kv_bytes
    totals.completion_tokens += generated
    totals.reasoning_tokens += reasoning
    totals.cut_off += len(cut_off)
    totals.empty += len(empty)
