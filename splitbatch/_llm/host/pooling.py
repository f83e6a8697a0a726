"""`embed` and `score`: each input becomes a row of a job, and its answer one of vLLM's results."""

import json
from collections.abc import Iterator
from contextlib import closing
from itertools import cycle, islice
from typing import Any, Literal

from jobs.input.reader import RawRow
from jobs.store.output.pooled import numbers
from jobs.validation.rows import RowParser
from jobs.work import Answer
from protocol.errors import UsageError
from splitbatch._llm.host.call import Call
from splitbatch._llm.host.session import Session
from splitbatch.outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)

Json = dict[str, Any]
Task = Literal["embed", "score"]

_AT_ONCE = 1000  # rows


def pool(
    session: Session, call: Call, task: Task, inputs: list[Any], settings: list[Json], seed: int
) -> None:
    """To score, each input is a pair. `settings` has one entry for all inputs, or one for each."""
    session.require(task)
    parser = RowParser(session.config.model, 0, 0)
    for each in settings:
        example = _row(task, "text" if task == "embed" else ["text", "text"], each)
        if failure := parser.parse(1, RawRow(1, example)).failure:
            raise UsageError(failure.message)
    if parser.unknown_fields:
        raise UsageError(f"{min(parser.unknown_fields)} does not apply to LLM.{task}")
    rows = (_row(task, *each) for each in zip(inputs, cycle(settings)))
    with (
        session.job(call, f"LLM.{task}", _lines(call, rows), seed) as job,
        closing(session.store.answers(job.id)) as answers,
    ):
        while part := [_output(task, answer) for answer in islice(answers, _AT_ONCE)]:
            call.send(part)
    totals = job.totals
    first = next(iter(totals.first_errors.values()), None)
    call.sum_up(totals.rows, totals.errors, first, totals.truncated)


def _row(task: Task, given: Any, settings: Json) -> Json:
    own: Json = {"url": "/v1/embeddings", "input": given}
    if task == "score":
        own = {"url": "/v1/score", "text_1": given[0], "text_2": given[1]}
    return {**own, "return_token_ids": True, **settings}


def _lines(call: Call, rows: Iterator[Json]) -> Iterator[bytes]:
    while part := [json.dumps(row) for row in islice(rows, _AT_ONCE)]:
        call.wait()
        yield "\n".join([*part, ""]).encode()


def _output(task: Task, answer: Answer) -> EmbeddingRequestOutput | ScoringRequestOutput:
    if failure := answer.failure:
        kind = EmbeddingRequestOutput if task == "embed" else ScoringRequestOutput
        return kind("", None, None, error=f"{failure.code}: {failure.message}")
    [[choice]] = answer.choices
    assert choice.ids
    values, ids = numbers(choice), choice.ids.prompt
    if task == "embed":
        return EmbeddingRequestOutput("", EmbeddingOutput(list(values)), ids, answer.cached_tokens)
    return ScoringRequestOutput("", ScoringOutput(values[0]), ids, answer.cached_tokens)
