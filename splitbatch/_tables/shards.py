"""One of a job array's parts. Each of its output rows has a mark that says where it belongs."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from splitbatch._tables.lines import whole_lines

COLUMN = "splitbatch_shard"

_MARK = re.compile(r"row (\d+)/(\d+) shard (\d+)/([1-9]\d*) input (\w+)(?: model (\w+))?")
_ROW_NUMBER = re.compile(rb'\{"id":"batch_req_\w+(\w{16})"')
_MODEL = b'"system_fingerprint":"'


class Shard(msgspec.Struct, frozen=True):
    """Rows that are neighbours, so shared prefixes stay together and an edit moves few rows."""

    index: int
    count: int
    total: int  # rows of the whole input
    digest: str  # of the whole input, the options that make its requests, and a run's settings

    @property
    def indices(self) -> range:
        start, stop = (-(-self.total * each // self.count) for each in (self.index, self.index + 1))
        return range(start, stop)

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


class Mark(NamedTuple):
    row: int  # of the whole input, from 1
    shard: Shard
    model: str | None  # an error row has none


def marked(output: Iterable[bytes], shard: Shard) -> Iterator[bytes]:
    """A job's output rows, each with its mark as a last key."""
    before = shard.indices.start
    mark = f',"{COLUMN}":"row %d/{shard.total} shard {shard} input {shard.digest}%b"}}\n'.encode()
    for chunk in whole_lines(output):
        lines: list[bytes] = []
        for line in chunk.splitlines():
            number = _ROW_NUMBER.match(line)
            assert number
            _, answered, rest = line.rpartition(_MODEL)
            model = b" model " + rest[:8] if answered else b""
            lines += line[:-1], mark % (before + int(number[1], 16), model)
        yield b"".join(lines)


def read_mark(text: object) -> Mark | None:
    if not (isinstance(text, str) and (match := _MARK.fullmatch(text))):
        return None
    row, total, index, count, digest, model = match.groups()
    return Mark(int(row), Shard(int(index), int(count), int(total), digest), model)
