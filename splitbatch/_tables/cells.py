"""Cells between Arrow and Python, without a change of value."""

import datetime
import decimal
import math
import pickle
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import IO, Any

import msgspec
import pyarrow as pa

from protocol.errors import Failure, UsageError
from splitbatch._tables.periods import period_frequency, period_texts

BATCH_ROWS, BATCH_BYTES = 4096, 4 << 20
MAX_COLUMNS = 16_384
# A table read from a file may end in this column: the Failure, as JSON, of each broken record.
FAULT = pa.field("splitbatch:fault", pa.string())

# Marks a column of floats in which the whole numbers were integers.
_WITH_INTEGERS = {b"splitbatch": b"with integers"}
_TYPES = {
    str: pa.string(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    datetime.datetime: pa.timestamp("us"),
    datetime.date: pa.date32(),
    datetime.time: pa.time64("us"),
    datetime.timedelta: pa.duration("us"),
}


class _PlainDecimal(decimal.Decimal):
    """Python would print a zero with eight places as 0E-8."""

    def __str__(self) -> str:
        return format(self, "f")


def _as_json(cell: Any) -> Any:
    """For what msgspec does not know, which includes subclasses, such as pandas' Timestamp."""
    if isinstance(cell, decimal.Decimal):
        return msgspec.Raw(str(cell))
    return cell.isoformat() if isinstance(cell, datetime.datetime) else str(cell)


JSON = msgspec.json.Encoder(enc_hook=_as_json, decimal_format="number")


def fault(code: str, message: str) -> str:
    """The message may hold a file's name, which need not be text."""
    return JSON.encode(Failure(code, message.encode(errors="replace").decode())).decode()


def faults_of(batch: pa.RecordBatch) -> dict[int, Failure]:
    if FAULT.name not in batch.schema.names or batch[FAULT.name].null_count == batch.num_rows:
        return {}
    faults = enumerate(batch[FAULT.name].to_pylist())
    return {row: msgspec.json.decode(text, type=Failure) for row, text in faults if text}


def python_cells(batch: pa.RecordBatch, index: int) -> list[Any]:
    """One column's values."""
    field, column = batch.schema.field(index), batch.column(index)
    if frequency := period_frequency(field):
        return period_texts(column, frequency)
    try:
        cells: list[Any] = column.to_pylist()
    except (ValueError, OverflowError):  # a time that is too fine or too far off for Python
        cells = column.cast(_times_as_text(field.type)).to_pylist()
    if isinstance(field.type, pa.JsonType):
        return [cell and _from_json(cell) for cell in cells]
    if field.metadata == _WITH_INTEGERS:
        return [int(cell) if cell is not None and cell.is_integer() else cell for cell in cells]
    if pa.types.is_decimal(field.type):
        return [cell if cell is None else _PlainDecimal(cell) for cell in cells]
    if pa.types.is_float32(field.type):  # or 0.1 would be 0.10000000149011612
        return [text and float(text) for text in column.cast(pa.string()).to_pylist()]
    return cells


def _times_as_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_times_as_text(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_times_as_text(kind.key_type), _times_as_text(kind.item_type))
    if kind.num_fields:
        return pa.large_list(_times_as_text(kind.value_type))
    return pa.string() if pa.types.is_temporal(kind) else kind


def _from_json(text: str) -> Any:
    """Parquet does not check that a JSON column holds JSON."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text


def as_text(cell: Any) -> str:
    """For a place that holds only text. What has no plain spelling is JSON."""
    if isinstance(cell, str):
        return cell
    if cell is None:
        return ""
    if isinstance(cell, list | dict | bytes):
        return JSON.encode(spell_non_finite(cell)).decode().strip('"')
    return str(cell)


def spell_non_finite(cell: Any) -> Any:
    """JSON has no such numbers, and its encoder would write null."""
    if isinstance(cell, float) and not math.isfinite(cell):
        return "NaN" if math.isnan(cell) else "Infinity" if cell > 0 else "-Infinity"
    if isinstance(cell, list | tuple):
        return [spell_non_finite(item) for item in cell]
    if isinstance(cell, dict):
        return {key: spell_non_finite(item) for key, item in cell.items()}
    return cell


def typed_table(
    records: Iterable[Mapping[Any, Any]],
    name_of: Callable[[Any], str] = str,
    mixed: pa.DataType = pa.json_(),  # noqa: B008
) -> pa.RecordBatchReader:
    """A table of Python values. A column whose values no one type holds has the type `mixed`.

    The types are known only after the last record, so the records wait in a temporary file.
    """
    kinds: dict[Hashable, set[type]] = {}
    spool = tempfile.TemporaryFile()  # noqa: SIM115 (the batches close it)
    try:
        for rows, columns in _column_groups(records):
            for key, cells in columns.items():
                kinds.setdefault(key, set()).update(_kinds(cells))
            if len(kinds) > MAX_COLUMNS:
                raise _too_wide()
            pickle.dump((rows, columns), spool)
    except BaseException:
        spool.close()
        raise
    if FAULT.name in kinds:
        kinds[FAULT.name] = kinds.pop(FAULT.name)  # last, although later records may add keys
    fields = {
        key: _field(name_of(key), seen, mixed)
        for key, seen in kinds.items()
        if name_of(key) or seen != {type(None)}  # with neither a name nor a value, it is a margin
    }
    return pa.RecordBatchReader.from_batches(pa.schema(fields.values()), _batches(spool, fields))


def _column_groups(
    records: Iterable[Mapping[Any, Any]],
) -> Iterator[tuple[int, dict[Hashable, list[Any]]]]:
    rest = iter(records)
    while True:
        group, size = [], 0
        for record in islice(rest, BATCH_ROWS):
            group.append(record)
            if (size := size + len(pickle.dumps(record))) > BATCH_BYTES:
                break
        if not group:
            return
        if len(keys := dict.fromkeys(chain.from_iterable(group))) > MAX_COLUMNS:
            raise _too_wide()
        yield len(group), {key: [record.get(key) for record in group] for key in keys}


def _too_wide() -> UsageError:
    return UsageError(f"the records have more than {MAX_COLUMNS:,} different keys")


class _LargeInteger:
    """The kind of an integer that a float would round, though 64 bits hold it."""


def _kinds(cells: list[Any]) -> set[type]:
    kinds = set(map(type, cells))
    if int in kinds and (largest := max(abs(c) for c in cells if type(c) is int)) > 2**53:
        kinds.add(_LargeInteger if largest < 2**63 else object)
    return kinds


def _field(name: str, kinds: set[type], mixed: pa.DataType) -> pa.Field:
    kinds = kinds - {type(None)} or {str}
    if kinds == {int, float}:
        return pa.field(name, pa.float64(), metadata=_WITH_INTEGERS)
    if kinds <= {int, _LargeInteger}:
        return pa.field(name, pa.int64())
    return pa.field(name, _TYPES.get(kinds.pop(), mixed) if len(kinds) == 1 else mixed)


def _batches(spool: IO[bytes], fields: dict[Hashable, pa.Field]) -> Iterator[pa.RecordBatch]:
    with spool:
        end = spool.tell()
        spool.seek(0)
        while spool.tell() < end:
            rows, cells = pickle.load(spool)
            columns = [
                arrow_cells(cells[key], field.type) if key in cells else pa.nulls(rows, field.type)
                for key, field in fields.items()
            ]
            yield pa.record_batch(columns, schema=pa.schema(fields.values()))


def arrow_cells(cells: list[Any], kind: pa.DataType) -> pa.Array:
    if isinstance(kind, pa.JsonType):
        cells = [None if c is None else JSON.encode(spell_non_finite(c)) for c in cells]
        return pa.ExtensionArray.from_storage(kind, pa.array(cells, pa.string()))
    if kind == pa.string() and not set(map(type, cells)) <= {str, type(None)}:
        cells = [None if cell is None else as_text(cell) for cell in cells]
    return pa.array(cells, kind)


def take(batch: pa.RecordBatch, rows: list[int]) -> pa.RecordBatch:
    """`rows` ascend. Neighbours need no copy."""
    if rows[-1] - rows[0] + 1 == len(rows):
        return batch.slice(rows[0], len(rows))
    try:
        return batch.take(rows)
    except pa.ArrowNotImplementedError:  # for string_view, which Polars uses
        return pa.concat_batches([batch.slice(row, 1) for row in rows])
