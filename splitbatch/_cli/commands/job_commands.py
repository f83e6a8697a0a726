"""The commands that act on jobs."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext, suppress
from typing import Annotated, Any

import typer

from protocol.config import Config
from protocol.errors import UsageError
from splitbatch._cli import views
from splitbatch._cli.display import Bar, Display
from splitbatch._cli.job_options import with_job_options
from splitbatch._cli.options import (
    ABOUT_OUTPUT,
    EscapeFormulas,
    Input,
    Job,
    Json,
    client_command,
    job_command,
)
from splitbatch._cli.selection import Part, Selection, with_selection
from splitbatch._cli.terminal import say, show, show_json, size
from splitbatch._tables.options import JobOptions

_Wait = Annotated[bool, typer.Option("--wait", help="Show progress until the job ends.")]
_WATCH_SECONDS = 0.5


@client_command
@with_job_options
@with_selection
def submit(
    config: Config,
    options: JobOptions,
    selection: Selection,
    rows: Input,
    wait: _Wait = False,
) -> None:
    """Give a job to a running cluster, and print its id.

    \b
    job=$(splitbatch submit rows.jsonl --wait); splitbatch results $job -o out.jsonl
    """
    from splitbatch._cli.job_access import connect, submit_input
    from splitbatch._cli.source import open_file, open_source

    part = None
    with connect(config) as client, ExitStack() as stack:
        if rows == "-" and (options, selection) == (JobOptions(), Selection()):  # it needs no copy
            job = client.submit(stack.enter_context(open_file(rows)))
        else:
            part = selection.nonempty(stack.enter_context(open_source(config, rows, options)))
            job = submit_input(client, part.source.requests(), part.source.table())
        show(job)
        if config.model and (served := client.status(job)["model"]) != config.model:
            say(f"warning: the cluster runs the job on {served}, and not on {config.model}")
        if wait:
            _wait(config, job, part)


@job_command
def status(
    config: Config,
    job: Annotated[
        str | None,
        typer.Argument(metavar="[JOB]", help="An id, or any unique prefix. By default, all."),
    ] = None,
    as_json: Json = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="A live view, until the job ends.")
    ] = False,
) -> None:
    """List the jobs, or show one: input, model, times, progress and errors.

    \b
    splitbatch status
    splitbatch status $job --watch
    splitbatch status $job --json | jq .request_counts
    """
    from splitbatch._cli.job_access import sizes, warn_of_unreadable

    if watch and as_json:
        raise UsageError("--watch is for people and --json for scripts: choose one")
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(config, job)
    batches = _batches(config, job)
    listed = [batch["id"] for batch in batches]
    if not job:
        warn_of_unreadable(config, listed)
    if as_json:
        show_json(batches[0] if job else batches)
        return
    on_disk = sizes(config, listed)
    if job:
        show(*(part.text if isinstance(part, Bar) else part for part in views.job(batches[0])))
        show(*(f"on disk: {size(each)}" for each in on_disk.values()))
    else:
        show(*views.job_table(batches, on_disk))
        say(*views.space(on_disk))


@job_command
def results(
    config: Config,
    job: Job,
    out: Annotated[str, typer.Option("-o", "--output", metavar="OUT", help=ABOUT_OUTPUT)] = "-",
    failed: Annotated[bool, typer.Option("--failed", help="Only the rows that failed.")] = False,
    raw: Annotated[
        bool,
        typer.Option("--raw", help="Leave out the input's table: JSONL is then OpenAI's rows."),
    ] = False,
    escape_formulas: EscapeFormulas = True,
) -> None:
    """Write the rows finished so far, in input order.

    \b
    splitbatch results $job -o out.jsonl
    splitbatch results $job -o failed.csv --failed
    """
    from jobs.records import StoreError
    from splitbatch._cli.job_access import kept_table, output_rows
    from splitbatch._cli.output import output_at
    from splitbatch._tables.output.writing import write_results

    output = output_at(out)
    [batch] = _batches(config, job)  # first, so that a job which ends meanwhile counts as partial
    exists = output.exists()
    with kept_table(config, job) if exists or not raw else nullcontext() as table:
        if table and exists:  # the rows written may be only some of the table's
            from splitbatch._tables import stored

            with suppress(StoreError):  # --raw is the way around a damaged table
                for source in stored.sources(table):
                    output.refuse_to_replace(source, "the job's input")
        with output.open() as file:
            rows = output_rows(config, job, failed)
            write_results(rows, None if raw else table, file, out, escape_formulas)
    if batch["status"] != "completed":
        say(f"job {job} is {batch['status']}, so only its finished rows were written")


@job_command
def cancel(config: Config, job: Job) -> None:
    """Stop a job and keep its finished rows.

    \b
    splitbatch cancel $job
    """
    from splitbatch._cli.job_access import ask_owner

    _say_status(ask_owner(config, job, lambda jobs: jobs.cancel(job)))


@job_command
def retry(config: Config, job: Job, wait: _Wait = False) -> None:
    """Run an ended job's failed and unrun rows again, and repair a damaged job.

    \b
    splitbatch retry $job --wait
    """
    from splitbatch._cli.job_access import ask_owner

    batch = ask_owner(config, job, lambda jobs: jobs.retry(job))
    if batch["status"] == "completed":
        say(f"job {job} has nothing to retry: every row is answered")
        return
    _say_status(batch)
    if wait:
        _wait(config, job)


@job_command
def delete(config: Config, job: Job) -> None:
    """Remove a job with its input and results, stopping it if it runs.

    \b
    splitbatch delete $job
    """
    from splitbatch._cli.job_access import ask

    ask(config, lambda jobs: jobs.delete(job))
    say(f"job {job} is deleted")


def _say_status(batch: Mapping[str, Any]) -> None:
    note = batch["progress"]["note"]
    say(f"job {batch['id']} is {batch['status']}" + (f"; {note}" if note else ""))


def _wait(config: Config, job: str, part: Part | None = None) -> None:
    from splitbatch._cli.job_access import connect, output_rows

    began = time.monotonic()
    try:
        with connect(config) as client, Display() as display:
            for batch in client.watch(job, _WATCH_SECONDS):
                if display.is_due():
                    display.update([views.bar(batch)])
    except KeyboardInterrupt:
        say(f"the job goes on; `splitbatch cancel {job}` stops it")
        raise typer.Exit(1) from None
    say(f"job {job} is {batch['status']}", *views.summary(batch))
    if batch["status"] != "completed":
        raise typer.Exit(1)
    if part and part.pilot_of:
        from splitbatch._cli.pilot import Estimate, examples

        rows, seconds = batch["request_counts"]["total"], time.monotonic() - began
        say(*examples(config, part.source.requests(), output_rows(config, job, failed=False)))
        say(str(Estimate.of_job(batch, part.pilot_of, rows, seconds)))
    raise typer.Exit(3 if batch["request_counts"]["failed"] else 0)


def _batches(config: Config, job: str | None) -> list[Mapping[str, Any]]:
    from splitbatch._cli.job_access import ask

    return ask(config, lambda jobs: [jobs.status(job)] if job else [*jobs.jobs()])


def _watch(config: Config, job: str | None) -> None:
    from splitbatch._cli.job_access import connect
    from splitbatch.client import ClusterUnavailableError

    with Display() as display, connect(config) as client:
        while True:
            batches = _batches(config, job)
            if job and views.has_ended(batches[0]):
                return
            if display.is_due():
                running = [batch for batch in batches if not views.has_ended(batch)]
                parts = [part for batch in running for part in [*views.job(batch), ""]]
                try:
                    groups = views.worker_table(client.workers())
                except ClusterUnavailableError as error:
                    groups = [str(error)]
                display.update([*(parts or ["no job is running", ""]), *groups])
            time.sleep(_WATCH_SECONDS)
