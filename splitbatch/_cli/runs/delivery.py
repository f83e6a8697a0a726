"""The last step of a `run`: its job's rows go to its output."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Event
from typing import IO

from msgspec.structs import replace

from jobs.records import Job, StoreError
from jobs.store import JobStore
from jobs.store.files import read_chunks
from protocol.config import Config
from protocol.errors import UsageError
from splitbatch._cli.output import Output, OutputError, RemoteOutput
from splitbatch._cli.pilot import has_more_rows
from splitbatch._cli.source import open_source
from splitbatch._cli.terminal import say
from splitbatch._tables.files import format_of
from splitbatch._tables.options import JobOptions
from splitbatch._tables.output.writing import write_results, write_table
from splitbatch._tables.shards import Shard


def resume_hint(fresh: bool) -> str:
    unless = " if you leave out --fresh" if fresh else ""
    return f"finished rows are kept, and the same command resumes{unless}"


@dataclass
class Delivery:
    config: Config
    output: Output | RemoteOutput
    table: Path | None
    escape_formulas: bool
    fresh: bool
    limited: bool  # by --limit or --sample, even if that leaves every row
    shard: Shard | None
    _is_written: bool = field(default=False, init=False)

    def refuse_other_shard(self) -> None:
        """Before the job and again after it, since the tasks of an array start together."""
        if not self.shard or self.fresh or not self.output.exists():
            return
        from splitbatch._tables.output.merging import part_in

        other = None
        with suppress(UsageError), open_source(self.config, self.output.name, JobOptions()) as out:
            other = part_in(*out.files)
        if not other or other.shard == self.shard:
            return
        if other.shard == replace(self.shard, index=other.shard.index):
            raise UsageError(
                f"the output holds shard {other.shard} of this job, and each shard needs a file "
                "of its own; --fresh replaces it"
            )

    def keep_table(self, store: JobStore, job: Job) -> None:
        """At every run, since columns that no request shows may have changed."""
        if self.table:
            store.keep_table(job.id, read_chunks(self.table))

    @contextmanager
    def writing_ahead(self, store: JobStore, job: Job) -> Iterator[None]:
        """Writes vectors while the block runs their job, since that takes half as long as the job.

        Whatever goes wrong with it is left for `deliver` to meet again, and costs no row.
        """
        is_parquet_file = self.output.identity != "-" and format_of(self.output.name) == "parquet"
        if not (self.table and is_parquet_file) or self.limited:
            yield
            return
        stop = Event()
        with ExitStack() as draft:
            with ThreadPoolExecutor(1, "write-ahead") as thread:
                try:
                    writing = thread.submit(self._write_ahead, self.table, store, job, stop, draft)
                    yield
                    wait([writing])
                finally:
                    stop.set()
            if not writing.exception() and writing.result():
                with suppress(OSError):
                    draft.close()  # in this thread, where Ctrl-C reaches a long upload
                    self._is_written = True

    def deliver(self, store: JobStore, job: Job) -> bool:
        """Returns whether the output was written."""
        output, elsewhere = self.output, f"`splitbatch results {job.id} -o FILE` writes"
        if self._would_lose_rows(job):
            say(
                f"{output.name} is fuller than this pilot, and is left as it is; --fresh replaces "
                f"it, and {elsewhere} the pilot's rows elsewhere"
            )
            return False
        try:
            self.refuse_other_shard()
            if not self._is_written:
                with output.open() as file:
                    self._write(store, job, file)
        except OSError as error:
            cause = error if isinstance(error, OutputError) else output.failure(error)
            hint = resume_hint(self.fresh)
            raise OutputError(f"{cause}; {hint}, or {elsewhere} them elsewhere") from error
        except UsageError as error:  # that, or the format cannot hold an answer
            cause_and_hint = f"{error}; the rows are kept, and {elsewhere} them elsewhere"
            raise OutputError(f"cannot write {output.name}: {cause_and_hint}") from error
        with suppress(StoreError):  # the job is then only kept for longer
            store.mark_delivered(job)
        return True

    def deliver_no_rows(self) -> None:
        with self.output.open() as file:
            write_results([], self.table, file, self.output.name, self.escape_formulas)

    def _write_ahead(
        self, kept: Path, store: JobStore, job: Job, stop: Event, draft: ExitStack
    ) -> bool:
        """If it returns True, closing `draft` puts the whole output in place."""
        from splitbatch._tables import stored

        answers = partial(store.follow, job.id, stop)
        if not (stored.embeds_whole(kept) and (table := stored.embedded(kept, answers))):
            return False
        with ExitStack() as opened:
            write_table(table, opened.enter_context(self.output.open()), self.output.name)
            draft.push(opened.pop_all())
        return True

    def _write(self, store: JobStore, job: Job, file: IO[bytes]) -> None:
        name = self.output.name
        if self.table:
            from splitbatch._tables import stored  # pyarrow is slow to import

            answers = partial(store.answers, job.id)
            if stored.embeds_whole(self.table) and (table := stored.embedded(self.table, answers)):
                return write_table(table, file, name, self.escape_formulas)
        rows = store.results(job.id, as_base64=format_of(name) not in (None, "jsonl"))
        write_results(rows, self.table, file, name, self.escape_formulas)

    def _would_lose_rows(self, job: Job) -> bool:
        guarded = self.limited and not self.fresh and self.output.exists()
        return guarded and has_more_rows(self.config, self.output.name, job.totals.rows)
