"""An input whose rows are requests already."""

import shlex
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import msgspec

from jobs.input.reader import RawRow, check_usable, read_rows
from jobs.validation.fields import Json
from jobs.validation.rows import failed_row
from protocol.errors import UsageError
from splitbatch._tables.files import File, format_of
from splitbatch._tables.input.inputs import Input, on_their_lines
from splitbatch._tables.input.job_fields import job_fields, with_defaults
from splitbatch._tables.options import JobOptions, Layout


class BatchRows(Input):
    def count(self) -> int:
        self._refuse_tables()
        return sum(1 for _ in self._raw_rows())

    def requests(self) -> Path:
        """One whole file that needs no change is used as it is."""
        self._refuse_tables()
        if len(self.files) == 1 and self._indices is None and self.options == JobOptions():
            return self.files[0].path
        return super().requests()

    def table(self) -> Path | None:
        if self.options.schema is None and self._shard is None:
            return None
        from splitbatch._tables import stored

        return stored.write(self._scratch() / "table", None, self.options, self.files, self._shard)

    def _lines(self) -> Iterator[bytes]:
        return on_their_lines(self._rows())

    def _rows(self) -> Iterator[tuple[int, Json]]:
        defaults, system = job_fields(self.options), self._system()
        if own := self.options.fields.keys() & {"messages", "url"}:
            raise UsageError(f"{min(own)} can be set for a whole job only with --template")
        if len(self.files) == 1:
            check_usable(self.files[0].path, self._max_bytes)
        wanted = iter(count() if self._indices is None else self._indices)
        next_index = next(wanted, None)
        for index, raw in enumerate(self._raw_rows()):
            if next_index is None:
                return
            if index < next_index:
                continue
            next_index, row = next(wanted, None), raw.value
            if raw.failure:
                yield raw.line, failed_row(row.get("custom_id"), raw.failure)
                continue
            if defaults or system:
                row = with_defaults(row, defaults, system)
            if row.get("custom_id") is None:
                row["custom_id"] = f"row-{index + 1}"
            yield raw.line, row

    def _raw_rows(self) -> Iterator[RawRow]:
        """Lines count on from one file to the next."""
        line = 0
        for file in self.files:
            before = line
            try:
                for raw in read_rows(file.path, self._max_bytes):
                    if raw.failure and len(self.files) > 1:
                        message = f"{file.name}, line {raw.line}: {raw.failure.message}"
                        message = message.encode(errors="replace").decode()
                        raw.failure = msgspec.structs.replace(raw.failure, message=message)
                    line = raw.line = before + raw.line
                    yield raw
            except UsageError as error:
                raise UsageError(f"{file.name}: {error}") from error

    def _system(self) -> str | None:
        if not self.options.system:
            return None
        from splitbatch._tables.input.columns import MissingColumns
        from splitbatch._tables.input.templates import Template

        try:
            [text], failures = Template("--system", self.options.system, []).render({}, 1)
        except MissingColumns:
            raise UsageError("--system can name columns only beside --template") from None
        if failures:
            raise UsageError(failures[0].message)
        return text

    def _refuse_tables(self) -> None:
        first = self.files[0]
        if format_of(first.name) not in (None, "jsonl") and not self._is_jsonl(first):
            raise UsageError(self._how_to_run(first))
        if self.options.image_columns:
            raise UsageError("--image-column needs --template, which is the text beside the image")
        if self.options.id_column is not None or self.options.layout != Layout():
            raise UsageError("--id-column and the options for reading a table need --template")

    def _is_jsonl(self, file: File) -> bool:
        """Whatever its name says."""
        try:
            return any(not raw.failure for raw in islice(read_rows(file.path, self._max_bytes), 2))
        except UsageError:
            return False

    def _how_to_run(self, file: File) -> str:
        from splitbatch._tables.cells import FAULT
        from splitbatch._tables.formats import read_table
        from splitbatch._tables.input.columns import listed
        from splitbatch._tables.input.templates import variable

        table = read_table([file], self.options.layout, self._max_bytes)
        columns = [name for name in table.schema.names if name != FAULT.name]
        first: Json = next((batch.slice(0, 1).to_pylist()[0] for batch in table if len(batch)), {})
        longest = max(columns, key=lambda name: len(str(first.get(name))), default="text")
        template = shlex.quote(f"Summarise: {variable(longest)}")
        return (
            f"{file.name} is a table with the columns {listed(columns)}, so --template must say "
            f"what to ask about each row, as in: splitbatch run {shlex.quote(file.name)} "
            f"-o out.parquet --model MODEL --template {template}"
        )
