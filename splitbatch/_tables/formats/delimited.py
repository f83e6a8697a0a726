"""CSV and TSV, in which every cell is text."""

import csv
import io
import logging
import shlex
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice
from statistics import mode
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from jobs.input.decoding import open_unpacked, other_format
from protocol.errors import UsageError
from splitbatch._tables.cells import BATCH_BYTES, BATCH_ROWS, FAULT, as_text, fault, python_cells
from splitbatch._tables.files import File
from splitbatch._tables.input.columns import listed, loose
from splitbatch._tables.options import Layout
from splitbatch._tables.periods import period_frequency

log = logging.getLogger(__name__)

# A longer cell or line refuses the file, since it would have to be held whole to find its end.
MAX_CHARACTERS = 256 << 20
_USUAL_DELIMITERS = ",;\t|"
_TITLE_LINES = 100
_FIRST_RECORDS = 100  # which show whether rows end in a delimiter
_FORMULA = r"^([\t\r]|\s*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"  # full-width signs too
_NUMBER = r"^ *[+-]?(\d[\d.,]*|\.\d+)([eE][+-]?\d+)?%? *$"

Row = tuple[int, list[str]]  # with the line on which it starts


def read(files: list[File], layout: Layout, delimiter: str) -> pa.RecordBatchReader:
    files = [file for file in files if file.path.stat().st_size] or files  # parts without rows
    with closing(_rows(files[0], layout, delimiter)) as rows:
        _, names = next(rows)
    schema = pa.schema([*((name, pa.string()) for name in names), FAULT])
    batches = (batch for file in files for batch in _batches(file, layout, delimiter, schema))
    return pa.RecordBatchReader.from_batches(schema, batches)


def _batches(
    file: File, layout: Layout, delimiter: str, schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    rows, names = _rows(file, layout, delimiter), schema.names[:-1]
    _, header = next(rows)
    if sorted(header) != sorted(names):
        raise UsageError(
            f"{file.name} has the columns {listed(header)}, and the first file {listed(names)}"
        )
    width = len(header)
    places = sorted(range(width), key=header.__getitem__)
    order = dict(zip(sorted(range(width), key=names.__getitem__), places, strict=True))
    first = _first_records(rows)
    usual, records = mode([len(cells) for _, cells in first] or [0]), chain(first, rows)
    while True:
        flat: list[str] = []  # rather than a list for each row, which the collector would visit
        faults, size = [], 0
        for line, cells in islice(records, BATCH_ROWS):
            fits = len(cells) == width or (width < len(cells) == usual and not any(cells[width:]))
            faults.append(None if fits else _ragged(file, line, cells, width))
            flat += cells if len(cells) == width else [*cells, *[""] * width][:width]
            if (size := size + len("".join(cells))) > BATCH_BYTES:
                break
        if not faults:
            return
        columns = [flat[order[index] :: width] for index in range(width)]
        yield pa.record_batch([*columns, faults], schema=schema)


def _first_records(rows: Iterator[Row]) -> list[Row]:
    first, size = [], 0
    for row in islice(rows, _FIRST_RECORDS):
        first.append(row)
        if (size := size + sum(map(len, row[1]))) > BATCH_BYTES:
            break
    return first


def _ragged(file: File, line: int, cells: list[str], width: int) -> str:
    """Its cells may be under the wrong names, so it fails."""
    message = f"{file.name}, line {line}: the row has {len(cells)} cell(s) and the header {width}"
    if len(cells) > width:
        message += f", which leaves {listed(cells[width:])}; put a cell with a delimiter in quotes"
    if width == 1:
        message += ", or name another with --delimiter, or skip a title with --skip-rows"
    return fault("invalid_value", message)


def _rows(file: File, layout: Layout, usual: str) -> Generator[Row, None, None]:
    """The header, then the records. Empty rows are skipped."""
    csv.field_size_limit(MAX_CHARACTERS)
    lines, line = islice(_lines(file, layout.encoding), layout.skip_rows, None), layout.skip_rows
    for header in lines:
        if header.strip(_USUAL_DELIMITERS + ' "\r\n'):
            break
        line += 1
    else:
        raise UsageError(f"{file.name} is empty: it has no header")
    delimiter = layout.delimiter or _delimiter(header, usual)
    reader = csv.reader(
        chain([header], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if layout.literal_quotes else csv.QUOTE_MINIMAL,
        skipinitialspace=0 < header.count(delimiter) == header.count(f"{delimiter} "),
        strict=True,
    )
    above, may_warn = line, delimiter == "\t" and delimiter in header
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line + 1, cells
            start, line = line, above + reader.line_num
            if line - start > 1 and may_warn and _are_whole_rows(cells, line - start):
                may_warn = False
                log.warning(
                    "%s, lines %d to %d: a pair of quotes makes these one row, though each has a "
                    "row's tabs; if quotes are ordinary characters here, add --literal-quotes",
                    *(file.name, start + 1, line),
                )
    except csv.Error as error:
        raise UsageError(
            f"{file.name}, line {line + 1}: a cell in quotes does not end as it should ({error}). "
            "If quotes are ordinary characters in this file, add --literal-quotes; if the "
            "delimiter is another, add --delimiter"
        ) from None


def _are_whole_rows(cells: list[str], lines: int) -> bool:
    """Whether the lines of one record have as many tabs as if each were a record."""
    return "".join(cells).count("\t") == (len(cells) - 1) * (lines - 1) > 0


def _delimiter(header: str, usual: str) -> str:
    if usual not in header:
        with suppress(csv.Error):  # one column
            return csv.Sniffer().sniff(header[:1024], _USUAL_DELIMITERS).delimiter
    return usual


def _lines(file: File, encoding: str | None) -> Iterator[str]:
    with open_unpacked(file.path) as packed:
        start = packed.read(8)
    if kind := other_format(start):
        raise UsageError(
            f"{file.name} is {kind}; a table must be CSV, TSV, Parquet or xlsx, and be named so"
        )
    encoding, number = encoding or "utf-8", 0
    try:
        with io.TextIOWrapper(open_unpacked(file.path), encoding, newline="") as text:
            while line := text.readline(MAX_CHARACTERS):
                number += 1
                if len(line) == MAX_CHARACTERS:
                    raise UsageError(
                        f"{file.name}: line {number} is past {MAX_CHARACTERS >> 20} MiB"
                    )
                if number == 1 and "\0" in line:  # no header has one, though it decodes
                    raise _not_text(file, encoding, line[:30])
                yield line if number > 1 else line.removeprefix("\ufeff")
    except LookupError:
        raise UsageError(f"--encoding {encoding} is unknown; try cp1252 or utf-16") from None
    except UnicodeError as error:
        at = getattr(error, "start", 0)
        near = getattr(error, "object", b"")[max(at - 20, 0) : at + 10]
        raise _not_text(file, encoding, near) from None


def _not_text(file: File, encoding: str, near: str | bytes) -> UsageError:
    return UsageError(
        f"{file.name} is not {encoding} text, near {near!r}; name its encoding, as in --encoding "
        "cp1252, which is that of Excel's CSV on Western Windows, or --encoding utf-16 for its "
        '"Unicode text"'
    )


def find_header(file: File, layout: Layout, names: Sequence[str]) -> str | None:
    wanted = set(map(loose, names))
    for skipped, line in enumerate(islice(_lines(file, layout.encoding), _TITLE_LINES)):
        for delimiter in _USUAL_DELIMITERS:
            if wanted <= {loose(cell.strip().strip('"')) for cell in line.split(delimiter)}:
                if skipped != layout.skip_rows:
                    return (
                        f"the header seems to be on line {skipped + 1}: add --skip-rows {skipped}"
                    )
                spelled = shlex.quote("\\t" if delimiter == "\t" else delimiter)
                return f"the delimiter seems to be another: add --delimiter {spelled}"
    return None


def write(
    table: pa.RecordBatchReader, file: IO[bytes], delimiter: str, escape_formulas: bool
) -> None:
    def write_columns(columns: list[pa.Array]) -> None:
        cells = [(_defused(c) if escape_formulas else c).to_pylist() for c in columns]
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=delimiter).writerows(zip(*cells, strict=True))
        file.write(text.getvalue().encode())

    write_columns([pa.array([name]) for name in table.schema.names])
    for batch in table:
        write_columns([_texts(batch, index) for index in range(batch.num_columns)])


def _texts(batch: pa.RecordBatch, index: int) -> pa.Array:
    field = batch.schema.field(index)
    is_number = pa.types.is_integer(field.type) and not period_frequency(field)
    if field.type == pa.string() or is_number:
        return batch.column(index).cast(pa.string())
    return pa.array(map(as_text, python_cells(batch, index)), pa.string())


def _defused(texts: pa.Array) -> pa.Array:
    """A spreadsheet shows what follows an apostrophe as text."""
    starts_like_formula = pc.match_substring_regex(texts, _FORMULA)
    if not starts_like_formula.true_count:
        return texts
    risky = pc.and_not(starts_like_formula, pc.match_substring_regex(texts, _NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", texts, ""), texts)
