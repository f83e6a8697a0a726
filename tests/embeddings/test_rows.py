"""Rows that ask for vectors or scores, through the store to output rows and tables."""

import base64
import json
import struct

import pyarrow as pa
import pytest

from jobs.input.reader import RawRow
from jobs.records import JobSpec
from jobs.store import JobStore
from jobs.validation.rows import RowParser
from jobs.work import Answer
from protocol.config import Config
from protocol.errors import UsageError
from protocol.requests import Choice, Pooled, Text, Tokens
from splitbatch._tables.input.job_fields import job_fields
from splitbatch._tables.options import JobOptions
from splitbatch._tables.output.answers import with_answers

VECTOR = pa.list_(pa.float32(), 2)


def parse(url, parser=None, **body):
    return (parser or RowParser("", 0, 0)).parse(1, RawRow(1, {"url": url, "body": body}))


@pytest.mark.parametrize(
    ("given", "prompts"),
    [
        ("a", [Text("a")]),
        (["a", "b"], [Text("a"), Text("b")]),
        ([1, 2], [Tokens([1, 2])]),
        ([[1], [2, 3]], [Tokens([1]), Tokens([2, 3])]),
    ],
)
def test_the_forms_of_input(given, prompts):
    requests = parse("/v1/embeddings", input=given, dimensions=None).payload.requests
    assert [request.prompt for request in requests] == prompts


def test_another_services_name_for_a_field_is_not_ignored():
    failure = parse("/v1/embeddings", input="a", output_dimension=8).failure
    assert (failure.param, failure.message.split()[-1]) == ("output_dimension", "dimensions")
    assert parse("/v1/embeddings", input="a", output_dtype="float").payload


@pytest.mark.parametrize(
    "row",
    [
        {"text_1": "q", "text_2": ["a", "b"]},
        {"queries": ["q", "q"], "documents": ["a", "b"]},
        {"data_1": ["q"], "data_2": ["a", "b"]},
        {"url": "/v2/rerank", "query": "q", "documents": ["a", {"text": "b"}]},
    ],
)
def test_the_forms_of_pairs(row):
    requests = RowParser("", 0, 0).parse(1, RawRow(1, row)).payload.requests
    pairs = [[message["content"] for message in each.prompt.messages] for each in requests]
    assert pairs == [["q", "a"], ["q", "b"]]


@pytest.mark.parametrize(
    ("url", "body", "code", "param"),
    [
        ("/v1/embeddings", {}, "invalid_value", "input"),
        ("/v1/embeddings", {"input": []}, "invalid_value", "input"),
        ("/v1/embeddings", {"input": ["a", ""]}, "invalid_value", "input[1]"),
        ("/v1/embeddings", {"input": ["a", None]}, "invalid_value", "input[1]"),
        ("/v1/embeddings", {"input": [1, -1]}, "invalid_value", "input"),
        ("/v1/embeddings", {"input": ["a"] * 65537}, "limit_exceeded", "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "invalid_value", "dimensions"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "fp8"}, "invalid_value", "embed_dtype"),
        ("/v1/embeddings", {"messages": [{}]}, "unsupported_parameter", "messages"),
        ("/v1/rerank", {"query": "q", "documents": []}, "invalid_value", "documents"),
        ("/v1/rerank", {"query": "q", "documents": [1]}, "invalid_value", "documents[0]"),
        (
            "/v1/rerank",
            {"query": "q" * 2**20, "documents": ["a"] * 65},
            "limit_exceeded",
            "documents",
        ),
        ("/v1/score", {"text_1": "q"}, "invalid_value", "text_2"),
        ("/v1/score", {"text_1": ["q", "r"], "text_2": "a"}, "invalid_value", "documents"),
    ],
)
def test_a_bad_row_names_its_field(url, body, code, param):
    failure = parse(url, **body).failure
    assert (failure.code, failure.param) == (code, param)


def test_other_fields_are_reported_and_sampling_defaults_are_not_applied():
    parser = RowParser("ours", 0, 0, {"temperature": 0.6})
    row = parse("/v1/embeddings", parser, input="a", user="u", dimension=3, model="theirs")
    assert row.payload.requests[0].sampling.temperature == 0
    assert parser.unknown_fields == {"dimension (did you mean dimensions?)"}
    assert (parser.ignored_fields, parser.other_models) == ({"user"}, {"theirs"})


def test_fields_for_a_whole_job():
    assert job_fields(JobOptions(fields={"top_n": 3})) == {"top_n": 3}
    assert job_fields(JobOptions(fields={"dimensions": 3})) == {"dimensions": 3}
    for options, words in [
        ({"embed": True, "choices": ["a"]}, "--embed takes no"),
        ({"embed": True, "fields": {"temperature": 0}}, "no such request field"),
        ({"embed": True, "fields": {"dimensions": -1}}, "would fail every row"),
        ({"fields": {"url": "/v1/embeddings"}}, "--embed"),
    ]:
        with pytest.raises(UsageError, match=words):
            job_fields(JobOptions(template="{{ text }}", **options))


def stored(tmp_path, *answers, **options):
    """The output of a job whose rows have these lists of `Pooled`. None is a bad row."""
    store = JobStore(tmp_path)
    rows = [{"url": "/v1/embeddings", "input": x and f"{n}"} for n, x in enumerate(answers)]
    lines = [json.dumps(row).encode() + b"\n" for row in rows]
    job = store.create(JobSpec(owner="up", model="m", fingerprint="f"), lines)
    store.intake(job.id, Config())
    claim = store.claim(job.id, "up", store.next_epoch("up"))
    done = {"index": 0, "text": "said", "finish_reason": "stop", "completion_tokens": 0}
    for work in claim.take(100):
        choices = [[Choice(**done, pooled=each)] for each in answers[work.row - 1]]
        claim.commit([Answer(work.row, choices, prompt_tokens=3)])
    claim.finish()
    claim.close()
    return list(store.results(job.id, **options))


def pooled(form, *numbers, **options):
    return Pooled(struct.pack(f"<{len(numbers)}f", *numbers), form, **options)


def bodies(output):
    return [json.loads(line)["response"]["body"] for line in b"".join(output).splitlines()]


def test_vectors_are_exact_as_numbers_and_as_base64(tmp_path):
    as_floats, as_text = pooled("float", 0.1, -1e-30), pooled("base64", 0.1, -1e-30)
    output = stored(tmp_path, [as_floats], [as_text])
    first, second = (body["data"][0]["embedding"] for body in bodies(output))
    assert struct.pack("<2f", *first) == base64.b64decode(second) == as_floats.values
    column = with_answers(None, output).read_all()["embedding"]
    assert column.type == VECTOR and column.to_pylist() == [first, first]
    [body] = bodies(stored(tmp_path, [as_floats], as_base64=True))
    assert body["data"][0]["embedding"] == second


def test_a_rerank_is_sorted_and_cut_and_a_table_has_its_scores_in_place(tmp_path):
    scores = [pooled("rerank", x, top_n=2, shows_document=True) for x in (0.5, -1.0, 2.0)]
    output = stored(tmp_path, scores)
    assert bodies(output)[0]["results"] == [
        {"index": 2, "relevance_score": 2.0, "document": {"text": "said"}},
        {"index": 0, "relevance_score": 0.5, "document": {"text": "said"}},
    ]
    assert with_answers(None, output).read_all()["score"].to_pylist() == [[0.5, None, 2.0]]
    first_wins = stored(tmp_path, [pooled("rerank", x, top_n=1) for x in (2.0, 0.5)])
    assert with_answers(None, first_wins).read_all()["score"].to_pylist() == [[2.0]]


@pytest.mark.parametrize(
    ("vectors", "kind", "cells"),
    [
        ([None, [(1, 2)], None, [(3, 4)]], VECTOR, [None, [1, 2], None, [3, 4]]),
        ([[(1, 2), (3, 4)], None], pa.list_(VECTOR), [[[1, 2], [3, 4]], None]),
        ([[(1,)], None, [(2, 3)]], pa.list_(pa.float32()), [[1], None, [2, 3]]),
        ([None], pa.null(), [None]),
    ],
)
def test_the_type_of_the_column_follows_from_all_rows(tmp_path, vectors, kind, cells):
    answers = [row and [pooled("base64", *vector) for vector in row] for row in vectors]
    table = with_answers(None, stored(tmp_path, *answers), embed=True).read_all()
    assert table.column_names == ["custom_id", "embedding", "prompt_tokens", "error"]
    assert table["embedding"].type == kind and table["embedding"].to_pylist() == cells
