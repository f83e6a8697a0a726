"""Parquet, in batches of a bounded size."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from jobs.input.decoding import too_large
from protocol.errors import UsageError
from splitbatch._tables.cells import BATCH_BYTES, BATCH_ROWS
from splitbatch._tables.files import File
from splitbatch._tables.formats.pandas_index import RangeIndex, range_index

_GROUP_BYTES = 16 << 20
_LEAST_REQUEST_BYTES = 32


def read(files: list[File], max_bytes: int) -> pa.RecordBatchReader:
    """A column that one file lacks is empty in its rows."""
    schema, size = None, 0
    for file in files:
        with _named(file):
            index = _index_of(file)
            own = index.schema if index else pq.read_schema(file.path)
            if schema is None or own.equals(schema):
                schema = schema or own
            else:
                schema = pa.unify_schemas([_nullable(schema), own], promote_options="permissive")
            size += _unpacked_size(file.path, max_bytes - size)
        if size > max_bytes:
            raise too_large(max_bytes)
    return pa.RecordBatchReader.from_batches(schema, _conformed(files, schema))


def _index_of(file: File) -> RangeIndex | None:
    return range_index(pq.read_schema(file.path), pq.read_metadata(file.path).num_rows)


def _nullable(schema: pa.Schema) -> pa.Schema:
    return pa.schema([field.with_nullable(True) for field in schema])


def _unpacked_size(path: Path, enough: int) -> int:
    """Counting stops past `enough`. The footer counts a repeated value once, so it can only show
    that a file is too large; decoding shows the rest, far sooner than making requests would."""
    footer = pq.read_metadata(path)
    declared = sum(footer.row_group(i).total_byte_size for i in range(footer.num_row_groups))
    if (least := max(declared, footer.num_rows * _LEAST_REQUEST_BYTES)) > enough:
        return int(least)
    size = 0
    for batch in batches(path):
        if (size := size + _size(batch)) > enough:
            break
    return size


def _conformed(files: list[File], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    for file in files:
        with _named(file):
            index, done = _index_of(file), 0
            for batch in batches(file.path):
                batch.validate(full=True)  # text that is not UTF-8, for one
                if index:
                    batch, done = index.added_to(batch, done), done + batch.num_rows
                if not batch.schema.equals(schema):
                    names, rows = batch.schema.names, batch.num_rows
                    columns = [batch[n] if n in names else pa.nulls(rows) for n in schema.names]
                    batch = pa.record_batch(columns, names=schema.names).cast(schema)
                yield batch


@contextmanager
def _named(file: File) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UsageError(f"cannot read {file.name} as Parquet: {error}") from error


def batches(path: Path) -> Iterator[pa.RecordBatch]:
    """Nothing says how large a row is, so batches start at one row and follow what they meet."""
    options = {"buffer_size": 1 << 16, "pre_buffer": False, "page_checksum_verification": True}
    with pq.ParquetFile(path, **options) as file:
        rows = 1
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(rows, [group], use_threads=False):
                fitting = BATCH_BYTES * batch.num_rows // max(_size(batch), 1)
                rows = max(min(4 * rows, fitting, BATCH_ROWS), 1)
                file.reader.set_batch_size(rows)
                yield pa.record_batch(list(map(_compact, batch.columns)), schema=batch.schema)


def _size(batch: pa.RecordBatch) -> int:
    """With the values of a dictionary counted in each row that has them."""
    plain = (
        c.dictionary_decode() if isinstance(c, pa.DictionaryArray) else c for c in batch.columns
    )
    return sum(column.nbytes for column in plain)


def _compact(column: pa.Array) -> pa.Array:
    """Each batch comes with a copy of the whole dictionary, which may be far larger than it."""
    if isinstance(column, pa.DictionaryArray) and len(column.dictionary) > BATCH_ROWS:
        return column.dictionary_decode().dictionary_encode().cast(column.type)
    return column


def write(table: pa.RecordBatchReader, file: IO[bytes]) -> None:
    options = {"compression": "zstd", "write_page_checksum": True}
    if any(map(_holds_vectors, table.schema.types)):
        # A dictionary, statistics and zstd would take nine tenths of the time, and save 7%.
        flat = [field.name for field in table.schema if not field.type.num_fields]
        options |= {"use_dictionary": flat, "write_statistics": flat}
        options["compression"] = dict.fromkeys(flat, "zstd")
    # One group is written while the next is made.
    with pq.ParquetWriter(file, table.schema, **options) as writer, ThreadPoolExecutor(1) as pool:
        written = pool.submit(lambda: None)
        for group in _groups(table):
            written.result()
            written = pool.submit(writer.write_table, group)
        written.result()


def _groups(table: pa.RecordBatchReader) -> Iterator[pa.Table]:
    group, size = [], 0
    for batch in table:
        group.append(batch)
        size += batch.get_total_buffer_size()
        if size >= _GROUP_BYTES:
            yield pa.Table.from_batches(group)
            group, size = [], 0
    if group:
        yield pa.Table.from_batches(group)


def _holds_vectors(kind: pa.DataType) -> bool:
    inner = kind.value_type if pa.types.is_list(kind) else kind
    return bool(pa.types.is_fixed_size_list(inner) and pa.types.is_floating(inner.value_type))
