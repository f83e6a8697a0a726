"""Finds the intact answers in a damaged database file.

SQLite reaches a row through the header, the schema and a tree of pages, so one bad page can hide
all of them. This reads each leaf page by itself, and lets the checksums decide what is an answer.
The layout is that of https://www.sqlite.org/fileformat2.html.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jobs.records import Damaged
from jobs.store.database import checksum
from jobs.store.reading import read_answer
from jobs.work import Answer

_TABLE_LEAF = 13
_PAGE_HEADER = 8
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}  # by serial type
_MALFORMED = (IndexError, KeyError, ValueError, struct.error)


def intact_answers(path: Path, page_bytes: int) -> Iterator[Answer]:
    """In any order, and some perhaps twice. Failures are left out, to be run again."""
    with path.open("rb") as file:
        while len(page := file.read(page_bytes)) == page_bytes:
            for offset in _cells(page):
                try:
                    answer = _answer(_values(_record(file, page, offset)))
                except (Damaged, *_MALFORMED):
                    continue
                if answer and not answer.failure:
                    yield answer


def _answer(values: list[int | bytes | None]) -> Answer | None:
    match values:
        case [int(row), None, bytes(packed), int(check)]:
            return read_answer("", row, None, packed, check)
        case [int(row), None, bytes(packed)]:  # format 1
            return read_answer("", row, None, packed, checksum(row, None, packed))
    return None


def _cells(page: bytes) -> tuple[int, ...]:
    """The offsets of a leaf page's records."""
    if page[0] != _TABLE_LEAF:
        return ()
    count = min(int.from_bytes(page[3:5]), (len(page) - _PAGE_HEADER) // 2)
    return struct.unpack_from(f">{count}H", page, _PAGE_HEADER)


def _record(file: BinaryIO, page: bytes, offset: int) -> bytes:
    size, offset = _varint(page, offset)
    _, offset = _varint(page, offset)  # the rowid
    max_local = len(page) - 35  # a longer record goes on in a chain of overflow pages
    min_local = (len(page) - 12) * 32 // 255 - 23
    if size <= max_local:
        return page[offset : offset + size]
    local = min_local + (size - min_local) % (len(page) - 4)
    end = offset + (local if local <= max_local else min_local)
    record, link = bytearray(page[offset:end]), page[end : end + 4]
    seen = set()
    while len(record) < size:
        number = int.from_bytes(link)
        if not number or number in seen:
            raise ValueError("the chain is broken")
        seen.add(number)
        overflow = os.pread(file.fileno(), len(page), (number - 1) * len(page))
        link = overflow[:4]
        record += overflow[4:]
    return bytes(record[:size])


def _values(record: bytes) -> list[int | bytes | None]:
    """Text comes as bytes."""
    start, offset = _varint(record, 0)
    header_end = start
    values: list[int | bytes | None] = []
    while offset < header_end:
        kind, offset = _varint(record, offset)
        if kind == 0:
            values.append(None)
        elif kind in (8, 9):
            values.append(kind - 8)
        else:
            size = (kind - 12) // 2 if kind >= 12 else _INTEGER_BYTES[kind]
            data = record[start : start + size]
            values.append(data if kind >= 12 else int.from_bytes(data, signed=True))
            start += size
    return values


def _varint(data: bytes, offset: int) -> tuple[int, int]:
    """The value, and the offset after it. None of ours needs the ninth byte."""
    value = 0
    for index in range(offset, offset + 8):
        value = value << 7 | data[index] & 0x7F
        if data[index] < 0x80:
            return value, index + 1
    raise ValueError("the number is too long")
