"""Writes a job's output in the format and the packing that the destination's name gives."""

import gzip
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

from splitbatch._tables.files import format_of, packing_of
from splitbatch._tables.shards import marked

if TYPE_CHECKING:
    import pyarrow as pa


def write_results(
    output: Iterable[bytes],
    table: Path | None,
    file: IO[bytes],
    name: str,
    escape_formulas: bool = True,
) -> None:
    """`output` is a job's output rows as JSONL, and `table` what the job has kept of its input."""
    as_table = format_of(name) not in (None, "jsonl")
    if as_table or table:
        from splitbatch._tables import stored

        if table and (shard := stored.shard(table)):
            output = marked(output, shard)
        if as_table or (table and stored.has_records(table)):
            return write_table(stored.answered(table, output), file, name, escape_formulas)
    with packed(file, name) as stream:
        for chunk in output:
            stream.write(chunk)


def write_table(
    table: "pa.RecordBatchReader", file: IO[bytes], name: str, escape_formulas: bool = True
) -> None:
    """Raises UsageError for what the format cannot hold."""
    from splitbatch._tables.formats import write_as

    with packed(file, name) as stream:
        write_as(format_of(name) or "jsonl", table, stream, escape_formulas)


def check_writable(table: Path | None, name: str) -> None:
    """Raises UsageError, before the job runs, if the format cannot hold even the input."""
    if table and format_of(name) == "xlsx":
        from splitbatch._tables import stored
        from splitbatch._tables.formats import xlsx

        xlsx.check_rows(stored.count(table))
        xlsx.check_cells(stored.read(table))


@contextmanager
def packed(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    """Parquet and xlsx pack their own contents, and their readers expect no packing around them."""
    match None if format_of(name) in ("parquet", "xlsx") else packing_of(name):
        case "gzip":
            with gzip.GzipFile("", "wb", compresslevel=4, fileobj=file, mtime=0) as stream:
                yield cast(IO[bytes], stream)
        case "zstd":
            import pyarrow

            # pyarrow closes what it is given.
            with (
                open(file.fileno(), "wb", closefd=False) as same,
                pyarrow.CompressedOutputStream(same, "zstd") as stream,
            ):
                yield cast(IO[bytes], stream)
        case _:
            yield file
