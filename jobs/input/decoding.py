"""A file's bytes as UTF-8 with plain newlines, whatever packed or saved it."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, cast

from protocol.errors import UsageError

CHUNK_BYTES = 1 << 20
ANY_SIZE = 1 << 62  # as a `max_bytes` that sets no limit

# The second form of zstd starts with a frame to skip, as pzstd writes it.
_PACKINGS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an xls workbook, or one with a password",
    b"PAR1": "a Parquet file",
    b"\xfd7zXZ": "packed with xz",
    b"BZh9": "packed with bzip2",
    b"%PDF": "a PDF",
}


def too_large(max_bytes: int) -> UsageError:
    return UsageError(f"the file is past the job size limit of {max_bytes} bytes (max_job_bytes)")


def unpacked(path: Path, max_bytes: int) -> Iterator[bytes]:
    """Raises UsageError for a file that cannot be read to its end, or that is too large."""
    try:
        if path.stat().st_size > max_bytes:
            raise too_large(max_bytes)
        with open_unpacked(path) as file:
            size = 0
            while chunk := file.read(CHUNK_BYTES):
                size += len(chunk)
                if size > max_bytes:
                    raise too_large(max_bytes)
                yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"the gzip file is damaged or cut off: {error}") from error
    except OSError as error:
        if error.errno is None:  # not the system's, and so pyarrow's
            raise UsageError(f"the zstd file is damaged or cut off: {error}") from error
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def check_size(path: Path, max_bytes: int) -> None:
    """Raises UsageError. Only unpacking shows a packed file's size, and that it is whole."""
    if path.stat().st_size > max_bytes:
        raise too_large(max_bytes)
    if _packing(path):
        for _ in unpacked(path, max_bytes):
            pass


def open_unpacked(path: Path) -> IO[bytes]:
    match _packing(path):
        case "gzip":
            return cast(IO[bytes], gzip.open(path))
        case "zstd":
            import pyarrow  # slow to import

            return io.BufferedReader(pyarrow.CompressedInputStream(path.open("rb"), "zstd"))
    return path.open("rb")


def _packing(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(4)
    return next((name for magic, name in _PACKINGS.items() if start.startswith(magic)), None)


def text_chunks(path: Path, max_bytes: int) -> Iterator[bytes]:
    """Bytes that are invalid in the file's encoding stay invalid, so only their row fails."""
    chunks = unpacked(path, max_bytes)
    first = next(chunks, b"")
    if name := other_format(first):
        raise UsageError(
            f"the file is {name}; it must be JSONL, plain or packed with gzip or zstd, or a "
            "CSV, TSV, Parquet or xlsx table that the `splitbatch` command reads with --template"
        )
    chunks = chain([first], chunks)
    if encoding := _wide_encoding(first):
        chunks = _transcoded(chunks, encoding)
    after_cr = False
    for chunk in filter(None, chunks):
        if after_cr:
            chunk = chunk.removeprefix(b"\n")
        after_cr = chunk.endswith(b"\r")
        yield chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk


def other_format(start: bytes) -> str | None:
    """What a file is, if its first bytes show that it is not text."""
    return next((name for magic, name in _OTHER_FORMATS.items() if start.startswith(magic)), None)


def _wide_encoding(start: bytes) -> str | None:
    """By the byte order mark, or else by the zeros around the first characters, which are ASCII."""
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        width = len("a".encode(encoding))
        head = start[: 2 * width].decode(encoding, errors="replace")
        if head.startswith("\ufeff") or (len(head) == 2 and head.isascii() and "\0" not in head):
            return encoding
    return None


def _transcoded(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)(errors="surrogatepass")
    try:
        for chunk in chunks:
            yield decoder.decode(chunk).encode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        raise UsageError(f"the file starts as {encoding} but is damaged: {error.reason}") from error
    if decoder.getstate()[0]:  # cut off inside a character
        yield b"\xff"
