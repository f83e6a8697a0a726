"""The kinds of table that `map` takes.

Only the columns that a template names go to the host, and the answers are added to the user's own
table. So its index, its types and any objects that Arrow cannot hold stay as they are.
"""

import datetime
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from decimal import Decimal
from functools import cached_property
from typing import Any

import msgspec
import pyarrow as pa

from splitbatch._llm.images import data_url, is_pillow_image
from splitbatch._tables.suffixes import distinct

_SCALARS = {str, bytes, bool, float, Decimal}
_TIMES = (datetime.date, datetime.time, datetime.timedelta)  # pandas' own types derive from these
_LARGE: dict[type, pa.DataType] = {str: pa.large_string(), bytes: pa.large_binary()}
_JSON = (str, int, float, list, tuple, set, frozenset, dict, type(None))


def frame_of(table: Any) -> "Frame":
    """A library that made the table has been imported already."""
    if (pandas := sys.modules.get("pandas")) and isinstance(table, pandas.DataFrame):
        return _Pandas(table)
    if (polars := sys.modules.get("polars")) and isinstance(table, polars.DataFrame):
        return _Polars(table)
    if isinstance(table, pa.Table | pa.RecordBatch):
        return _Arrow(table)
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        return _Dicts(table)
    raise TypeError(
        "map takes a pandas or Polars DataFrame, an Arrow table or a list of dicts, "
        f"not this {type(table).__name__}"
    )


class Frame(ABC):
    def __init__(self, table: Any) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def encode(self, wanted: list[int]) -> bytes:
        """An Arrow stream in which the other columns are null, and so take no room."""
        names = self.names() or [""]  # a table without columns would have no length
        columns = [pa.nulls(len(self))] * len(names)
        for index in wanted:
            try:
                columns[index] = self._column(index)
            except (ValueError, TypeError) as error:  # such as a lone surrogate
                raise ValueError(f"the column {names[index]!r} cannot be read: {error}") from error
        table, stream = pa.table(columns, names), pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table, max_chunksize=4096)
        return bytes(stream.getvalue())

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def with_answers(self, answers: pa.Table) -> Any:
        """A new table. None of the answers' names is one of its own."""

    @abstractmethod
    def _column(self, index: int) -> pa.Array | pa.ChunkedArray: ...


class _Pandas(Frame):
    def names(self) -> list[str]:
        return [str(name) for name in self._table.columns]

    def with_answers(self, answers: pa.Table) -> Any:
        pandas = sys.modules["pandas"]
        nullable = {pa.int64(): pandas.Int64Dtype(), pa.bool_(): pandas.BooleanDtype()}
        columns = {
            name: pandas.Series(column.to_pylist(), dtype=object)  # lists, not NumPy's arrays
            if pa.types.is_nested(column.type)
            else column.to_pandas(types_mapper=nullable.get)
            for name, column in _without_json(answers).items()
        }
        # With several levels of names, one of the first level is taken too.
        frame, below = self._table.copy(), [""] * (self._table.columns.nlevels - 1)
        taken = [str(name) for name in frame.columns.get_level_values(0).unique()]
        names = distinct([*taken, *columns])[len(taken) :]
        for name, column in zip(names, columns.values(), strict=True):
            frame[(name, *below) if below else name] = column.array
        return frame

    def _column(self, index: int) -> pa.Array | pa.ChunkedArray:
        series = self._table.iloc[:, index]
        if series.dtype.kind in "biufmM":
            return pa.array(series, from_pandas=True)
        cells = zip(series.tolist(), series.isna().tolist(), strict=True)
        return _from_python([None if missing else cell for cell, missing in cells])


class _Polars(Frame):
    def names(self) -> list[str]:
        return list(self._table.columns)

    def with_answers(self, answers: pa.Table) -> Any:
        return self._table.hstack(sys.modules["polars"].DataFrame(pa.table(_without_json(answers))))

    def _column(self, index: int) -> pa.Array | pa.ChunkedArray:
        series = self._table.to_series(index)
        is_python = series.dtype == sys.modules["polars"].Object
        return _from_python(series.to_list()) if is_python else series.to_arrow()


class _Arrow(Frame):
    def names(self) -> list[str]:
        return list(self._table.column_names)

    def with_answers(self, answers: pa.Table) -> Any:
        table = self._table
        for field, column in zip(answers.schema, answers.columns, strict=True):
            whole = isinstance(table, pa.RecordBatch)
            table = table.append_column(field, column.combine_chunks() if whole else column)
        return table

    def _column(self, index: int) -> pa.Array | pa.ChunkedArray:
        return self._table.column(index)


class _Dicts(Frame):
    @cached_property
    def _keys(self) -> list[Any]:
        return list({key: None for row in self._table for key in row})

    def names(self) -> list[str]:
        return [str(key) for key in self._keys]

    def with_answers(self, answers: pa.Table) -> Any:
        return [{**row, **new} for row, new in zip(self._table, answers.to_pylist(), strict=True)]

    def _column(self, index: int) -> pa.Array:
        cells = [row.get(self._keys[index]) for row in self._table]
        if pandas := sys.modules.get("pandas"):  # the dicts may be a frame's records
            cells = [None if cell is pandas.NA or cell is pandas.NaT else cell for cell in cells]
        return _from_python(cells)


def _from_python(cells: list[Any]) -> pa.Array:
    """Arrow would make one type of a mixed column, and so 1 into 1.0, but JSON keeps each cell."""
    cells = [None if isinstance(cell, float) and math.isnan(cell) else cell for cell in cells]
    given = [cell for cell in cells if cell is not None]
    kinds = set(map(type, given))
    if len(kinds) == 1 and (kinds <= _SCALARS or _are_times_of_one_zone(given)):
        return pa.array(cells, _LARGE.get(kinds.pop()), from_pandas=True)
    encode = msgspec.json.Encoder(enc_hook=_plain).encode
    cells = [cell if isinstance(cell, _JSON) else _plain(cell) for cell in cells]
    texts = pa.array([None if cell is None else encode(cell) for cell in cells], pa.large_string())
    return pa.ExtensionArray.from_storage(pa.json_(pa.large_string()), texts)


def _are_times_of_one_zone(cells: list[Any]) -> bool:
    """Of cells of one type. Arrow would move every time to the first one's zone."""
    zone = getattr(cells[0], "tzinfo", None)
    return isinstance(cells[0], _TIMES) and all(getattr(x, "tzinfo", None) == zone for x in cells)


def _plain(cell: Any) -> Any:
    if is_pillow_image(cell):
        return data_url(cell)
    if isinstance(cell, bytes):
        return cell.decode()
    return cell.tolist() if hasattr(cell, "tolist") else str(cell)


def _without_json(answers: pa.Table) -> dict[str, pa.ChunkedArray]:
    """The columns, with JSON as plain text, since frames have no type for it."""
    return {f.name: answers[f.name].cast(_storage(f.type)) for f in answers.schema}


def _storage(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_storage(kind.value_type))
    return kind.storage_type if isinstance(kind, pa.JsonType) else kind
