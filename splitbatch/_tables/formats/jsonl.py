"""JSON objects as records, with a column for each key."""

import logging
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import IO, Any

import pyarrow as pa

from jobs.input.reader import check_usable, read_rows
from jobs.store.output.rows import escape_line_breaks
from protocol.errors import UsageError
from splitbatch._tables.cells import (
    FAULT,
    JSON,
    fault,
    python_cells,
    spell_non_finite,
    typed_table,
)
from splitbatch._tables.files import File

log = logging.getLogger(__name__)


def read(files: list[File], max_bytes: int) -> pa.RecordBatchReader:
    if len(files) == 1:
        check_usable(files[0].path, max_bytes)
    records = chain.from_iterable(_records(file, max_bytes) for file in files)
    first = list(islice(records, 2))
    if len(first) == 1 and _holds_columns(first[0]):
        log.warning(
            "%s is read as one record, but seems to hold whole columns or many records; a table in "
            'JSON is a list of records, as pandas writes it with orient="records"',
            files[0].name,
        )
    return typed_table(chain(first, records))


def _holds_columns(record: dict[str, Any]) -> bool:
    cells = [cell for key, cell in record.items() if key != FAULT.name]
    return bool(cells) and all(isinstance(cell, dict | list) and len(cell) > 1 for cell in cells)


def _records(file: File, max_bytes: int) -> Iterator[dict[str, Any]]:
    try:
        for raw in read_rows(file.path, max_bytes):
            if raw.failure:
                message = f"{file.name}, line {raw.line}: {raw.failure.message}"
                yield {FAULT.name: fault(raw.failure.code, message)}
            else:
                raw.value[FAULT.name] = None  # it also counts an empty object as a record
                yield raw.value
    except UsageError as error:
        raise UsageError(f"{file.name}: {error}") from error


def write(table: pa.RecordBatchReader, file: IO[bytes]) -> None:
    names = table.schema.names
    floats = {i for i, field in enumerate(table.schema) if _may_hold_floats(field.type)}
    for batch in table:
        columns = [python_cells(batch, index) for index in range(len(names))]
        for index in floats:
            columns[index] = spell_non_finite(columns[index])
        records = map(dict, map(zip, repeat(names), zip(*columns, strict=True)))
        file.write(escape_line_breaks(JSON.encode_lines(records)))


def _may_hold_floats(kind: pa.DataType) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_floating(kind) or any(map(_may_hold_floats, inner))
