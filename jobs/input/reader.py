"""Reads rows from JSONL, a JSON array or pretty-printed objects, streaming."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from jobs.input.decoding import check_size, text_chunks
from jobs.input.scanner import MAX_ROW_BYTES, Scanner
from protocol.errors import Failure, RowError, UsageError

MAX_NESTING = 64
MAX_VALUES = 2_000_000  # bounds the memory of a parsed row, which can be 30 times its text
_ROWS_TO_FIND_AN_OBJECT = 10_000

_COMMENTS = (b"#", b"//", b"/*", b"```", b"~~~", b"<!--")
_OPENS_ROWS = re.compile(rb"\[\s*(?:[{\]#/]|$)")
_ENDS_ROW = re.compile(rb"[ \t\0\x1a]*,?[ \t]*(?:[\n{#`]|//|$)")
_INNER_BRACKET = re.compile(rb'\]\s*(?:\}|,\s*")')  # in what is left of a row that closed early
_CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*("(?:[^"\\\n]|\\.){0,4096}"|-?\d{1,30}(?=\s*[,}]))')
_decode = msgspec.json.Decoder().decode


class RawRow(msgspec.Struct, gc=False):
    line: int
    value: dict[str, Any]  # beside a failure: at most the custom_id
    failure: Failure | None = None


def check_usable(path: Path, max_bytes: int) -> None:
    """Raises UsageError unless the file is within the limit and has a row that is an object."""
    rows = islice(read_rows(path, max_bytes), _ROWS_TO_FIND_AN_OBJECT)
    first = next(rows, None)
    if first is None:
        raise UsageError("the file is empty: it has no rows")
    if first.failure and not any(map(_is_object, rows)) and not _is_object(first):
        raise UsageError(
            f"no row is a JSON object (looking at up to {_ROWS_TO_FIND_AN_OBJECT} rows); "
            f"line {first.line}: {first.failure.message}"
        )
    check_size(path, max_bytes)


def _is_object(row: RawRow) -> bool:
    return row.failure is None or row.failure.code == "limit_exceeded"


def read_rows(path: Path, max_bytes: int) -> Iterator[RawRow]:
    """A broken row comes with a failure. Only a fault of the whole file raises UsageError."""
    scanner = Scanner(text_chunks(path, max_bytes))
    in_array = False
    is_jsonl = False  # then a line that is an array is a bad row, not a list of rows
    while True:
        scanner.skip_blank()
        start = scanner.peek(4)
        if not start:
            break
        if start.startswith(_COMMENTS):
            scanner.pass_line()
            scanner.row()
        elif start.startswith(b",") and (in_array or _ENDS_ROW.match(scanner.peek(64))):
            scanner.skip(1)
        elif start.startswith(b"]") and in_array:
            in_array = bool(_INNER_BRACKET.match(scanner.peek(4096)))
            scanner.skip(1)
        elif not (in_array or is_jsonl) and _OPENS_ROWS.match(scanner.peek(4096)):
            scanner.skip(1)
            in_array = True
        else:
            is_jsonl |= start.startswith(b"{") and not in_array
            line = scanner.line
            if not in_array:
                yield from _plain_rows(scanner)
            if scanner.line == line:
                yield _next_row(scanner, in_array)
    if in_array:
        yield RawRow(
            scanner.line, {}, Failure("invalid_json", "the array is cut off: no ] ends it")
        )


def _plain_rows(scanner: Scanner) -> Iterator[RawRow]:
    """The fast path: it stops at the first line that is anything but one valid object."""
    for text in scanner.whole_lines():
        try:
            value = _decode(text)
            # Dropping the brackets is quicker than counting them.
            if len(text) - len(text.replace(b"{", b"").replace(b"[", b"")) > MAX_NESTING:
                _check_nesting(value)
        except (ValueError, RecursionError, RowError):
            return
        yield RawRow(scanner.line, value)


def _next_row(scanner: Scanner, in_array: bool) -> RawRow:
    line = scanner.line
    if scanner.peek(1) == b"{" or (in_array and scanner.peek(1) == b"["):
        scanner.pass_brackets(in_array)
    elif in_array:
        scanner.pass_scalar()
    else:
        scanner.pass_line()
    if not (in_array or _ENDS_ROW.match(scanner.peek(64))):
        scanner.pass_line()
    text, too_large = scanner.row()
    try:
        if too_large:
            raise RowError(
                "limit_exceeded", f"the row is past the limit of {MAX_ROW_BYTES >> 20} MiB"
            )
        return RawRow(line, _parse(text, line))
    except RowError as error:
        if not in_array:  # what follows a broken row on its line is more of the same
            scanner.pass_line()
            scanner.row()
        elif text.startswith(b"{") and not too_large:
            text = scanner.realign(text)
            try:
                return RawRow(line, _parse(text, line))
            except RowError as own:  # not one that comes from the rows which it had run into
                return RawRow(line, _salvage(text), own.failure)
        return RawRow(line, _salvage(text), error.failure)


def _parse(text: bytes, line: int) -> dict[str, Any]:
    if sum(map(text.count, (b",", b"{", b"["))) > MAX_VALUES:
        raise RowError(
            "limit_exceeded", f"the row is past the limit of {MAX_VALUES} commas and brackets"
        )
    try:
        try:
            value = _decode(text)
        except ValueError:
            value = _parse_leniently(text, line)
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(value, dict):
        kind = "an array" if isinstance(value, list) else "a single value"
        raise RowError("invalid_json", f"a row must be a JSON object, and this is {kind}")
    _check_nesting(value)
    return value


def _parse_leniently(text: bytes, line: int) -> Any:
    """Python's parser explains a fault better, and lets NaN through for its field to be named."""
    try:
        value = json.loads(text.decode(), strict=False)
        msgspec.json.encode(value)
    except UnicodeDecodeError as error:
        cause = f"byte 0x{text[error.start]:02x} is not UTF-8; save the file as UTF-8"
    except UnicodeEncodeError:
        cause = "it holds half of a surrogate pair, which is not a character"
    except json.JSONDecodeError as error:
        cause = _explain(error, line)
    except ValueError:
        cause = "a number has too many digits"
    else:
        return value
    raise RowError("invalid_json", f"the row is not valid JSON: {cause}")


def _explain(error: json.JSONDecodeError, line: int) -> str:
    text = error.doc.rstrip()
    if not text.startswith(("{", "[")):
        if any(separator in text for separator in ",;\t"):
            return "it looks like CSV, which needs --template; here each row must be a JSON object"
        return "it does not start with {"
    if error.pos >= len(text) or error.msg.startswith("Unterminated"):
        return "it is cut off"
    what = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
    return f"{what} at line {line + error.lineno - 1}, column {error.colno}"


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> RowError:
    return RowError("limit_exceeded", f"the row is nested past the limit of {MAX_NESTING} levels")


def _salvage(text: bytes) -> dict[str, Any]:
    if match := _CUSTOM_ID.search(text):
        with suppress(ValueError):
            return {"custom_id": _decode(match[1])}
    return {}
