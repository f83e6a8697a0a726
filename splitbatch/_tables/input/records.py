"""An input whose records a template turns into requests."""

import logging
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from protocol.errors import UsageError
from splitbatch._tables import stored
from splitbatch._tables.cells import faults_of, take
from splitbatch._tables.formats import find_header, read_table
from splitbatch._tables.input.columns import MissingColumns, listed
from splitbatch._tables.input.inputs import Input, on_their_lines
from splitbatch._tables.input.requests import RequestBuilder
from splitbatch._tables.shards import Shard

log = logging.getLogger(__name__)


class Records(Input):
    """The files are read once, into a copy, so a fault anywhere in them shows before a model
    loads, and a later change to them cannot put an answer beside the wrong record."""

    _whole: tuple[Path, RequestBuilder] | None = None
    _selected: Path | None = None

    def count(self) -> int:
        return stored.count(self._read()[0])

    def select(self, indices: Sequence[int], shard: Shard | None = None) -> Self:
        self._read()
        part = super().select(indices, shard)
        part._selected = None
        return part

    def records(self) -> pa.RecordBatchReader:
        """The selected ones, from the first, at each call."""
        return stored.read(self.table())

    def table(self) -> Path:
        whole, _ = self._read()
        if self._indices is None:
            return whole
        if self._selected is None:
            table = stored.read(whole)
            part = pa.RecordBatchReader.from_batches(table.schema, _select(table, self._indices))
            path = self._scratch() / "table"
            self._selected = stored.write(path, part, self.options, self.files, self._shard)
        return self._selected

    def _lines(self) -> Iterator[bytes]:
        builder = self._read()[1]
        if self._indices is None:
            return builder.lines(self.records())
        rows = builder.rows(self.records(), self._indices)
        return on_their_lines(zip((index + 1 for index in self._indices), rows, strict=False))

    def _read(self) -> tuple[Path, RequestBuilder]:
        if self._whole is None:
            table = read_table(self.files, self.options.layout, self._max_bytes)
            try:
                builder = RequestBuilder(table.schema, self.options)
            except MissingColumns as error:
                advice = find_header(self.files[0], self.options.layout, error.missing)
                raise UsageError(f"{error}; {advice}" if advice else str(error)) from None
            batches = self._within_limit(table, lambda batch: batch.nbytes)
            batches = _noting_empty_cells(batches, sorted(builder.columns))
            table = pa.RecordBatchReader.from_batches(table.schema, batches)
            path = stored.write(self._scratch() / "table", table, self.options, self.files)
            if not stored.count(path):
                raise UsageError(f"{self.files[0].name} has a header, but no rows")
            self._whole = path, builder
        return self._whole


def _noting_empty_cells(
    batches: Iterable[pa.RecordBatch], columns: list[int]
) -> Iterator[pa.RecordBatch]:
    """They may be meant, or be a row of totals or of units, or cells that a sheet had merged."""
    names: dict[str, None] = {}
    start = first = rows = 0
    for batch in batches:
        empty: set[int] = set()
        for index in columns:
            if found := _empty_rows(batch.column(index)) - faults_of(batch).keys():
                names[batch.schema.names[index]] = None
                empty |= found
        if empty:
            first, rows = first or start + min(empty) + 1, rows + len(empty)
        start += batch.num_rows
        yield batch
    if rows:
        log.warning(
            "the template gets an empty cell of %s in %s row(s), first in row %s under the header",
            listed(names),
            f"{rows:,}",
            f"{first:,}",
        )


def _empty_rows(cells: pa.Array) -> set[int]:
    is_text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
    empty = pc.equal(cells, "").fill_null(True) if is_text else cells.is_null()
    return set(pc.indices_nonzero(empty).to_pylist())


def _select(table: pa.RecordBatchReader, indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
    start = done = 0
    for batch in table:
        stop = bisect_left(indices, start + batch.num_rows, done)
        if stop > done:
            yield take(batch, [index - start for index in indices[done:stop]])
        if stop == len(indices):
            return
        start, done = start + batch.num_rows, stop
