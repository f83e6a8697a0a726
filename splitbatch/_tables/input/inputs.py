"""A job's input, which gives its requests and its records, whole or in part."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from jobs.input.decoding import too_large
from jobs.validation.fields import Json
from splitbatch._tables.files import File, base_name
from splitbatch._tables.options import JobOptions
from splitbatch._tables.shards import Shard

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode


class Input(ABC):
    """Nothing is read until it is asked for. Any method may then raise UsageError."""

    def __init__(
        self, files: list[File], options: JobOptions, max_bytes: int, scratch: Callable[[], Path]
    ) -> None:
        """Each call of `scratch` gives a new, empty folder, which lasts while this is used."""
        self.files, self.options = files, options
        self._max_bytes, self._scratch = max_bytes, scratch
        self._indices: Sequence[int] | None = None
        self._shard: Shard | None = None
        self._requests: Path | None = None

    @abstractmethod
    def count(self) -> int:
        """The rows of the whole input, whatever is selected."""

    def select(self, indices: Sequence[int], shard: Shard | None = None) -> Self:
        """Only these rows of the whole input, from 0 and ascending; a `range` takes no memory.

        Each keeps the `custom_id` and the line that it has in the whole. An index past the end is
        ignored. If they are all of a `shard`, the job's output will say so.
        """
        part = copy(self)
        part._indices, part._shard, part._requests = indices, shard, None
        return part

    def requests(self) -> Path:
        """A file of batch rows, with one for each selected row."""
        if self._requests is None:
            # A job's listing shows this name.
            path = self._scratch() / (base_name(self.files[0].name) or "input")
            lines = self._within_limit(self._lines(), len)
            with path.open("wb") as file:
                file.writelines(lines)
            self._requests = path
        return self._requests

    @abstractmethod
    def table(self) -> Path | None:
        """What its job must keep to write a table from its output: see `stored.py`."""

    @abstractmethod
    def _lines(self) -> Iterator[bytes]:
        """The selected rows as JSONL."""

    def _within_limit(self, parts: Iterable[T], size_of: Callable[[T], int]) -> Iterator[T]:
        size = 0
        for part in parts:
            size += size_of(part)
            if size > self._max_bytes:
                raise too_large(self._max_bytes)
            yield part


def on_their_lines(rows: Iterable[tuple[int, Json]]) -> Iterator[bytes]:
    """Puts each row on the given line, after blank ones, which the reader counts and skips."""
    next_line = 1
    for line, row in rows:
        text = _encode(row)
        if b"null" in text:  # it may stand for NaN, which must stay for validation to name
            text = json.dumps(row, ensure_ascii=False, separators=(",", ":")).encode()
        yield b"\n" * (line - next_line) + text + b"\n"
        next_line = max(line, next_line) + 1


def open_input(
    files: list[File], options: JobOptions, max_bytes: int, scratch: Callable[[], Path]
) -> Input:
    if options.template is None:
        from splitbatch._tables.input.batch_rows import BatchRows

        return BatchRows(files, options, max_bytes, scratch)
    from splitbatch._tables.input.records import Records

    return Records(files, options, max_bytes, scratch)
