"""Joins the outputs of a job's shards, and refuses to if they do not make up the whole."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, NamedTuple

import msgspec
import pyarrow as pa

from jobs.input.decoding import ANY_SIZE, check_size, open_unpacked
from protocol.errors import UsageError
from splitbatch._tables.cells import FAULT, python_cells, typed_table
from splitbatch._tables.files import File, format_of
from splitbatch._tables.formats import read_table, xlsx
from splitbatch._tables.options import Layout
from splitbatch._tables.output.writing import write_results, write_table
from splitbatch._tables.shards import COLUMN, Shard, read_mark

_MOST_NAMED = 20
_LONGEST_MARK = 200
# An input that has a column of this name gives the mark a suffix.
_LAST_KEY = re.compile(rb',\s*"%b\w*":\s*"([ /\w]*)"\s*\}\s*$' % COLUMN.encode())
_OUTPUT_ROW = re.compile(rb'\{\s*"id":\s*"batch_req_\w+",\s*"custom_id":.*?"response":')
_UNLESS_MIXED = "run the outdated shards again, or add --allow-mixed"


class _Part(NamedTuple):
    file: File
    shard: Shard
    fields: list[pa.Field]  # of a table, without the mark


class Merge:
    """Raises UsageError when it is made if a shard is missing, and as it writes if a row is."""

    def __init__(self, files: list[File], allow_mixed: bool = False) -> None:
        kinds = {format_of(file.name) or "jsonl" for file in files}
        if len(kinds) > 1:
            raise UsageError(f"the parts have several formats: {', '.join(sorted(kinds))}")
        [self._kind] = kinds
        self._allow_mixed = allow_mixed
        self._models: dict[str, str] = {}  # the first file that has each
        self.parts = sorted(filter(None, map(part_in, files)), key=lambda part: part.shard.index)
        self._check_parts()
        self.rows = self.parts[0].shard.total

    def write(self, file: IO[bytes], name: str, escape_formulas: bool) -> None:
        if self._kind != "jsonl":
            # The cells of a CSV file are already as its own run was told to write them.
            escape_formulas &= self._kind not in ("csv", "tsv")
            return write_table(self._table(), file, name, escape_formulas)
        lines = chain.from_iterable(map(self._lines, self.parts))
        first = next(lines)
        lines = chain([first], lines)
        try:
            if format_of(name) in (None, "jsonl") or _OUTPUT_ROW.match(first):
                write_results(lines, None, file, name, escape_formulas)
            else:
                records = typed_table(map(msgspec.json.decode, lines))
                write_table(records, file, name, escape_formulas)
        except msgspec.DecodeError as error:
            raise UsageError(f"a row of the parts is not as it was written: {error}") from error

    def _check_parts(self) -> None:
        if not self.parts:
            raise UsageError("the parts have no rows")
        first = self.parts[0]
        found: dict[int, str] = {}
        for part in self.parts:
            both = f"{first.file.name} and {part.file.name}"
            if (part.shard.count, part.shard.total) != (first.shard.count, first.shard.total):
                sizes = (f"{p.shard.count} shards of {p.shard.total:,} rows" for p in (first, part))
                raise UsageError(f"{both} are of different jobs: {', and '.join(sizes)}")
            if part.shard.digest != first.shard.digest and not self._allow_mixed:
                differing = "different inputs or options, or settings such as --dtype"
                raise UsageError(f"{both} had {differing}; {_UNLESS_MIXED}")
            if part.shard.index in found:
                other = found[part.shard.index]
                raise UsageError(f"{other} and {part.file.name} are both shard {part.shard}")
            found[part.shard.index] = part.file.name
        shards = (msgspec.structs.replace(first.shard, index=i) for i in range(first.shard.count))
        if missing := [str(each) for each in shards if each.indices and each.index not in found]:
            more = f" and {len(missing) - _MOST_NAMED:,} more" if missing[_MOST_NAMED:] else ""
            raise UsageError(f"missing: shard {', '.join(missing[:_MOST_NAMED])}{more}")

    def _check_rows(self, part: _Part, marks: Iterable[object], done: int) -> int:
        """`done` of the part's rows came before these. Returns how many have come after them."""
        name, start = part.file.name, part.shard.indices.start
        for text in marks:
            done += 1
            mark = read_mark(text)
            if not mark or (mark.row, mark.shard) != (start + done, part.shard):
                raise UsageError(
                    f"{name} does not have row {start + done:,} of the input in its place: it was "
                    f"changed, cut off or written early. Shard {part.shard} writes it anew"
                )
            if mark.model and mark.model not in self._models:
                if self._models and not self._allow_mixed:
                    other = next(iter(self._models.values()))
                    raise UsageError(
                        f"{other} and {name} were answered by different models, or commits of one; "
                        f"{_UNLESS_MIXED}"
                    )
                self._models[mark.model] = name
        return done

    def _check_end(self, part: _Part, done: int) -> None:
        if done != (rows := len(part.shard.indices)):
            raise UsageError(
                f"{part.file.name} has {done:,} rows, and shard {part.shard} should have {rows:,}"
            )

    def _lines(self, part: _Part) -> Iterator[bytes]:
        done = 0
        for line, mark in _split_lines(part.file):
            done = self._check_rows(part, [mark], done)
            yield line
        self._check_end(part, done)

    def _batches(self, part: _Part) -> Iterator[pa.RecordBatch]:
        done, width = 0, len(part.fields)
        for batch in _read(part.file):
            done = self._check_rows(part, batch.column(width).to_pylist(), done)
            yield batch.select(range(width))
        self._check_end(part, done)

    def _table(self) -> pa.RecordBatchReader:
        fields = _all_fields(self.parts)
        batches = chain.from_iterable(map(self._batches, self.parts))
        if self._kind == "xlsx":  # it has no types but those of each part's own cells
            blank = dict.fromkeys(field.name for field in fields)
            records = (blank | record for batch in batches for record in _records(batch))
            return typed_table(records, mixed=pa.string())
        schema = pa.schema(fields, _read(self.parts[0].file).schema.metadata)
        return pa.RecordBatchReader.from_batches(schema, (_fit(each, schema) for each in batches))


def part_in(file: File) -> _Part | None:
    """None for a file without rows, as a shard writes if there are more shards than rows."""
    fields: list[pa.Field] = []
    if format_of(file.name) in (None, "jsonl") or not file.path.stat().st_size:
        marks = [mark for _, mark in islice(_split_lines(file), 1)]
    else:
        table = _read(file)
        fields = [field for field in table.schema if field != FAULT][:-1]
        first = next((batch for batch in table if batch.num_rows), None)
        marks = [first.column(len(fields))[0].as_py()] if first else []
    if not marks:
        return None
    if not (mark := read_mark(marks[0])):
        raise UsageError(
            f"{file.name} is not the output of a shard: its rows do not end in {COLUMN}, "
            "as those of `--shard` without `--limit` or `--sample` do"
        )
    return _Part(file, mark.shard, fields)


def _split_lines(file: File) -> Iterator[tuple[bytes, str | None]]:
    """Each line without its mark, and the mark."""
    try:
        check_size(file.path, ANY_SIZE)
    except UsageError as error:
        raise UsageError(f"{file.name}: {error}") from error
    with open_unpacked(file.path) as lines:
        for line in filter(bytes.strip, lines):
            match = _LAST_KEY.search(line, max(len(line) - _LONGEST_MARK, 0))
            yield (line[: match.start()] + b"}\n", match[1].decode()) if match else (line, None)


def _read(file: File) -> pa.RecordBatchReader:
    try:
        return read_table([file], Layout(), ANY_SIZE)
    except xlsx.NoRows:
        return pa.RecordBatchReader.from_batches(pa.schema([]), [])


def _all_fields(parts: list[_Part]) -> list[pa.Field]:
    """A part has a column such as `reasoning`, or lists of answers, only if a row of it does."""
    names: list[str] = []
    fields: dict[str, pa.Field] = {}
    for part in parts:
        place = 0
        for field in part.fields:
            if field.name not in fields:
                names.insert(place, field.name)
            untyped = field.name not in fields or pa.types.is_null(fields[field.name].type)
            if untyped or pa.types.is_list(field.type):
                fields[field.name] = field
            elif pa.types.is_fixed_size_list(field.type) and field.type != fields[field.name].type:
                fields[field.name] = field.with_type(pa.list_(field.type.value_field))
            place = names.index(field.name) + 1
    return [fields[name] for name in names]


def _fit(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    own, columns = {x.name for x in batch.schema if not pa.types.is_null(x.type)}, []
    for field in schema:
        column = batch[field.name] if field.name in own else pa.nulls(len(batch), field.type)
        if pa.types.is_list(field.type) and column.type == field.type.value_type:
            offsets = pa.array(range(len(column) + 1), pa.int32())
            column = pa.ListArray.from_arrays(offsets, column, field.type, mask=column.is_null())
        if pa.types.is_list(field.type) and pa.types.is_fixed_size_list(column.type):
            column = column.cast(field.type)  # rows asked for different `dimensions`
        if column.type != field.type:
            types = f"{column.type} in one part and {field.type} in another"
            raise UsageError(f"the column {field.name!r} is {types}")
        columns.append(column)
    return pa.record_batch(columns, schema=schema)


def _records(batch: pa.RecordBatch) -> Iterator[dict[str, object]]:
    columns = (python_cells(batch, index) for index in range(batch.num_columns))
    return (dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True))
