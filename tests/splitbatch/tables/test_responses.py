"""Rows of the Responses API in `run`: job-wide fields, tables, pilots, resume and reuse."""

import msgspec
import pyarrow.parquet as pq
import pytest

from jobs.input.reader import RawRow
from jobs.store.output.rows import output_row
from jobs.validation.rows import RowParser
from jobs.work import Answer
from protocol.config import Config
from splitbatch._tables.input.job_fields import with_defaults
from splitbatch._tables.output.answers import with_answers
from tests.cluster import read_rows
from tests.jobs.api.scripted import CALLS, IDS, LOGPROBS, choice
from tests.splitbatch.tables.samples import as_jsonl
from tests.splitbatch.tables.test_writing import JOB


def response(text, **fields):
    return {"url": "/v1/responses", "body": {"input": text, **fields}}


def bodies(path):
    return [row["response"]["body"] for row in read_rows(path)]


def test_a_response_fills_the_same_cells_as_its_chat():
    choices = [
        choice(logprobs=LOGPROBS, ids=IDS),
        choice(text=""),
        choice(text="", finish_reason="tool_calls", reasoning="Hm.", tool_calls=CALLS),
        choice(text="", finish_reason="length", reasoning="Hm"),
    ]

    def table(form):
        answers = (Answer(row, [[c]], prompt_tokens=3) for row, c in enumerate(choices, 1))
        rows = [output_row(JOB, each.row, "id", form, each) for each in answers]
        return with_answers(None, [msgspec.json.Encoder().encode_lines(rows)]).read_all()

    assert table(b"{}").to_pylist() == table(1).to_pylist()
    assert {"reasoning", "tool_calls", "logprobs", "token_ids"} < set(table(b"{}").column_names)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"max_output_tokens": 2}, ("job", 2, "choice", "low")),
        ({"instructions": "own", "reasoning": {"effort": "high"}}, ("own", 9, "choice", "high")),
        ({"text": {"format": {"type": "json_object"}}}, ("job", 9, "json_schema", "low")),
        ({"input": [{"role": "developer", "content": "own"}]}, ("own", 9, "choice", "low")),
    ],
)
def test_a_row_keeps_what_it_gives_and_gets_the_jobs_other_fields(own, expected, wrapped):
    defaults = {"max_tokens": 9, "guided_choice": ["a"], "reasoning_effort": "low"}
    body = {"input": "Hi"} | own
    row = with_defaults({"body": body} if wrapped else body, defaults, "job")
    parsed = RowParser("", 0, 0).parse(1, RawRow(1, row))
    [request] = parsed.payload.requests
    assert expected == (
        request.prompt.messages[0]["content"],
        request.sampling.max_tokens,
        request.sampling.constraint.kind,
        request.prompt.template_kwargs["reasoning_effort"],
    )


def test_a_row_that_forbids_truncation_is_not_cut_by_the_job():
    row = with_defaults(response("Hi", truncation="disabled"), {"truncate_prompt_tokens": 5}, None)
    assert "truncate_prompt_tokens" not in row["body"]


def test_a_table_can_be_asked_as_responses(run, tmp_path):
    (tmp_path / "in.csv").write_text("text\none\ntwo\n")
    options = "--template", "{{ text }}", "--set", "url=/v1/responses", "--set", "instructions=Go"
    run("in.csv", "out.parquet", *options)
    assert pq.read_table("out.parquet")["answer"].to_pylist() == ["one", "two"]


def test_answers_outlast_a_pilot_an_interruption_and_an_edit(run, commands, tmp_path):
    def write(rows):
        (tmp_path / "in.jsonl").write_bytes(as_jsonl(rows).encode())

    write([response(f"q{n}", metadata={"run": "first"}) for n in range(6)])
    assert "answer: q0" in run("in.jsonl", "out.jsonl", "--limit", 1)
    commands.stop_after = 2
    run("in.jsonl", "out.jsonl", status=1)
    run("in.jsonl", "out.jsonl")
    said = [body["output"][0]["content"][0]["text"] for body in bodies(tmp_path / "out.jsonl")]
    assert (said, commands.computed) == ([f"q{n}" for n in range(6)], 6)

    assert commands.store.repair(commands.store.ids()[0], Config()) is None

    chat = {"messages": [{"role": "user", "content": "q1"}]}
    write([response("q4", metadata={"run": "second"}), chat, response("new")])
    run("in.jsonl", "out.jsonl")
    kept, as_chat, _ = bodies(tmp_path / "out.jsonl")
    assert (kept["metadata"], commands.computed) == ({"run": "second"}, 7)
    assert as_chat["choices"][0]["message"]["content"] == "q1"
