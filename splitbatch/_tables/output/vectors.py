"""The vectors and scores in output rows become the columns `embedding` and `score`."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.work import Answer

_BATCH_BYTES = 2 << 20
# A row has one of each for each of its inputs, and a vector waits as its float32 bytes.
SPOOLED = {"embedding": pa.list_(pa.binary()), "score": pa.list_(pa.float32())}


class Item(msgspec.Struct, gc=False):
    """An entry of a body's `data`, or of a rerank's `results`."""

    index: int
    embedding: bytes | list[float] | None = None  # msgspec reads bytes from base64
    score: float | None = None
    relevance_score: float | None = None


class PooledColumns:
    """Their types follow from all the rows, which `gather` must have seen first."""

    def __init__(self, embeds: bool) -> None:
        """With `embeds` there is a column of vectors even if every row has failed."""
        self._found = {"embedding"} if embeds else set()
        self._as_lists = False  # some row has several inputs
        self._widths: set[int] = set()

    @property
    def names(self) -> list[str]:
        return [name for name in SPOOLED if name in self._found]

    def gather(self, rows: Sequence[Sequence[Item]]) -> list[pa.Array]:
        """The columns of `SPOOLED`."""
        if not any(rows):
            return [pa.nulls(len(rows), kind) for kind in SPOOLED.values()]
        cells: dict[str, list[Any]] = {
            "embedding": list(map(_vectors, rows)),
            "score": list(map(_scores, rows)),
        }
        self._widths.update(
            len(x) // 4 for x in chain.from_iterable(filter(None, cells["embedding"]))
        )
        self._found.update(name for name in cells if any(cells[name]))
        # A rerank's one result may be what `top_n` has left of many.
        self._as_lists |= any(len(x) > 1 or x[0].relevance_score is not None for x in rows if x)
        return [pa.array(cells[name], kind) for name, kind in SPOOLED.items()]

    def columns(self, batch: pa.RecordBatch) -> list[pa.Array]:
        columns = []
        for name in self.names:
            lists, cells = batch[name], batch[name].flatten()
            if name == "embedding":
                cells = self._as_floats(cells)
            columns.append(by_row(lists, cells, self._as_lists))
        return columns

    def _as_floats(self, vectors: pa.BinaryArray) -> pa.Array:
        """Without a copy. Only rows that ask for different `dimensions` give lists of any size."""
        if not self._widths:
            return pa.nulls(len(vectors))
        widths = (pc.binary_length(vectors).to_numpy() // 4).tolist()
        _, offsets, data = vectors.buffers()
        first = np.frombuffer(offsets, np.int32)[vectors.offset] // 4 if widths else 0
        floats = pa.Array.from_buffers(pa.float32(), sum(widths), [None, data], offset=first)
        if len(self._widths) == 1:
            return pa.FixedSizeListArray.from_arrays(floats, *self._widths)
        return pa.ListArray.from_arrays(pa.array([0, *accumulate(widths)], pa.int32()), floats)


class StoredVectors:
    """The same columns for a table's job with `--embed`, straight from the stored answers.

    Its rows have one vector each, all of one size, so none has to wait for the last. That takes
    half the time of the way through output rows.
    """

    def __init__(self, answers: Iterator[Answer], example: Answer) -> None:
        self._answers, self._size = answers, len(_vector(example)) // 4
        self._schema = pa.schema(
            {
                "index": pa.int64(),
                "embedding": pa.list_(pa.float32(), self._size),
                "prompt_tokens": pa.int64(),
                "error": pa.string(),
            }
        )

    def fields(self) -> list[pa.Field]:
        return list(self._schema)[1:]

    def columns(self, batch: pa.RecordBatch) -> list[pa.Array]:
        return list(batch.columns[1:])

    def batches(self) -> Iterator[pa.RecordBatch]:
        zeros = bytes(4 * self._size)
        while part := list(islice(self._answers, max(_BATCH_BYTES // len(zeros), 1))):
            numbers = np.frombuffer(b"".join([_vector(x) or zeros for x in part]), np.float32)
            failed = pa.array([x.failure is not None for x in part])
            columns = [
                [x.row - 1 for x in part],
                pa.FixedSizeListArray.from_arrays(numbers, self._size, mask=failed),
                [None if x.failure else x.prompt_tokens for x in part],
                [x.failure and f"{x.failure.code}: {x.failure.message}" for x in part],
            ]
            yield pa.record_batch(columns, schema=self._schema)


def _vector(answer: Answer) -> bytes:
    """Empty for a row that has failed."""
    pooled = answer.choices[0][0].pooled if answer.choices else None
    return pooled.values if pooled else b""


def by_row(lists: pa.ListArray, cells: pa.Array, as_lists: bool) -> pa.Array:
    """From a cell for each item of the lists to one for each row, which is null if its list is."""
    offsets, failed = lists.offsets.to_numpy(), lists.is_null()
    offsets = offsets - offsets[0]
    if as_lists:
        return pa.ListArray.from_arrays(offsets, cells, mask=failed)
    if not lists.null_count:
        return cells
    return cells.take(pa.array(offsets[:-1], mask=failed.to_numpy(zero_copy_only=False)))


def _vectors(items: Sequence[Item]) -> list[bytes] | None:
    if not items or items[0].embedding is None:
        return None
    given = (item.embedding for item in items)
    return [x if type(x) is bytes else np.array(x, np.float32).tobytes() for x in given]


def _scores(items: Sequence[Item]) -> list[float | None] | None:
    """In the order of the documents. Those that `top_n` has left out have none."""
    if not items or items[0].embedding is not None:
        return None
    scores = {x.index: x.relevance_score if x.score is None else x.score for x in items}
    return [scores.get(index) for index in range(max(scores) + 1)]
