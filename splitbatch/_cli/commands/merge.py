"""The command that joins the outputs of a job array."""

from typing import Annotated

import typer

from protocol.config import Config
from splitbatch._cli.options import ABOUT_OUTPUT, EscapeFormulas, configured
from splitbatch._cli.terminal import count, say

_ABOUT_PARTS = "The output of each shard, in any order: files, folders, globs or URLs."
_ABOUT_MIXED = "Join shards that had different models, inputs or options."


@configured("max_job_bytes", "home")
def merge(
    config: Config,
    parts: Annotated[list[str], typer.Argument(metavar="PARTS...", help=_ABOUT_PARTS)],
    out: Annotated[str, typer.Option("-o", "--output", metavar="OUT", help=ABOUT_OUTPUT)],
    allow_mixed: Annotated[bool, typer.Option("--allow-mixed", help=_ABOUT_MIXED)] = False,
    escape_formulas: EscapeFormulas = True,
) -> None:
    """Join the outputs of `run --shard` in input order, or say which shard is missing.

    \b
    splitbatch run rows.jsonl -o part-$i.jsonl --shard $i/8 --model Qwen/Qwen3-8B
    splitbatch merge part-*.jsonl -o out.jsonl
    """
    from splitbatch._cli.output import output_at
    from splitbatch._cli.source import open_source
    from splitbatch._tables.options import JobOptions
    from splitbatch._tables.output.merging import Merge

    output = output_at(out)
    with open_source(config, parts, JobOptions()) as source:
        for part in source.files:
            output.refuse_to_replace(part.name, "one of the parts")
        merged = Merge(source.files, allow_mixed)
        with output.open() as file:
            merged.write(file, output.name, escape_formulas)
    where = "to stdout" if out == "-" else out
    say(f"wrote {where}: {count(merged.rows, 'row')} from {count(len(merged.parts), 'shard')}")
