"""The commands that look inside a file, a row or the workers."""

from typing import Annotated, Literal

import msgspec
import typer

from protocol.config import Config
from protocol.errors import UsageError
from splitbatch._cli import views
from splitbatch._cli.job_options import with_job_options
from splitbatch._cli.options import ABOUT_INPUT, Job, Json, client_command, configured, job_command
from splitbatch._cli.selection import Selection, with_selection
from splitbatch._cli.source import open_source
from splitbatch._cli.terminal import say, show, show_json
from splitbatch._tables.options import JobOptions


@configured(
    "model",
    "revision",
    "adapter",
    "task",
    "generation_config",
    "reply_format",
    "model_code",
    "dtype",
    "quantization",
    "max_model_len",
    "kv_cache_tokens",
    "kv_block_size",
    "images",
    "reproducible",
    "template_date",
    "media_root",
    "media_host",
    "max_job_bytes",
    "home",
)
@with_job_options
@with_selection
def check(
    config: Config,
    options: JobOptions,
    selection: Selection,
    rows: Annotated[str | None, typer.Argument(metavar="[INPUT]", help=ABOUT_INPUT)] = None,
    as_json: Json = False,
) -> None:
    """Size a model, find bad rows and count tokens, without weights. Exits 3 if a row would fail.

    \b
    splitbatch check --model Qwen/Qwen3-8B
    splitbatch check rows.jsonl --model Qwen/Qwen3-8B --max-model-len 8192
    splitbatch check reviews.csv --model Qwen/Qwen3-8B --template 'Rate: {{ text }}'
    """
    from jobs.validation.check import check as check_file
    from model_specs.sizes.needs import model_needs
    from splitbatch._cli.pilot import Estimate

    if rows is None:
        if (options, selection) != (JobOptions(), Selection()):
            raise UsageError("the options that make or pick rows need an INPUT")
        needs = model_needs(config)
        if as_json:
            show_json({"model": msgspec.to_builtins(needs)})
        else:
            show(*views.model_needs(needs), f"context: {needs.context:,} tokens")
        return
    with open_source(config, rows, options) as source:
        part = selection.nonempty(source)
        report = check_file(config, part.source.requests())
    estimate = part.pilot_of and Estimate.of_check(report, part.pilot_of)
    needs = model_needs(config)
    if as_json:
        figures = msgspec.to_builtins(report) | (estimate.figures() if estimate else {})
        show_json(figures | {"model": msgspec.to_builtins(needs)})
    else:
        show(*views.findings(report), *([str(estimate)] if estimate else []))
        show(*views.model_needs(needs))
    raise typer.Exit(3 if report.errors else 0)


@job_command
def explain(
    config: Config,
    job: Job,
    custom_id: Annotated[str, typer.Argument(metavar="CUSTOM_ID")],
    as_json: Json = False,
) -> None:
    """Show one row's rendered prompt, settings, seed and attempts, and why it stopped.

    \b
    splitbatch explain $job row-17
    """
    from splitbatch._cli.job_access import ask

    row = ask(config, lambda jobs: jobs.explain(job, custom_id))
    if as_json:
        show_json(row)
    else:
        show(*views.story(row))


@client_command
def workers(config: Config, as_json: Json = False) -> None:
    """List the groups: role, TP size, state and KV use.

    \b
    splitbatch workers --json
    """
    from splitbatch._cli.job_access import connect

    with connect(config) as client:
        groups = client.workers()
    if as_json:
        show_json(groups)
    elif groups:
        show(*views.worker_table(groups))
    else:
        say("no group has joined the cluster; one that is loading its weights is not listed yet")


@client_command
def apply(
    config: Config,
    name: Annotated[str, typer.Argument(metavar="NAME", help="As given to context.expose.")],
    pool: Annotated[
        Literal["prefill", "decode"] | None, typer.Option(help="Only this one.")
    ] = None,
) -> None:
    """Call a plugin's function on every rank, and print a JSON list of the answers.

    \b
    splitbatch apply weight_stats --pool decode
    """
    from splitbatch._cli.job_access import connect

    with connect(config) as client:
        answers = client.apply(name, pool)
    show_json(answers)
    failures = [answer for answer in answers if answer["error"]]
    for answer in failures:
        cause = answer["error"].strip().splitlines()[-1]
        say(f"error: {answer['group']}, rank {answer['rank']}: {cause}")
    raise typer.Exit(1 if failures else 0)
