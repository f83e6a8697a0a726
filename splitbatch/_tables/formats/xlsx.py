"""Excel workbooks. openpyxl is slow to import, so only the functions that need it do."""

import datetime
import logging
import math
import re
import shlex
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from decimal import Decimal
from itertools import islice
from typing import IO, Any

import pyarrow as pa

from jobs.input.decoding import too_large
from protocol.errors import UsageError
from splitbatch._tables.cells import MAX_COLUMNS, as_text, python_cells, typed_table
from splitbatch._tables.files import File
from splitbatch._tables.input.columns import listed, loose
from splitbatch._tables.options import Layout

log = logging.getLogger(__name__)

_MAX_ROWS, _MAX_CHARACTERS, _MAX_DIGITS = 1_048_575, 32_767, 15
_TITLE_ROWS = 100
_MILLISECOND = datetime.timedelta(milliseconds=1)
# XML cannot hold these characters, so a workbook spells them as _x000D_, and that "_" likewise.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_ESCAPE = re.compile(r"_x(00[0-9A-Fa-f]{2}|FFF[EF])_")
_PADDED = re.compile("0[0 -]*0")

Key = tuple[str, int]  # a column's name, and how many to its left have the same


class NoRows(UsageError):
    pass


def read(files: list[File], layout: Layout, max_bytes: int) -> pa.RecordBatchReader:
    """A column of mixed types is text."""
    size = 0
    for file in files:
        with _named(file), zipfile.ZipFile(file.path) as archive:
            members = archive.infolist()
        size += sum(member.file_size for member in members)  # zipfile never unpacks more
        if size > max_bytes:
            raise too_large(max_bytes)
    records = (record for file in files for record in _records(file, layout))
    return typed_table(records, lambda key: key[0], mixed=pa.string())


def _records(file: File, layout: Layout) -> Iterator[dict[Key, Any]]:
    rows = islice(_rows(file, layout.sheet), layout.skip_rows, None)
    filled = (row for row in rows if any(as_text(cell).strip() for cell in row))
    keys: list[Key] = []
    seen: Counter[str] = Counter()

    def add_column(name: str) -> None:
        keys.append((name, seen[name]))
        seen[name] += 1

    for name in next(filled, []):
        add_column(as_text(name))
    blank, any_row = dict.fromkeys(keys), False
    for row in filled:
        while len(keys) < len(row):
            add_column("")
        any_row = True
        yield blank | dict(zip(keys, row, strict=False))
    if not any_row:
        raise NoRows(f"{file.name} has no rows under a header; --sheet picks another sheet")


def _rows(file: File, name: str | None) -> Iterator[list[Any]]:
    """openpyxl gives either formulas or their saved values, so the first formula starts a second
    reading of the sheet."""
    with _named(file), ExitStack() as stack:
        sheet = _choose_sheet(file, stack.enter_context(_workbook(file, False)), name)
        saved, warned = None, False
        for number, cells in enumerate(_cells(sheet)):
            if not saved and any(cell.data_type == "f" for cell in cells):
                values = stack.enter_context(_workbook(file, True))[sheet.title]
                saved = islice(_cells(values), number, None)
            row = []
            for cell, value in zip(cells, next(saved) if saved else cells, strict=True):
                if cell.data_type == "f" and value.value is None and value.data_type == "n":
                    if not warned:
                        where = f"{file.name}, cell {cell.coordinate}"
                        log.warning("%s: a formula with no saved value is read as its text", where)
                    warned = True
                    row.append(getattr(cell.value, "text", cell.value))
                else:
                    row.append(_value(value))
            yield row


def _choose_sheet(file: File, book: Any, name: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name is None:
        shown = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
        name = (shown or [*sheets])[0]
        if len(shown) > 1:
            log.info("%s: reading the sheet %r; --sheet picks another", file.name, name)
    if name not in sheets:
        raise UsageError(f"{file.name} has no sheet {name!r}, only {listed(sheets)}")
    return sheets[name]


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs declare too few rows
    yield from sheet.iter_rows()


def _value(cell: Any) -> Any:
    value = cell.value
    if type(value) is str:
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
    if type(value) is int and value >= 0:
        mask = cell.number_format.partition(";")[0].replace("\\", "")
        if _PADDED.fullmatch(mask):
            return _as_code(value, mask)
    if type(value) is datetime.datetime and value.time() == datetime.time():
        return value if "h" in cell.number_format.lower() else value.date()
    return value


def _as_code(number: int, mask: str) -> str:
    """Such as 007, or 00000-1234. Digits that the mask has no place for go in front."""
    digits = [*str(number).zfill(mask.count("0"))]
    filled = [digits.pop() if place == "0" else place for place in reversed(mask)]
    return "".join([*digits, *reversed(filled)])


@contextmanager
def _workbook(file: File, saved_values: bool) -> Iterator[Any]:
    import openpyxl

    # They are about styles and extensions, which do not concern a reader of values.
    warnings.filterwarnings("ignore", module="openpyxl")
    with file.path.open("rb") as stream:
        book = openpyxl.load_workbook(stream, True, data_only=saved_values, keep_links=False)
        with closing(book):
            yield book


@contextmanager
def _named(file: File) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged file causes
        raise UsageError(
            f"cannot read {file.name} as an xlsx workbook without a password: {error}"
        ) from error


def find_header(file: File, names: Sequence[str]) -> str | None:
    wanted = set(map(loose, names))
    with _named(file), _workbook(file, True) as book:
        for sheet in book.worksheets:
            for skipped, cells in enumerate(islice(_cells(sheet), _TITLE_ROWS)):
                if wanted <= {loose(as_text(cell.value)) for cell in cells}:
                    options = [f"--sheet {shlex.quote(sheet.title)}"] * (len(book.worksheets) > 1)
                    options += [f"--skip-rows {skipped}"] * (skipped > 0 or not options)
                    where = f"row {skipped + 1} of the sheet {sheet.title!r}"
                    return f"the header seems to be {where}: add {' '.join(options)}"
    return None


def check_rows(rows: int) -> None:
    if rows > _MAX_ROWS:
        raise _cannot_hold(f"{_MAX_ROWS:,} rows under the header")


def check_cells(table: pa.RecordBatchReader) -> None:
    """Raises UsageError for a table that `write` would refuse."""
    for _ in _writable_rows(table):
        pass


def write(table: pa.RecordBatchReader, file: IO[bytes]) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.writer.excel import ExcelWriter

    def typed(value: Any) -> Any:
        """Left to itself, openpyxl takes "=1+1" for a formula, and rounds floats."""
        if type(value) not in (str, float):
            return value
        cell = WriteOnlyCell(sheet, str(value))
        cell.data_type = "s" if type(value) is str else "n"
        return cell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Answers")
    try:
        for row in _writable_rows(table):
            sheet.append(list(map(typed, row)))
    finally:
        sheet.close()
    # `book.save` would leave its archive open after a failed write.
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        ExcelWriter(book, archive).save()


def _writable_rows(table: pa.RecordBatchReader) -> Iterator[Sequence[Any]]:
    names = table.schema.names
    if len(names) > MAX_COLUMNS:
        raise _cannot_hold(f"{MAX_COLUMNS:,} columns")
    yield [_writable(name) for name in names]
    number = 0
    for batch in table:
        check_rows(number + batch.num_rows)
        columns = [map(_writable, python_cells(batch, index)) for index in range(len(names))]
        for row in zip(*columns, strict=True):
            number += 1
            for name, cell in zip(names, row, strict=True):
                if type(cell) is str and _is_too_long(cell):
                    limit = f"{_MAX_CHARACTERS:,} characters in a cell"
                    raise _cannot_hold(f"{limit}, and {name!r} in row {number:,} has more")
            yield row


def _is_too_long(text: str) -> bool:
    """Excel counts in UTF-16."""
    return 2 * len(text) > _MAX_CHARACTERS and len(text.encode("utf-16-le")) > 2 * _MAX_CHARACTERS


def _cannot_hold(limit: str) -> UsageError:
    return UsageError(f"xlsx holds at most {limit}; use .parquet, .csv or .jsonl")


def _writable(cell: Any) -> Any:
    """A value that no type of Excel's holds exactly is written as text."""
    match cell:
        case None | bool():
            return cell
        case int() if abs(cell) < 10**_MAX_DIGITS:
            return cell
        case float() if math.isfinite(cell):
            return cell
        case Decimal() if len(cell.as_tuple().digits) <= _MAX_DIGITS:
            return float(cell)
        case datetime.datetime() | datetime.time() if cell.tzinfo or cell.microsecond % 1000:
            pass
        case datetime.date() if cell.year > 1900:
            return cell
        case datetime.time():
            return cell
        case datetime.timedelta() if cell.days >= 0 and not cell % _MILLISECOND:
            return cell
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", as_text(cell))
