"""pandas stores an index of consecutive integers only as a note. One with a name is a column."""

from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa


class RangeIndex(NamedTuple):
    schema: pa.Schema  # the file's, with the index as its last column
    values: range

    def added_to(self, batch: pa.RecordBatch, first_row: int) -> pa.RecordBatch:
        part = self.values[first_row : first_row + batch.num_rows]
        column = np.arange(part.start, part.stop, part.step)
        return pa.record_batch([*batch.columns, column], schema=self.schema)


def range_index(schema: pa.Schema, rows: int) -> RangeIndex | None:
    """None also if another program has kept the note but changed the rows, as pandas judges it."""
    try:
        note = msgspec.json.decode((schema.metadata or {})[b"pandas"])
        [index] = note["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
        described = {"name": name, "field_name": name, "metadata": None}
        note["columns"].append(described | {"pandas_type": "int64", "numpy_type": "int64"})
    except (KeyError, TypeError, ValueError):
        return None
    if not isinstance(name, str) or name in schema.names or len(values) != rows:
        return None
    notes = schema.metadata | {b"pandas": msgspec.json.encode(note | {"index_columns": [name]})}
    return RangeIndex(schema.append(pa.field(name, pa.int64())).with_metadata(notes), values)
