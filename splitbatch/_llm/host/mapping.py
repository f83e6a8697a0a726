"""`map`: a frame's records become the rows of a job, and its output the answer columns."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import msgspec
import pyarrow as pa

from model_specs.checkpoint.generation import sampling_warnings
from protocol.errors import UsageError
from splitbatch._llm.host.call import Call
from splitbatch._llm.host.session import Session
from splitbatch._tables.input.requests import RequestBuilder
from splitbatch._tables.options import JobOptions
from splitbatch._tables.output.answers import with_answers


def map_frame(
    session: Session, call: Call, names: list[str], options: dict[str, Any], seed: int
) -> None:
    try:
        job_options = msgspec.convert(options, JobOptions)
    except msgspec.ValidationError as error:
        raise UsageError(f"an argument of map has the wrong type: {error}") from None
    session.require("embed" if job_options.embed else "generate")
    builder = RequestBuilder(pa.schema((name, pa.null()) for name in names), job_options)
    records = pa.ipc.open_stream(
        call.ask(sorted(builder.columns | builder.image_columns))
    ).read_all()
    with ExitStack() as stack:
        output: Iterable[bytes] = ()
        if records.num_rows:
            job = stack.enter_context(
                session.job(call, "LLM.map", _lines(call, builder, records), seed)
            )
            output, totals = session.store.results(job.id), job.totals
            first = next(iter(totals.first_errors.values()), None)
            call.sum_up(totals.rows, totals.errors, first, totals.truncated)
            call.warnings += sampling_warnings(session.config)
        n = int(job_options.fields.get("n") or 1)
        schema, embed = job_options.schema, job_options.embed
        table = with_answers(records.to_reader(), output, schema, n, embed).read_all()
    call.send(table.select(range(records.num_columns, table.num_columns)))


def _lines(call: Call, builder: RequestBuilder, records: pa.Table) -> Iterator[bytes]:
    encode, start = msgspec.json.Encoder().encode_lines, 0
    for batch in records.to_batches():
        call.wait()
        yield encode(builder.rows([batch], range(start, start + batch.num_rows)))
        start += batch.num_rows
