import datetime
import json
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pydantic
import pytest

from splitbatch import SamplingParams
from splitbatch._llm.frames import frame_of
from splitbatch._llm.requests import job_options
from splitbatch._tables.cells import python_cells

RECORDS = [{"text": "the river", "stars": 5}, {"text": "{{ 1 + 1 }}", "stars": 1}]
ANSWER_COLUMNS = ["answer", "finish_reason", "prompt_tokens", "completion_tokens", "error"]
TEMPLATE = "{{ stars }} stars: {{ text }}"
GREEDY = SamplingParams(temperature=0, max_tokens=5)


class Verdict(pydantic.BaseModel):
    good: bool
    stars: int = pydantic.Field(ge=1, le=5)


def polars_frame(records):
    import polars

    return polars.DataFrame(records)


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (list, list),
        (pd.DataFrame, lambda frame: frame.replace({float("nan"): None}).to_dict("records")),
        (pa.Table.from_pylist, pa.Table.to_pylist),
        (pa.RecordBatch.from_pylist, pa.RecordBatch.to_pylist),
        pytest.param(polars_frame, lambda frame: frame.to_dicts(), marks=pytest.mark.slow),
    ],
    ids=["dicts", "pandas", "arrow", "batch", "polars"],
)
def test_each_kind_of_table_comes_back_with_its_answers(llm, make, read):
    table = make(RECORDS)
    answered = llm.map(table, TEMPLATE, system="Be brief.", temperature=0, max_tokens=5)
    assert type(answered) is type(table) and read(table) == RECORDS
    for record, row in zip(RECORDS, read(answered), strict=True):
        content = f"{record['stars']} stars: {record['text']}"
        messages = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": content},
        ]
        [output] = llm.chat(messages, GREEDY)
        [answer] = output.outputs
        assert list(row) == [*record, *ANSWER_COLUMNS]
        assert list(row.values()) == [
            *record.values(),
            answer.text,
            answer.finish_reason,
            len(output.prompt_token_ids),
            len(answer.token_ids),
            None,
        ]
    scored = read(llm.map(table, TEMPLATE, sampling_params=SamplingParams(n=2, logprobs=1)))[0]
    assert len(scored["answer"]) == 2 and json.loads(scored["logprobs"][1])["content"]


def test_a_pandas_frame_keeps_its_index_types_and_objects(llm):
    columns = {
        "text": pd.Categorical(["one", "river " * 2000, "two"]),
        "answer": [object(), 7, "mine"],
        3: pd.array([1, None, 3], "Int8"),
    }
    frame = pd.DataFrame(columns, index=pd.Index(["b", "a", "b"], name="key"))
    with pytest.warns(match="1 of 3 rows failed .1 context_length_exceeded") as caught:
        answered = llm.map(frame, "{{ text }}", choices=pd.Series(["yes", "no"]).unique())
    assert caught[0].filename == __file__
    pd.testing.assert_frame_equal(answered.iloc[:, :3], frame, check_column_type=False)
    assert answered["answer_2"].isin(["yes", "no"]).tolist() == [True, False, True]
    assert answered["error"].notna().tolist() == [False, True, False]
    assert answered["completion_tokens"].dtype == "Int64"


def test_a_schemas_properties_become_columns(llm):
    for row in llm.map(RECORDS, TEMPLATE, schema=Verdict):
        verdict = Verdict.model_validate_json(row["answer"])
        assert (row["answer.good"], row["answer.stars"]) == (verdict.good, verdict.stars)


def test_a_table_without_rows_needs_no_job(llm):
    assert llm.map([], TEMPLATE) == []
    empty = llm.map(pd.DataFrame(RECORDS)[:0], TEMPLATE)
    assert (len(empty), list(empty)) == (0, ["text", "stars", *ANSWER_COLUMNS])


@pytest.mark.parametrize(
    ("table", "options", "error", "cause"),
    [
        (RECORDS, {"template": "{{ body }}"}, ValueError, "'body', but .* 'text', 'stars'"),
        (RECORDS, {"template": "{text}"}, ValueError, "is Jinja"),
        (RECORDS, {"temprature": 0}, ValueError, "did you mean temperature"),
        (RECORDS, {"choices": "yes,no"}, TypeError, "not one string"),
        (RECORDS, {"choices": [1, 2]}, ValueError, "choices"),
        ([{"text": "\ud800", "stars": 1}], {}, ValueError, "column 'text'.*surrogate"),
        (["the river"], {}, TypeError, "a list of dicts"),
    ],
)
def test_a_bad_call_names_its_cause(llm, table, options, error, cause):
    with pytest.raises(error, match=cause):
        llm.map(table, **{"template": TEMPLATE} | options)


def test_an_answer_replaces_no_column_of_a_frame_with_levels_of_names():
    frame = pd.DataFrame({("answer", "a"): ["mine"], ("answer", "b"): ["too"]})
    answered = frame_of(frame).with_answers(pa.table({"answer": ["new"]}))
    assert answered["answer"].equals(frame["answer"]) and list(answered["answer_2"]) == ["new"]


def test_sampling_params_fit_either_route():
    def fields(params, **own):
        return job_options("", None, None, None, params, own)["fields"]

    assert fields(SamplingParams(logprobs=2))["top_logprobs"] == 2
    assert fields(SamplingParams(logprobs=2), url="/v1/completions")["logprobs"] == 2
    with pytest.raises(TypeError, match="SamplingParams"):
        fields({"logprobs": 2})


def test_a_completion_without_max_tokens_goes_past_the_routes_default(llm):
    params = SamplingParams(max_tokens=None, ignore_eos=True)
    table, options = [{"text": "river " * 5000}], {"truncate_prompt_tokens": -1}
    with pytest.warns(match="cut the prompt"):
        [row] = llm.map(
            table, "{{ text }}", sampling_params=params, url="/v1/completions", **options
        )
    assert row["completion_tokens"] > 16


def test_bytes_beside_other_cells_are_sent_as_their_text():
    assert as_sent([{"cell": x} for x in ("a", b"b", float("nan"))]) == ["a", "b", None]
    with pytest.raises(ValueError, match="'cell' cannot be read"):
        as_sent([{"cell": "a"}, {"cell": b"\xff"}])


def as_sent(table):
    [batch] = pa.ipc.open_stream(frame_of(table).encode([0]))
    return [None if cell is None else str(cell) for cell in python_cells(batch, 0)]


@pytest.mark.parametrize(
    "cells",
    [
        ["007", None, "NA"],
        [1, 2.5, "x", None],
        [2**70, 1],
        [[1, 2], {"a": 1}, {"b": "x"}],
        [datetime.date(2024, 1, 2), None],
        [datetime.datetime(2024, 1, 2, 3, 4), "later"],
        [Decimal("1.50"), None],
        [datetime.datetime.fromisoformat(f"2024-01-02 03:04{x}") for x in ("+01:00", "+09:00")],
        [datetime.datetime.fromisoformat(f"2024-01-02 03:04{x}") for x in ("", "+09:00")],
    ],
)
def test_a_template_sees_each_cell_as_python_prints_it(cells):
    expected = [None if cell is None else str(cell) for cell in cells]
    assert as_sent([{"cell": cell} for cell in cells]) == expected
    assert as_sent(pd.DataFrame({"cell": pd.Series(cells, dtype=object)})) == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (Decimal("1.50"), Decimal("1.50")),
        (pd.Timestamp("2024-01-02"), datetime.datetime(2024, 1, 2)),
        (datetime.timedelta(days=2), datetime.timedelta(days=2)),
        ({"tag"}, ["tag"]),
    ],
)
def test_a_template_can_compute_with_a_cell(cell, expected):
    for table in ([{"cell": cell}], pd.DataFrame({"cell": pd.Series([cell], dtype=object)})):
        [batch] = pa.ipc.open_stream(frame_of(table).encode([0]))
        assert python_cells(batch, 0) == [expected]


def test_every_missing_value_of_pandas_is_an_empty_cell():
    for column in ([1.5, None], ["x", None], [pd.Timestamp(0), pd.NaT], pd.array([1, pd.NA])):
        present, missing = as_sent(pd.DataFrame({"cell": column}))
        assert (present, missing) == (str(column[0]), None)
        assert as_sent(pd.DataFrame({"cell": column}).to_dict("records")) == [present, None]
    assert as_sent([{"cell": "x"}, {"cell": pd.NA}]) == ["x", None]
