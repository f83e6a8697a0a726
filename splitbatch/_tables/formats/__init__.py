"""Reads and writes a table in the format that its file's name gives."""

from collections.abc import Sequence
from typing import IO

import msgspec
import pyarrow as pa

from jobs.input.decoding import ANY_SIZE, check_size, unpacked
from protocol.errors import UsageError
from splitbatch._tables.files import File, Format, format_of
from splitbatch._tables.formats import delimited, jsonl, parquet, xlsx
from splitbatch._tables.options import Layout

_DELIMITERS = {"csv": ",", "tsv": "\t"}
_DELIMITED = {"delimiter", "encoding", "literal_quotes", "skip_rows"}
_LAYOUT_OPTIONS = {"csv": _DELIMITED, "tsv": _DELIMITED, "xlsx": {"skip_rows", "sheet"}}


def read_table(files: list[File], layout: Layout, max_bytes: int) -> pa.RecordBatchReader:
    """One table from files of one format. Raises UsageError, now or while it is read."""
    for file in files:
        try:
            check_size(file.path, max_bytes)
        except UsageError as error:
            raise UsageError(f"{file.name}: {error}") from error
        if not file.path.stat().st_size and len(files) == 1:
            raise UsageError(f"{file.name} is empty")
    kind = _format(files[0])
    for name, value in msgspec.structs.asdict(layout).items():
        if value and name not in _LAYOUT_OPTIONS.get(kind, ()):
            raise UsageError(f"--{name.replace('_', '-')} does not apply to a {kind} file")
    match kind:
        case "parquet":
            return parquet.read(files, max_bytes)
        case "xlsx":
            return xlsx.read(files, layout, max_bytes)
        case "jsonl":
            return jsonl.read(files, max_bytes)
    return delimited.read(files, layout, _DELIMITERS[kind])


def find_header(file: File, layout: Layout, names: Sequence[str]) -> str | None:
    """The option under which the file would have these columns, if there is one."""
    kind = _format(file)
    if kind in _DELIMITERS:
        return delimited.find_header(file, layout, names)
    return xlsx.find_header(file, names) if kind == "xlsx" else None


def write_as(
    kind: Format, table: pa.RecordBatchReader, file: IO[bytes], escape_formulas: bool
) -> None:
    match kind:
        case "parquet":
            parquet.write(table, file)
        case "xlsx":
            xlsx.write(table, file)
        case "csv" | "tsv":
            delimited.write(table, file, _DELIMITERS[kind], escape_formulas)
        case "jsonl":
            jsonl.write(table, file)


def _format(file: File) -> Format:
    """A pipe has no extension, so its first bytes decide."""
    if kind := format_of(file.name):
        return kind
    start = next(unpacked(file.path, ANY_SIZE), b"").lstrip(b"\xef\xbb\xbf \r\n")
    if start.startswith((b"{", b"[")):
        return "jsonl"
    return "parquet" if start[:4] == b"PAR1" else "xlsx" if start[:4] == b"PK\x03\x04" else "csv"
