"""The options of `run`, `submit` and `check` that choose some of the input's rows."""

import re
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from msgspec.structs import replace

from protocol.errors import UsageError
from splitbatch._cli.job_options import bundle

if TYPE_CHECKING:
    from splitbatch._tables.input.inputs import Input
    from splitbatch._tables.shards import Shard


class Part(NamedTuple):
    source: "Input"
    is_empty: bool = False  # a shard can be
    pilot_of: int | None = None  # the rows of the whole job, if these are fewer
    shard: "Shard | None" = None  # if these are all of it


class Selection(NamedTuple):
    """With both, the pilot is that of the shard."""

    limit: int | None = None
    sample: int | None = None
    shard: tuple[int, int] | None = None

    def of(self, source: "Input", settings: str = "") -> Part:
        """`settings` are those that all shards of a job must have alike."""
        from splitbatch._tables.shards import Shard

        if self == Selection() or not (total := source.count()):
            return Part(source)
        shard = Shard(*self.shard, total, _digest(source, settings)) if self.shard else None
        rows = shard.indices if shard else range(total)
        size = self.limit or self.sample
        if size and size < len(rows):
            indices = rows[:size] if self.limit else _spread(rows, size)
            return Part(source.select(indices), pilot_of=len(rows))
        return Part(source.select(rows, shard), not rows, shard=shard) if shard else Part(source)

    def nonempty(self, source: "Input") -> Part:
        if (part := self.of(source)).is_empty:
            raise UsageError("this shard has no rows, since the input has fewer rows than shards")
        return part


def _spread(rows: range, size: int) -> Sequence[int]:
    """A sample has all the rows of any sample whose size divides its own."""
    return array("q", (rows[number * len(rows) // size] for number in range(size)))


def _digest(source: "Input", settings: str) -> str:
    from hashlib import sha256

    from jobs.store.files import sha256_of

    contents = [sha256_of(file.path) for file in source.files]
    described = ascii([contents, replace(source.options, files=()), settings])
    return sha256(described.encode()).hexdigest()[:8]


def _selection(
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="A pilot: only the first N rows.")
    ] = None,
    sample: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="A pilot: only N rows, spread evenly.")
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Only part I of N, from 0; `merge` joins the outputs."),
    ] = None,
) -> Selection:
    if limit and sample:
        raise UsageError("--limit and --sample each choose a pilot's rows: give one")
    return Selection(limit, sample, None if shard is None else _shard(shard))


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"--shard takes I/N with I from 0 to N-1, as in 0/4, and not {text!r}")
    return int(match[1]), int(match[2])


with_selection = bundle("selection", _selection)
