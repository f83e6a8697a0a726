"""Output rows become answer columns, beside the records that they answer."""

import tempfile
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import IO, Any

import msgspec
import pyarrow as pa

from jobs.records import StoreError
from jobs.store.output.responses import chat_choice
from protocol.errors import Failure
from splitbatch._tables import shards
from splitbatch._tables.cells import FAULT, take
from splitbatch._tables.lines import whole_lines
from splitbatch._tables.output import vectors
from splitbatch._tables.output.properties import parse_answer, property_cells, property_types
from splitbatch._tables.output.vectors import Item, PooledColumns, StoredVectors, by_row
from splitbatch._tables.suffixes import distinct

_NULL = msgspec.Raw(b"null")


class _Message(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: msgspec.Raw = _NULL


class _Choice(msgspec.Struct, gc=False):
    message: _Message = msgspec.field(default_factory=_Message)
    text: str | None = None
    finish_reason: str | None = None
    logprobs: msgspec.Raw = _NULL
    token_ids: msgspec.Raw = _NULL


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


class _Body(msgspec.Struct, gc=False):
    choices: list[_Choice] = []
    usage: _Usage = msgspec.field(default_factory=_Usage)
    data: Sequence[Item] = ()  # vectors or scores
    results: Sequence[Item] = ()  # a rerank's
    # A response has these in place of choices.
    output: list[dict[str, Any]] | None = None
    status: str = ""
    token_ids: msgspec.Raw = _NULL


class _Response(msgspec.Struct, gc=False):
    body: _Body


class _OutputRow(msgspec.Struct, gc=False):
    id: str  # it ends in the row's number, as 16 hex digits
    custom_id: str | None
    response: _Response | None
    error: Failure | None
    shard: str | None = msgspec.field(default=None, name=shards.COLUMN)


# Each has a value for every choice. The optional ones are left out if no answer has them.
_OF_CHOICE = {
    "answer": pa.string(),
    "reasoning": pa.string(),
    "tool_calls": pa.json_(),
    "logprobs": pa.json_(),
    "token_ids": pa.json_(),
    "finish_reason": pa.string(),
}
_OPTIONAL = {"reasoning", "tool_calls", "logprobs", "token_ids"}
_OF_ROW = {"prompt_tokens": pa.int64(), "completion_tokens": pa.int64(), "error": pa.string()}
_SPOOLED = pa.schema(
    {"index": pa.int64(), "custom_id": pa.string()}
    | dict.fromkeys(_OF_CHOICE, pa.list_(pa.string()))
    | _OF_ROW
    | {shards.COLUMN: pa.string()}
    | vectors.SPOOLED
)
_decode_lines = msgspec.json.Decoder(_OutputRow).decode_lines


def with_answers(
    records: pa.RecordBatchReader | None,
    output: Iterable[bytes],
    schema: Mapping[str, Any] | None = None,
    n: int = 1,
    embed: bool = False,
) -> pa.RecordBatchReader:
    """The records' columns, or with none `custom_id`, and then the answer columns.

    `output` is the job's output rows as JSONL, in chunks of any size. A record without an output
    row is left out. `schema` and `n` are the job's, if it has them for all rows.
    """
    return joined(records, _Answers(output, property_types(schema) if schema else {}, n > 1, embed))


def joined(
    records: pa.RecordBatchReader | None, answers: "_Answers | StoredVectors"
) -> pa.RecordBatchReader:
    """Each batch of `answers` has the `index` of each row's record."""
    own = [f for f in records.schema if f.name != FAULT.name] if records else []
    fields = [*(own if records else [_SPOOLED.field("custom_id")]), *answers.fields()]
    names = distinct([field.name for field in fields])
    table = pa.schema(
        [field.with_name(name) for field, name in zip(fields, names, strict=True)],
        _lasting_notes(records.schema) if records else None,
    )

    def batches() -> Iterator[pa.RecordBatch]:
        if records:
            pairs = _paired(records, answers.batches())
        else:
            pairs = (([batch["custom_id"]], batch) for batch in answers.batches())
        for cells, batch in pairs:
            yield pa.record_batch([*cells, *answers.columns(batch)], schema=table)

    return pa.RecordBatchReader.from_batches(table, batches())


def _lasting_notes(schema: pa.Schema) -> dict[str, bytes] | None:
    """What pandas notes restores its index and types. Other notes describe the old columns."""
    try:
        note = msgspec.json.decode((schema.metadata or {})[b"pandas"], type=dict)
    except (KeyError, ValueError):
        return None
    match note.get("column_indexes"):
        case [{"pandas_type": "unicode"}]:
            pass
        case _:  # the names were numbers or tuples, and pandas would fail to read `answer` as one
            note["column_indexes"] = []
    return {"pandas": msgspec.json.encode(note)}


class _Answers:
    """Which columns there are is known only after the last row, so all wait in a temporary file."""

    def __init__(
        self,
        output: Iterable[bytes],
        properties: dict[str, pa.DataType],
        as_lists: bool,
        embed: bool,
    ) -> None:
        self._properties, self._as_lists = properties, as_lists
        self._unused = set(_OPTIONAL)
        self._pooled, self._has_choices = PooledColumns(embed), False
        self._last: list[str] = []  # a shard's marks follow all other columns
        self._spool: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 (`batches` closes it)
        packed = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(self._spool, _SPOOLED, options=packed) as writer:
            for lines in whole_lines(output):
                writer.write(self._gather(_decode_lines(lines)))
        if self._pooled.names and not self._has_choices:
            self._unused |= {*_OF_CHOICE, "completion_tokens"}

    def _gather(self, rows: list[_OutputRow]) -> pa.RecordBatch:
        bodies = [row.response.body if row.response else _Body() for row in rows]
        bodies = [body if body.output is None else _as_chat(body) for body in bodies]
        choices = [choice for body in bodies for choice in body.choices]
        cells: dict[str, list[Any]] = {
            "answer": [c.message.content if c.text is None else c.text for c in choices],
            "reasoning": [c.message.reasoning_content for c in choices],
            "tool_calls": _json([c.message.tool_calls for c in choices]),
            "logprobs": _json([c.logprobs for c in choices]),
            "token_ids": _json([c.token_ids for c in choices]),
            "finish_reason": [c.finish_reason for c in choices],
        }
        sizes = [len(body.choices) for body in bodies]
        self._has_choices |= bool(choices)
        self._as_lists |= max(sizes, default=0) > 1
        self._unused = {name for name in self._unused if not any(cells[name])}
        offsets = pa.array([0, *accumulate(sizes)], pa.int32())
        failed = pa.array([not size for size in sizes], pa.bool_())
        columns = [
            [int(row.id[-16:], 16) - 1 for row in rows],
            [row.custom_id for row in rows],
            *(
                pa.ListArray.from_arrays(offsets, pa.array(cells[name], pa.string()), mask=failed)
                for name in _OF_CHOICE
            ),
            [body.usage.prompt_tokens for body in bodies],
            [body.usage.completion_tokens for body in bodies],
            [row.error and f"{row.error.code}: {row.error.message}" for row in rows],
            [row.shard for row in rows],
            *self._pooled.gather([body.data or body.results for body in bodies]),
        ]
        if rows and rows[0].shard:
            self._last = [shards.COLUMN]
        return pa.record_batch(columns, schema=_SPOOLED)

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._spool:
            self._spool.seek(0)
            yield from pa.ipc.open_stream(self._spool)

    def fields(self) -> list[pa.Field]:
        empty = pa.RecordBatch.from_pylist([], _SPOOLED)
        names = [name for name in _OF_CHOICE if name not in self._unused]
        names += [*self._pooled.names, *(name for name in _OF_ROW if name not in self._unused)]
        names += [*(f"answer.{name}" for name in self._properties), *self._last]
        return [pa.field(n, c.type) for n, c in zip(names, self.columns(empty), strict=True)]

    def columns(self, batch: pa.RecordBatch) -> list[pa.Array]:
        answers = batch["answer"]
        columns = [
            by_row(answers, batch[name].flatten().cast(kind), self._as_lists)
            for name, kind in _OF_CHOICE.items()
            if name not in self._unused
        ]
        columns += self._pooled.columns(batch)
        columns += [batch[name] for name in _OF_ROW if name not in self._unused]
        if self._properties:
            objects = [parse_answer(text) for text in answers.flatten().to_pylist()]
            for name, kind in self._properties.items():
                cells = property_cells([each.get(name) for each in objects], kind)
                columns.append(by_row(answers, cells, self._as_lists))
        return columns + [batch[name] for name in self._last]


def _as_chat(response: _Body) -> _Body:
    choice = chat_choice(response.output or [], response.status) | {"token_ids": response.token_ids}
    usage = _Usage(response.usage.input_tokens, response.usage.output_tokens)
    return _Body([msgspec.json.decode(msgspec.json.encode(choice), type=_Choice)], usage)


def _json(values: list[msgspec.Raw]) -> list[bytes | None]:
    return [None if value == _NULL else bytes(value) for value in values]


def _paired(
    records: Iterable[pa.RecordBatch], answers: Iterable[pa.RecordBatch]
) -> Iterator[tuple[list[pa.Array], pa.RecordBatch]]:
    """Runs of answers with their records' columns, each within one batch of either."""
    rest, start, end = iter(records), 0, 0
    for batch in answers:
        indices, done = batch["index"].to_pylist(), 0
        while done < len(indices):
            while indices[done] >= end:
                if (current := next(rest, None)) is None:
                    raise StoreError(f"the job has more rows than the {end:,} of its table")
                start, end = end, end + current.num_rows
            stop = bisect_left(indices, end, done)
            own = take(current, [index - start for index in indices[done:stop]])
            cells = [c for c, f in zip(own.columns, own.schema, strict=True) if f != FAULT]
            yield cells, batch.slice(done, stop - done)
            done = stop
