"""The answer columns, and what each format makes of a cell."""

import datetime
import io
import json
import math
import re
from decimal import Decimal
from unittest.mock import patch

import msgspec
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobs.records import Job, JobSpec
from jobs.store.output.rows import output_row
from jobs.work import Answer
from protocol.errors import Failure, UsageError
from protocol.requests import Choice, ToolCall
from splitbatch._tables.formats import xlsx
from splitbatch._tables.output.answers import with_answers
from splitbatch._tables.output.writing import write_results, write_table
from tests.jobs.samples import answer
from tests.splitbatch.tables.samples import as_jsonl, as_parquet, as_xlsx, prompts, read_back

JOB = Job(id="batch_1", spec=JobSpec(owner="", model="m", fingerprint=""), seed=0, created_at=0)
FAILED = Failure("server_error", "it broke")


def output(*answers):
    rows = (output_row(JOB, each.row, f"r{each.row}", 1, each) for each in answers)
    return [msgspec.json.Encoder().encode_lines(rows)]


def several(row, *texts):
    choices = [Choice(index=0, text=t, finish_reason="stop", completion_tokens=1) for t in texts]
    return Answer(row, [choices])


@pytest.fixture
def through(opened, tmp_path):
    """Where a file's records end up, beside answers."""

    def through(name, content, out, **options):
        source = opened(name, content, "{{ row }}")
        rows = output(*(answer(row + 1) for row in range(source.count())))
        with (tmp_path / out).open("wb") as file:
            write_results(rows, source.table(), file, out, **options)
        return tmp_path / out

    return through


def test_answers_meet_their_records_across_any_batches_and_chunks():
    numbers = [n for n in range(9000) if n % 7 or n > 5000]
    [lines] = output(*(answer(n + 1, str(n)) for n in numbers))
    chunks = (lines[start : start + 99_991] for start in range(0, len(lines), 99_991))
    table = with_answers(pa.table({"n": range(9100)}).to_reader(777), chunks).read_all()
    assert table["n"].to_pylist() == numbers == list(map(int, table["answer"].to_pylist()))


def test_a_column_appears_if_any_row_has_it_and_a_taken_name_gets_a_suffix():
    records = pa.table([[1, 2, 3]] * 3, names=["answer", "answer_2", "answer"])
    late = answer(3, "", reasoning="hm", tool_calls=(ToolCall("f", "{}"),))
    rows = output(answer(1), Answer(2, failure=FAILED), late)
    first, failed, last = with_answers(records.to_reader(), rows).read_all().to_pylist()
    assert list(first)[:6] == [
        "answer",
        "answer_2",
        "answer_3",
        "answer_4",
        "reasoning",
        "tool_calls",
    ]
    assert (first["answer_4"], first["reasoning"], last["reasoning"]) == ("blue", None, "hm")
    assert json.loads(last["tool_calls"])[0]["function"]["name"] == "f"
    assert list(failed.values())[3:] == [None] * 6 + ["server_error: it broke"]


def test_several_choices_are_lists():
    rows = output(several(1, "a"), Answer(2, failure=FAILED), several(3, "b", "c"))
    table = with_answers(None, rows).read_all()
    assert table["answer"].to_pylist() == [["a"], None, ["b", "c"]]
    assert table["completion_tokens"].to_pylist() == [1, None, 2]
    assert with_answers(None, [], n=2).schema.field("answer").type == pa.list_(pa.string())


def test_each_property_of_a_schema_gets_a_column_of_its_type():
    properties = {
        "mood": {"$ref": "#/$defs/Mood"},
        "stars": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "score": {"type": "number"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "inner": {"$ref": "#"},
    }
    schema = {
        "$defs": {"Mood": {"enum": ["up", "down"]}},
        "type": "object",
        "properties": properties,
    }
    whole = {"mood": "up", "stars": 4, "score": 1, "tags": ["a"], "inner": {"stars": 1}}
    texts = [json.dumps(whole), '{"stars": 100000000000000000000, "mood": "down"}', '{"mood": "u']
    rows = output(*(answer(n, text) for n, text in enumerate(texts, 1)), Answer(4, failure=FAILED))
    table = with_answers(None, rows, schema).read_all().select([f"answer.{p}" for p in properties])
    types = [pa.string(), pa.int64(), pa.float64(), pa.list_(pa.string()), pa.json_()]
    assert table.schema.types == types
    assert [list(row.values()) for row in table.to_pylist()] == [
        ["up", 4, 1.0, ["a"], '{"stars":1}'],
        ["down", None, None, None, None],
        [None] * 5,
        [None] * 5,
    ]


@pytest.mark.parametrize(
    ("schema", "value", "cell"),
    [
        ({"type": "array", "prefixItems": [{}], "items": {"type": "integer"}}, [1.5], "[1.5]"),
        ({"anyOf": [{"type": "integer"}, {"properties": {"a": {}}}]}, {"a": 1}, '{"a":1}'),
        ({"anyOf": [{"type": "integer"}, {}]}, 1.5, "1.5"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, 1, 1),
        ({"type": "number"}, 10**16, 1e16),
    ],
)
def test_a_propertys_column_holds_whatever_its_schema_allows(schema, value, cell):
    rows = output(answer(1, json.dumps({"p": value})))
    table = with_answers(None, rows, {"properties": {"p": schema}}).read_all()
    assert table["answer.p"].to_pylist() == [cell]


TYPED = pa.table(
    {
        "big": [2**63 - 1, None],
        "small": pa.array([0.1, math.inf], pa.float32()),
        "price": [Decimal("1.10"), Decimal("-12345678901234567.89")],
        "day": [datetime.date(2024, 1, 31), datetime.date(1850, 1, 1)],
        "at": pa.array([1, 10**18], pa.timestamp("ns", "UTC")),
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "view": pa.array(["x", None], pa.string_view()),
        "nested": [{"a": [0.1 + 0.2, math.inf]}, None],
        "blob": [b"\xff", b""],
        "nothing": pa.nulls(2),
    }
)


def test_parquet_keeps_every_type(through):
    table = pq.read_table(through("t.parquet", as_parquet(TYPED), "o.parquet"))
    assert table.select(TYPED.column_names).equals(pq.read_table(io.BytesIO(as_parquet(TYPED))))


@pytest.mark.parametrize("names", [["a", "b"], [0, 1], [("a", "x"), ("a", "y")]])
def test_pandas_reads_its_frame_back_whatever_its_columns_were_named(through, names):
    import pandas as pd

    frame = pd.DataFrame([["u", "v"]], index=["first"], columns=pd.Index(names))
    back = pd.read_parquet(through("t.parquet", frame.to_parquet(), "o.parquet"))
    assert list(back.columns[:3]) == [*map(str, names), "answer"]
    assert list(back.loc["first"][:2]) == ["u", "v"]


def test_a_pandas_index_that_is_stored_only_as_a_range_is_a_column(through, opened, tmp_path):
    import pandas as pd

    frame = pd.DataFrame({"text": list("abcdef")}, index=pd.RangeIndex(101, 113, 2, name="id"))
    ids = prompts(opened("t.parquet", frame.to_parquet(), "{{ id }}"))
    assert ids == list(map(str, frame.index))
    assert [
        row["id"] for row in read_back(through("t.parquet", frame.to_parquet(), "o.csv"))
    ] == ids
    part = opened("t.parquet", frame.to_parquet()).select([0, 3])
    with (tmp_path / "part.parquet").open("wb") as file:
        write_results(output(answer(1), answer(2)), part.table(), file, "part.parquet")
    assert pd.read_parquet(tmp_path / "part.parquet")["text"].to_dict() == {101: "a", 107: "d"}


def test_rows_of_every_type_can_be_picked():
    table = pa.concat_tables([TYPED, TYPED]).combine_chunks()
    picked = with_answers(table.to_reader(), output(answer(1), answer(4))).read_all()
    assert picked.select(TYPED.column_names).equals(TYPED)


@pytest.mark.parametrize("out", ["o.jsonl", "o.csv", "o.xlsx"])
def test_no_format_rounds_or_drops_a_value(through, out):
    path = through("t.parquet", as_parquet(TYPED), out)
    rows = read_back(path)
    if out == "o.jsonl":
        rows = [json.loads(line, parse_float=Decimal) for line in path.read_text().splitlines()]
    first, second = ({name: str(cell) for name, cell in row.items()} for row in rows)
    assert (first["big"], first["small"], first["blob"]) == (str(2**63 - 1), "0.1", "/w==")
    assert (second["price"], second["day"]) == ("-12345678901234567.89", "1850-01-01")
    assert ("T" if out == "o.jsonl" else " ") + "00:00:00.000000001" in first["at"]
    assert second["small"].lower().startswith("inf")
    assert "0.30000000000000004" in first["nested"] and "Infinity" in first["nested"]


@pytest.mark.parametrize("out", ["o.jsonl", "o.csv"])
def test_a_small_decimal_is_written_without_an_exponent(through, out):
    table = pa.table({"n": pa.array([Decimal("1e-8")], pa.decimal128(20, 8))})
    assert re.search(r"[:\n]0\.00000001,", through("t.parquet", as_parquet(table), out).read_text())


def test_cells_that_python_cannot_hold_are_written_as_text(through):
    far = pa.array([[{"at": 300 * 10**12}]], pa.list_(pa.struct({"at": pa.timestamp("ms")})))
    table = pa.table({"far": far, "json": pa.array(["{bad"], pa.json_())})
    [row] = read_back(through("t.parquet", as_parquet(table), "o.jsonl"))
    assert (row["far"][0]["at"][:6], row["json"]) == ("11476-", "{bad")


def test_parquet_is_never_packed_again(through):
    assert pq.read_table(through("t.csv", "a\n1", "o.parquet.gz"))["a"].to_pylist() == ["1"]


def test_a_workbook_keeps_a_column_without_a_name_in_its_place_but_no_margin(through):
    [row] = read_back(through("t.xlsx", as_xlsx([[None, None, "a"], [None, 0, "b"]]), "o.jsonl"))
    assert list(row.items())[:2] == [("", 0), ("a", "b")]


def test_json_records_come_back_as_they_were(through):
    records = [
        {
            "id": 1,
            "n": 1,
            "any": "7",
            "deep": {"a": [1]},
            "huge": 10**30,
            "odd": 2**53 + 1,
            "s": "\u2028",
        },
        {"id": 2, "n": 1.5, "any": 7, "deep": {"b": None}, "huge": 1, "odd": 0.5, "s": "NA"},
    ]
    rows = read_back(through("t.jsonl", as_jsonl([*records, {"id": 3}]), "o.jsonl"))
    assert as_jsonl({name: row[name] for name in records[0]} for row in rows[:2]) == as_jsonl(
        records
    )
    assert rows[2]["deep"] is None


def test_a_workbooks_cells_keep_their_types(through):
    header = ["n", "day", "ok", "code", "took"]
    rows = [[12, datetime.datetime(2024, 1, 31), True, "007"], [0.5, None, False, "1e5", None]]
    rows[0].append(datetime.timedelta(hours=30))
    found = read_back(through("t.xlsx", as_xlsx([header, *rows]), "o.xlsx"))
    assert repr([[row[name] for name in header] for row in found]) == repr(rows)


FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1", "- item", "-1\n=2"]
HARMLESS = ["-5", "+1.5e3", "-1,234.5", "-.5%", "a=b", "'x", "#N/A", "\x00\x1b_x0041_"]
RISKY = pa.table({"=name": FORMULAS + HARMLESS})


def test_csv_defuses_formulas_unless_told_not_to(through):
    rows = read_back(through("t.parquet", as_parquet(RISKY), "o.csv"))
    assert [row["'=name"] for row in rows] == [f"'{text}" for text in FORMULAS] + HARMLESS
    rows = read_back(through("t.parquet", as_parquet(RISKY), "o.csv", escape_formulas=False))
    assert [row["=name"] for row in rows] == FORMULAS + HARMLESS


def test_xlsx_holds_any_text_as_a_string(through, opened):
    path = through("t.parquet", as_parquet(RISKY), "o.xlsx")
    assert {cell.data_type for cell in openpyxl.load_workbook(path).active["A"]} == {"s"}
    assert prompts(opened("o.xlsx", path.read_bytes(), "{{ row['=name'] }}")) == FORMULAS + HARMLESS


def test_xlsx_refuses_more_than_it_holds():
    def write(texts):
        write_table(pa.table({"text": texts}).to_reader(), io.BytesIO(), "o.xlsx")

    write(["a" * 32_767])
    with pytest.raises(UsageError, match="characters in a cell"):
        write(["🦜" * 16_384])
    with patch.object(xlsx, "_MAX_ROWS", 2), pytest.raises(UsageError, match="2 rows"):
        write(["a"] * 3)
