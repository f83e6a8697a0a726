"""Files as programs and people save them, and the limits on their size."""

import datetime
import gzip
import io
import random
import re
import shlex
import zipfile
from unittest.mock import patch

import pyarrow as pa
import pytest

from jobs.input.reader import read_rows
from jobs.input.scanner import MAX_ROW_BYTES
from protocol.errors import UsageError
from splitbatch._tables.cells import BATCH_BYTES
from splitbatch._tables.files import File, find_files, would_find
from splitbatch._tables.formats import delimited, parquet, read_table
from splitbatch._tables.options import Layout
from tests.splitbatch.tables.samples import (
    HEADER,
    ROWS,
    as_csv,
    as_jsonl,
    as_parquet,
    as_xlsx,
    prompts,
    requests,
    zstd,
)

EVERY_CELL = "{{ id }}|{{ text }}|{{ note }}"
EXPECTED = ["|".join(row) for row in ROWS]
SPACED = 'id, text, note\n007, "Où, ""ça""; non?", NA\n1e5, "one\ntwo", \n3, ' + ", ".join(
    ROWS[2][1:]
)
GAPS = [[], HEADER, ROWS[0], [], ["", "", ""], ["  "], *ROWS[1:], ["", "", ""]]

FORMS = {
    "plain.csv": as_csv(),
    "CAPITALS.CSV": as_csv(lineterminator="\n"),
    "mac.csv": as_csv().replace("\r\n", "\r"),
    "bom.csv": as_csv(quoting=1).encode("utf-8-sig"),
    "semicolons.csv": as_csv(delimiter=";"),
    "tabs.csv": as_csv(delimiter="\t"),
    "spaced.csv": SPACED,
    "gaps.csv": as_csv(GAPS),
    "trailing.csv": as_csv([HEADER, *([*row, ""] for row in ROWS)]),
    "header.csv": as_csv([["ID ", " Text", "NOTE"], *ROWS]),
    "plain.tsv": as_csv(delimiter="\t"),
    "packed.csv.gz": gzip.compress(as_csv().encode()),
    "frames.csv.zst": zstd(as_csv([HEADER]).encode()) + zstd(as_csv(ROWS).encode()),
    "plain.parquet": as_parquet(),
    "plain.xlsx": as_xlsx(),
    "gaps.xlsx": as_xlsx([[None, *row] for row in GAPS]),
    "plain.jsonl": as_jsonl(),
    "packed.jsonl.zst": zstd(as_jsonl().encode()),
    "piped-csv": as_csv(),
    "piped-jsonl": as_jsonl(),
    "piped-parquet": as_parquet(),
    "piped-xlsx": as_xlsx(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_prompts(opened, name):
    assert prompts(opened(name, FORMS[name], EVERY_CELL)) == EXPECTED


def notes_first(book):
    book.create_sheet("Read me", 0).append(["Notes"])
    book["Read me"].append(["None."])


TITLED = [["Report"], [], HEADER, *ROWS]
AMBIGUOUS = {
    "title.csv": as_csv(TITLED),
    "title-semicolons.csv": as_csv([["Report", "", ""], *TITLED[1:]], delimiter=";"),
    "sep.csv": "sep=,\n" + as_csv(),
    "comma-in-header.csv": as_csv([[*HEADER, "a,b"], *([*r, "x"] for r in ROWS)], delimiter=";"),
    "windows.csv": as_csv().encode("cp1252"),
    "title.xlsx": as_xlsx(TITLED),
    "later-sheet.xlsx": as_xlsx(TITLED, notes_first),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_the_option_that_a_refusal_names_settles_the_file(opened, name):
    with pytest.raises(UsageError) as refusal:
        opened(name, AMBIGUOUS[name], EVERY_CELL).requests()
    words = shlex.split(re.search(r"(?:add|as in) (--.*?)(?:, which|$)", str(refusal.value))[1])
    options = {
        flag[2:].replace("-", "_"): int(value) if value.isdecimal() else value
        for flag, value in zip(words[::2], words[1::2], strict=True)
    }
    assert prompts(opened(name, AMBIGUOUS[name], EVERY_CELL, **options)) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("given", [None, "cp1252"])
def test_a_wide_encoding_is_refused_until_it_is_named(opened, encoding, given):
    for text in ("text\r\nonly ASCII", as_csv(delimiter="\t")):
        with pytest.raises(UsageError, match="--encoding utf-16"):
            opened("unicode.txt", text.encode(encoding), encoding=given).requests()
    named = opened("unicode.txt", text.encode(encoding), EVERY_CELL, encoding=encoding)
    assert prompts(named) == EXPECTED


def test_quotes_that_are_only_characters_are_never_dropped_or_run_on(opened):
    texts = ['"Great" film', '"so, I said', "fine"]
    for start in (0, 1):
        content = "\n".join(["text", *texts[start:]])
        with pytest.raises(UsageError, match=r"line 2: a cell in quotes.*--literal-quotes"):
            opened("t.tsv", content).requests()
        assert prompts(opened("t.tsv", content, literal_quotes=True)) == texts[start:]


def test_a_row_with_too_many_or_too_few_cells_fails_alone(opened):
    content = 'id,text\n1,"a\nb"\n2,c,d\n3\n4,e\nfive, or so,\n'
    _, long, short, last, shifted = prompts(opened("t.csv", content))
    assert "line 7: the row has 3 cell(s)" in shifted[1]
    assert "line 4: the row has 3 cell(s)" in long[1] and "leaves 'd'" in long[1]
    assert "line 5: the row has 1 cell(s)" in short[1] and last == "e"


def test_a_first_row_with_a_bare_comma_does_not_pass_for_one_that_ends_in_a_delimiter(opened):
    content = "id,text,note\n1,Hello, world,\n2,fine,\n3,good,x\n4,Good, bad,\n5,ok,\n"
    failed = [not isinstance(prompt, str) for prompt in prompts(opened("t.csv", content))]
    assert failed == [True, False, False, True, False]


def test_stray_quotes_that_join_rows_of_a_tsv_file_are_pointed_out(opened, caplog):
    assert prompts(opened("t.tsv", 'id\ttext\n1\t"two\nlines"\n')) == ["two\nlines"]
    assert not caplog.text
    opened("t.tsv", 'id\ttext\n1\t"Great\n2\tfine\n3\tit is 15"\n4\tok\n').requests()
    assert re.search("lines 2 to 4: .*--literal-quotes", caplog.text)


@pytest.mark.parametrize(
    ("content", "warns"),
    [
        ('{"id": {"0": 1, "1": 2}, "text": {"0": "a", "1": "b"}}', True),
        ('{"text": ["a", "b"]}', True),
        ('{"text": "a", "tags": ["a", "b"]}', False),
        ('{"text": ["a", "b"]}\n' * 2, False),
    ],
)
def test_json_that_holds_columns_is_pointed_out(opened, caplog, content, warns):
    opened("t.json", content).requests()
    assert ('orient="records"' in caplog.text) == warns


def test_an_empty_part_among_csv_files_is_passed_over(tmp_path):
    files = [File(f"{n}.csv", tmp_path / f"{n}.csv") for n in range(3)]
    for file, content in zip(files, ["", "text\na\n", ""], strict=True):
        file.path.write_text(content)
    assert read_table(files, Layout(), 1000).read_all()["text"].to_pylist() == ["a"]


def test_a_folder_includes_each_linked_folder_once(tmp_path):
    folder, other = tmp_path / "in", tmp_path / "other"
    for each in folder, other:
        each.mkdir()
        (each / "a.csv").touch()
    for name, target in {"2024": other, "latest": other, ".old": other, "loop": folder}.items():
        (folder / name).symlink_to(target)
    assert find_files(str(folder)) == [str(folder / "2024/a.csv"), str(folder / "a.csv")]
    assert would_find(str(folder), str(other / "out.csv"))
    assert not would_find(str(folder), str(tmp_path / "out.csv"))


def test_a_broken_json_record_fails_alone(opened):
    first, broken, last = prompts(opened("t.jsonl", '{"text": "a"}\n{"text": "b\n{}\n'))
    assert (first, broken[0], last) == ("a", "invalid_json", "")


def test_keys_that_the_first_json_record_lacks_give_their_own_cells(opened):
    records = [{"text": "a"}, {"text": "b", "title": "T", "key": "K", "note": "N"}]
    source = opened("t.jsonl", as_jsonl(records), "{{ title }}|{{ note }}", id_column="key")
    assert prompts(source) == ["|", "T|N"]
    assert [row["custom_id"] for row in requests(source)] == ["row-1", "K"]


def test_a_broken_first_json_record_shifts_no_column(opened):
    broken, *rest = prompts(opened("t.jsonl", '{"id": "x\n' + as_jsonl(), EVERY_CELL))
    assert (broken[0], rest) == ("invalid_json", EXPECTED)


def test_empty_cells_that_the_template_reads_are_pointed_out(opened, caplog):
    opened("t.csv", as_csv()).requests()
    assert not caplog.text
    opened("t.csv", as_csv([HEADER, *ROWS, ["Total", "", "3"]])).requests()
    assert "empty cell of 'text' in 1 row(s), first in row 4" in caplog.text


def replaced_in_sheet(content, old, new):
    source, file = zipfile.ZipFile(io.BytesIO(content)), io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            data = source.read(name)
            assert old in data or "sheet1" not in name
            target.writestr(name, data.replace(old, new))
    return file.getvalue()


@pytest.mark.parametrize(
    ("mask", "text"), [(r"00000\-0000", "00000-1234"), ("00000;@", "01234"), ("0-0", "123-4")]
)
def test_a_code_in_a_workbook_keeps_its_zeros(opened, mask, text):
    content = as_xlsx(
        [["text"], [1234]], lambda book: setattr(book.active["A2"], "number_format", mask)
    )
    assert prompts(opened("t.xlsx", content)) == [text]


def test_a_workbooks_cells_read_as_they_were_typed(opened, caplog):
    day, moment = datetime.date(2024, 1, 31), datetime.datetime(2024, 1, 31, 8, 30)
    cells = [7, 12, 12.5, "007", day, moment, True, "#DIV/0!", "a_x000D_b", "=1+1", "=2+2"]

    def pad(book):
        book.active["A2"].number_format = "000"

    content = as_xlsx([["text"], *zip(cells)], pad)
    saved = re.search(
        rb"<f>1\+1</f><v.*?>(</v>)?",
        zipfile.ZipFile(io.BytesIO(content)).read("xl/worksheets/sheet1.xml"),
    )[0]
    content = replaced_in_sheet(content, saved, b"<f>1+1</f><v>2</v>")
    content = replaced_in_sheet(content, b'ref="A1:A12"', b'ref="A1"')
    assert prompts(opened("t.xlsx", content)) == [
        *["007", "12", "12.5", "007", "2024-01-31", "2024-01-31 08:30:00", "True", "#DIV/0!"],
        *["a\rb", "2", "=2+2"],
    ]
    assert "cell A12: a formula with no saved value" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", b"", "is empty"),
        ("t.csv", b"\n,,\n", "has no header"),
        ("t.csv", b"text\n", "no rows"),
        ("t.csv", b"text,text\na,b", "several such columns"),
        ("t.csv", as_xlsx(), "is a zip archive or a spreadsheet"),
        ("t.xls", b"\xd0\xcf\x11\xe0....", "is an xls workbook"),
        ("t.csv.gz", gzip.compress(as_csv().encode())[:-9], "gzip file is damaged or cut off"),
        ("t.csv.zst", zstd(as_csv().encode())[:-9], "zstd file is damaged or cut off"),
        ("t.parquet", as_parquet()[:-9], "cannot read t.parquet as Parquet"),
        ("t.xlsx", as_csv(), "cannot read t.xlsx as an xlsx workbook"),
        ("t.xlsx", replaced_in_sheet(as_xlsx(), b"</sheetData>", b""), "as an xlsx workbook"),
        ("t.xlsx", as_xlsx([HEADER]), "no rows"),
        ("t.jsonl", as_csv(), "no row is a JSON object"),
    ],
    ids=range(13),
)
def test_an_unusable_file_is_refused(opened, name, content, cause):
    with pytest.raises(UsageError, match=cause):
        opened(name, content).requests()


@pytest.mark.parametrize(
    "name", ["t.csv", *(pytest.param(n, marks=pytest.mark.slow) for n in ("t.parquet", "t.jsonl"))]
)
def test_a_cell_past_the_row_limit_is_an_error_row(opened, name):
    texts = ["a", "b" * (MAX_ROW_BYTES + 1), "c"]
    content = {
        "t.csv": lambda: "\n".join(["text", *texts]),
        "t.parquet": lambda: as_parquet(pa.table({"text": texts})),
        "t.jsonl": lambda: as_jsonl({"text": text} for text in texts),
    }[name]()
    rows = list(read_rows(opened(name, content).requests(), 1 << 30))
    assert [row.value["custom_id"] for row in rows] == ["row-1", "row-2", "row-3"]
    assert ["messages" in row.value for row in rows] == [True, False, True]
    assert "past the limit of 32 MiB" in repr(rows[1])


@pytest.mark.parametrize("cell", ["b" * 300, '"' + "b\n" * 150 + '"'], ids=["line", "lines"])
def test_a_cell_that_is_too_long_to_hold_refuses_the_file(opened, cell):
    with patch.object(delimited, "MAX_CHARACTERS", 200), pytest.raises(UsageError, match="line 3"):
        opened("t.csv", f"text\na\n{cell}\nc").requests()


def repeated_parquet(rows, as_dictionary=False):
    """A value of 1 MiB in every row, which the file holds once."""
    column = pa.DictionaryArray.from_arrays(pa.array([0] * rows, pa.int32()), ["a" * (1 << 20)])
    options = {
        "store_schema": as_dictionary,
        "compression": "zstd",
        "dictionary_pagesize_limit": 1 << 22,
    }
    return as_parquet(pa.table({"text": column}), **options)


BOMBS = {
    "t.csv.gz": lambda: gzip.compress(b"text\n" * 200_000) * 500,
    "t.csv.zst": lambda: zstd(b"text\n" * 200_000) * 1000,
    "t.jsonl.zst": lambda: zstd(b'{"text": "a"}\n' * 100_000) * 1000,
    "repeated.parquet": lambda: repeated_parquet(100_000),
    "categories.parquet": lambda: repeated_parquet(100_000, as_dictionary=True),
    "many.parquet": lambda: as_parquet(pa.table({"text": pa.nulls(1_000_000)})),
    "t.xlsx": lambda: replaced_in_sheet(
        as_xlsx(), b"<sheetData>", b"<sheetData>" + b" " * 9_000_000
    ),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_unpacks_past_the_limit_is_refused_before_any_row_is_read(opened, name):
    content = BOMBS[name]()
    assert len(content) < 1 << 20
    with (
        patch("splitbatch._tables.input.records.RequestBuilder", side_effect=AssertionError),
        pytest.raises(UsageError, match="past the job size limit"),
    ):
        opened(name, content, max_bytes=8 << 20).requests()


def test_requests_past_the_limit_are_refused_too(opened):
    with pytest.raises(UsageError, match="past the job size limit"):
        opened("t.csv", as_csv(), "{{ text * 1000 }}", max_bytes=10_000).requests()


def test_large_parquet_rows_come_a_few_at_a_time(tmp_path):
    (tmp_path / "t").write_bytes(repeated_parquet(40))
    sizes = [(batch.num_rows, batch.nbytes) for batch in parquet.batches(tmp_path / "t")]
    assert sum(rows for rows, _ in sizes) == 40 and max(size for _, size in sizes) <= BATCH_BYTES


def test_a_large_dictionary_does_not_count_once_for_each_batch(opened):
    texts = [f"{number:0500}" for number in range(10_000)]
    content = as_parquet(pa.table({"text": pa.array(texts).dictionary_encode()}))
    source = opened("t.parquet", content, max_bytes=6_000_000)
    assert prompts(source) == texts and pa.types.is_dictionary(source.records().schema[0].type)


def test_parquet_files_with_other_columns_and_types_are_one_table(tmp_path):
    tables = {"a": {"text": ["a"], "n": [None]}, "b": {"n": [1], "text": ["b"], "more": [True]}}
    tables["c"] = {"text": [3]}
    for name, columns in tables.items():
        (tmp_path / name).write_bytes(as_parquet(pa.table(columns)))
    files = [File(name, tmp_path / name) for name in tables]
    assert parquet.read(files[:2], 1 << 20).read_all().to_pylist() == [
        {"text": "a", "n": None, "more": None},
        {"text": "b", "n": 1, "more": True},
    ]
    with pytest.raises(UsageError, match=r"cannot read c as Parquet.*incompatible types"):
        parquet.read(files, 1 << 20)


@pytest.mark.parametrize("indices", [range(3), range(1, 10**9, 1000), [0, 4095, 4096, 8999]])
def test_a_selection_keeps_each_records_id_and_line(opened, indices):
    whole = opened("t.csv", "text\n" + "".join(f"t{n}\n" for n in range(9000)))
    part, chosen = whole.select(indices), [index for index in indices[:20] if index < 9000]
    rows = read_rows(part.requests(), 1 << 30)
    found = [
        (row.line, row.value["custom_id"], row.value["messages"][0]["content"]) for row in rows
    ]
    assert found == [(index + 1, f"row-{index + 1}", f"t{index}") for index in chosen]
    assert part.records().read_all()["text"].to_pylist() == [f"t{index}" for index in chosen]
    assert part.count() == len(prompts(whole)) == 9000


def test_a_selection_of_batch_rows_keeps_their_ids_lines_and_faults(opened):
    whole = opened("t.jsonl", '{"prompt": "a"}\n\n{"prompt": \n{"prompt": "c"}\n', template=None)
    broken, last = read_rows(whole.select([1, 2]).requests(), 1 << 30)
    assert (broken.line, broken.value["splitbatch_failure"][0]) == (3, "invalid_json")
    assert (last.line, last.value, whole.count()) == (4, {"prompt": "c", "custom_id": "row-3"}, 3)
    assert whole.requests() == whole.files[0].path


def test_batch_rows_are_read_whatever_their_name_or_packing(opened):
    for name, content in [("rows.csv", b'{"prompt": "a"}'), ("r.zst", zstd(b'{"prompt": "a"}'))]:
        [row] = read_rows(opened(name, content, template=None).requests(), 1 << 30)
        assert row.value == {"prompt": "a"}


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv", "t.xlsx", "t.parquet"])
@pytest.mark.parametrize("seed", range(3))
def test_each_prompt_has_its_own_records_cells_whichever_are_missing(opened, name, seed):
    chance, keys = random.Random(seed), list("abcde")
    records = [
        {key: f"{key}{row}" for key in chance.sample(keys, min(row + 1, chance.randint(1, 5)))}
        for row in range(30)
    ]
    chance.shuffle(keys)
    rows = [keys, *([record.get(key) for key in keys] for record in records)]
    table = pa.table({key: [record.get(key) for record in records] for key in keys})
    forms = {"t.jsonl": as_jsonl(records), "t.csv": as_csv(rows), "t.xlsx": as_xlsx(rows)}
    content = forms.get(name) or as_parquet(table)
    expected = ["|".join(record.get(key, "") for key in "abcde") for record in records]
    by_key = "{% for key in 'abcde' %}{{ '' if loop.first else '|' }}{{ row[key] }}{% endfor %}"
    for template in "{{ a }}|{{ b }}|{{ c }}|{{ d }}|{{ e }}", by_key:
        assert prompts(opened(name, content, template)) == expected
