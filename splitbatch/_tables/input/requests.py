"""Records, a template and job-wide fields become request rows."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice

import msgspec
import pyarrow as pa

from jobs.validation.fields import Json
from jobs.validation.rows import failed_row
from protocol.errors import Failure, RowError, UsageError
from splitbatch._tables.cells import BATCH_BYTES, FAULT, as_text, faults_of, python_cells
from splitbatch._tables.input.columns import find_columns, listed
from splitbatch._tables.input.images import image_parts
from splitbatch._tables.input.jinja import as_value
from splitbatch._tables.input.job_fields import is_chat, job_fields, messages_field
from splitbatch._tables.input.templates import Template, variable
from splitbatch._tables.options import JobOptions

log = logging.getLogger(__name__)

_GROUP_ROWS = 1024


class RequestBuilder:
    """Raises UsageError, when it is made, for options that cannot work on these columns."""

    def __init__(self, schema: pa.Schema, options: JobOptions) -> None:
        assert options.template is not None
        # A place in this list is also the column's place in each batch.
        columns = schema.names[:-1] if schema.names[-1:] == [FAULT.name] else schema.names
        self._fields = job_fields(options)
        self._turns = self._fields.pop("messages", [])  # examples, before the record's own message
        self._is_chat, self._messages = is_chat(self._fields), messages_field(self._fields)
        if not self._is_chat and (options.system or self._turns):
            raise UsageError("a completions prompt takes no system message or other messages")
        self._text_field = "input" if options.embed else "prompt"
        if options.embed:  # vectors reach their column as bytes
            self._fields["encoding_format"] = "base64"
        self._user = Template("--template", options.template, columns)
        self._system = Template("--system", options.system or "", columns)
        self.columns = self._user.columns | self._system.columns  # those that the templates read
        if not self.columns:
            _doubt_constant(options.template, columns, bool(options.image_columns))
        self._images = find_columns("--image-column", options.image_columns, columns)
        if self._images and not self._is_chat:
            raise UsageError("--image-column needs rows that are chats")
        self.image_columns = set(self._images.values())
        self._id = None
        if options.id_column is not None:
            [self._id] = find_columns("--id-column", [options.id_column], columns).values()
        # What every row repeats can be far larger than its record.
        shared = len(repr(options))
        self._group_rows = max(min(BATCH_BYTES // shared, _GROUP_ROWS), 1)

    def rows(
        self, batches: Iterable[pa.RecordBatch], indices: Iterable[int] | None = None
    ) -> Iterator[Json]:
        """One row for each record. `indices` are their places in the whole input, from 0."""
        return chain.from_iterable(self._groups(batches, count() if indices is None else indices))

    def lines(self, batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
        """The rows of a whole input as JSONL, in chunks."""
        return map(msgspec.json.Encoder().encode_lines, self._groups(batches, count()))

    def _groups(
        self, batches: Iterable[pa.RecordBatch], indices: Iterable[int]
    ) -> Iterator[list[Json]]:
        places = iter(indices)
        for batch in batches:
            for start in range(0, batch.num_rows, self._group_rows):
                yield self._group(batch.slice(start, self._group_rows), places)

    def _group(self, batch: pa.RecordBatch, places: Iterator[int]) -> list[Json]:
        """Column by column, which takes half the time of row by row."""
        size = batch.num_rows
        cells = {index: list(map(as_value, python_cells(batch, index))) for index in self.columns}
        ids = [f"row-{place + 1}" for place in islice(places, size)]
        if self._id is not None:
            own = map(as_text, python_cells(batch, self._id))
            ids = [given or usual for given, usual in zip(own, ids, strict=True)]
        texts, failures = self._user.render(cells, size)
        systems, system_failures = self._system.render(cells, size)
        rows = list(map(self._row, ids, texts, systems))
        if self._images:
            failures = self._add_images(batch, rows) | failures
        for row, failure in (system_failures | failures | faults_of(batch)).items():
            rows[row] = failed_row(ids[row], failure)
        return rows

    def _add_images(self, batch: pa.RecordBatch, rows: list[Json]) -> dict[int, Failure]:
        failures, is_response = {}, self._messages == "input"
        columns, kind = listed(self._images), "input_text" if is_response else "text"
        cells = zip(*(python_cells(batch, index) for index in self._images.values()), strict=True)
        for number, own in enumerate(cells):
            message = rows[number][self._messages][-1]
            text = [{"type": kind, "text": message["content"]}] if message["content"] else []
            try:
                message["content"] = image_parts(list(own), columns, is_response) + text
            except RowError as error:
                failures[number] = error.failure
        return failures

    def _row(self, custom_id: str, text: str, system: str) -> Json:
        if not self._is_chat:
            return {"custom_id": custom_id, self._text_field: text, **self._fields}
        messages = [*self._turns, {"role": "user", "content": text}]
        if system:
            messages.insert(0, {"role": "system", "content": system})
        return {"custom_id": custom_id, self._messages: messages, **self._fields}


def _doubt_constant(template: str, columns: list[str], has_images: bool) -> None:
    for name in columns:
        if name and f"{{{name}}}" in template:
            raise UsageError(f"--template is Jinja, so write {{{name}}} as {variable(name)}")
    if not has_images:
        log.warning("the template names no column, so every row gets the same prompt")
