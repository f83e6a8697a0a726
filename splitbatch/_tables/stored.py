"""The table that a job keeps beside its requests, so that its output can be a table again.

It is a Parquet file with a record for each of the job's rows, and a note of the job's `--schema`,
`n`, shard and input files. For batch rows it has only the note.
"""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from jobs.records import StoreError
from jobs.work import Answer
from splitbatch._tables.cells import FAULT
from splitbatch._tables.files import File, is_url
from splitbatch._tables.formats import parquet
from splitbatch._tables.input.job_fields import job_fields
from splitbatch._tables.options import JobOptions
from splitbatch._tables.output.answers import joined, with_answers
from splitbatch._tables.output.vectors import StoredVectors
from splitbatch._tables.shards import Shard

_KEY = b"splitbatch"


class _Note(msgspec.Struct):
    has_records: bool
    schema: Any
    n: int
    shard: Shard | None = None
    embed: bool = False
    sources: list[bytes] = []  # URLs and real paths, which need not be text


def write(
    path: Path,
    records: pa.RecordBatchReader | None,
    options: JobOptions,
    files: list[File],
    shard: Shard | None = None,
) -> Path:
    n = int(float(job_fields(options).get("n", 1)))
    names = (file.name for file in files if not file.is_piped)
    sources = [os.fsencode(name if is_url(name) else os.path.realpath(name)) for name in names]
    note = msgspec.json.encode(
        _Note(records is not None, options.schema, n, shard, options.embed, sources)
    )
    schema = records.schema if records else pa.schema([FAULT])
    schema = schema.with_metadata((schema.metadata or {}) | {_KEY: note})
    with path.open("wb") as file:
        parquet.write(pa.RecordBatchReader.from_batches(schema, records or []), file)
    return path


def count(path: Path) -> int:
    return int(pq.read_metadata(path).num_rows)


def read(path: Path) -> pa.RecordBatchReader:
    def batches() -> Iterator[pa.RecordBatch]:
        try:
            yield from parquet.batches(path)
        except (OSError, pa.ArrowException) as error:
            raise _damaged(error) from error

    return pa.RecordBatchReader.from_batches(pq.read_schema(path), batches())


def has_records(path: Path) -> bool:
    return _note(path).has_records


def sources(path: Path) -> list[str]:
    return list(map(os.fsdecode, _note(path).sources))


def shard(path: Path) -> Shard | None:
    return _note(path).shard


def answered(path: Path | None, output: Iterable[bytes]) -> pa.RecordBatchReader:
    """A job's output rows as a table. `path` is what the job has kept, if anything."""
    if path is None:
        return with_answers(None, output)
    note = _note(path)
    records = read(path) if note.has_records else None
    return with_answers(records, output, note.schema, note.n, note.embed)


def embeds_whole(path: Path) -> bool:
    note = _note(path)
    return note.embed and note.has_records and not note.shard


def embedded(
    path: Path, answers: Callable[[], Generator[Answer, None, None]]
) -> pa.RecordBatchReader | None:
    """What `answered` gives for a job that `embeds_whole`, but quicker. None if all rows failed."""
    with closing(answers()) as first:
        example = next((answer for answer in first if not answer.failure), None)
    return joined(read(path), StoredVectors(answers(), example)) if example else None


def _note(path: Path) -> _Note:
    try:
        return msgspec.json.decode(pq.read_schema(path).metadata[_KEY], type=_Note)
    except (OSError, pa.ArrowException, ValueError, KeyError, TypeError) as error:
        raise _damaged(error) from error


def _damaged(error: Exception) -> StoreError:
    return StoreError(
        f"the job's copy of its table is damaged ({error!s:.200}); its `run` command replaces it, "
        "and `splitbatch results JOB --raw` gives the answers without it"
    )
