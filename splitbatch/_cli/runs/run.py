"""One job from its file to its output, on a cluster of its own."""

import time
from collections import Counter
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from jobs.api.objects import batch_object
from jobs.input.reader import check_usable, read_rows
from jobs.records import Job, Totals
from jobs.validation.rows import RowParser
from model_specs.load import load_spec
from protocol.config import Config, Placement
from protocol.errors import UsageError
from protocol.identity import answer_settings
from splitbatch._cli import views
from splitbatch._cli.display import Display
from splitbatch._cli.output import Output, RemoteOutput, output_at
from splitbatch._cli.pilot import Estimate, examples
from splitbatch._cli.runs.delivery import Delivery, resume_hint
from splitbatch._cli.runs.report import figures_of, finish_reasons, write_report
from splitbatch._cli.runs.saved_run import SavedRun
from splitbatch._cli.selection import Selection
from splitbatch._cli.source import open_source
from splitbatch._cli.terminal import count, duration, rate, say
from splitbatch._launch import preflight
from splitbatch._launch.cluster import LaunchedCluster, launch
from splitbatch._launch.supervisor import LaunchError
from splitbatch._tables.files import would_find
from splitbatch._tables.input.job_fields import check_task
from splitbatch._tables.options import JobOptions
from splitbatch._tables.output.writing import check_writable

_POLL_SECONDS = 0.02
_FIRST_ROWS = 20


def run_job(
    config: Config,
    location: str,
    options: JobOptions,
    selection: Selection,
    out: str,
    report: Path | None,
    fresh: bool,
    escape_formulas: bool,
) -> int:
    """Returns the exit status."""
    began = time.monotonic()
    output, report_output = output_at(out), Output(report) if report else None
    where = "to stdout" if out == "-" else out
    try:
        with open_source(config, location, options) as source:
            names = ["/dev/stdin"] if location == "-" else [file.name for file in source.files]
            _refuse_to_replace(names, options, output, report_output)
            if output.identity != "-" and would_find(location, out):
                raise UsageError(f"cannot write {out}: the next run would read it as input")
            part = selection.of(source, answer_settings(config))
            rows, table, pilot = part.source.requests(), part.source.table(), bool(part.pilot_of)
            limited = bool(selection.limit or selection.sample)
            delivery = Delivery(config, output, table, escape_formulas, fresh, limited, part.shard)
            delivery.refuse_other_shard()
            if part.is_empty:
                delivery.deliver_no_rows()
                if report_output:
                    write_report(
                        report_output, figures_of(Totals(), 0, 0, 0, 0), Totals(), Counter()
                    )
                say(f"wrote {where} without rows, since the input has fewer rows than shards")
                return 0
            check_usable(rows, config.max_job_bytes)
            check_writable(table, output.name)
            _warn_if_no_request(config, rows)
            if config.reproducible and selection.shard:
                say("note: identical rows in two shards draw alike, unless they have seeds")
            config, placements = preflight.plan_cluster(config)
            check_task(options, load_spec(config))
            piped = output.identity == "-" or any(file.is_piped for file in source.files)
            name = "stdin" if location == "-" else location
            saved = SavedRun(
                config, rows, output.identity, fresh, piped=piped, pilot=pilot, input_name=name
            )
            with saved.held():
                job, figures, written = _run(placements, saved, delivery, fresh, began)
                outcome = f"wrote {where}" if written else "ran the pilot"
                summary = [f"{outcome}: {_pace(figures)}", *views.summary(batch_object(job))]
                if part.pilot_of:
                    estimate = _estimate(job, part.pilot_of, figures)
                    shown = examples(config, rows, saved.store.results(job.id))
                    summary = [*shown, *summary, str(estimate)]
                    figures |= estimate.figures()
                if report_output:
                    reasons = finish_reasons(saved.store, job, options)
                    write_report(report_output, figures, job.totals, reasons)
    except KeyboardInterrupt:
        say(f"interrupted; {resume_hint(fresh)}")
        return 1
    say(*summary)
    return 3 if job.totals.failed else 0


def _refuse_to_replace(
    inputs: list[str], options: JobOptions, output: Output | RemoteOutput, report: Output | None
) -> None:
    read = dict.fromkeys(options.files, "read by an option") | dict.fromkeys(inputs, "the input")
    for name, what in read.items():
        output.refuse_to_replace(name, what)
        if report:
            report.refuse_to_replace(name, what)
    if report:
        report.refuse_to_replace(output.name, "the output")


def _warn_if_no_request(config: Config, rows: Path) -> None:
    """A file of another kind, such as a raw data set, shows now and not after the model loads."""
    parser, bad = RowParser(config.model, 0, 0), []
    for number, raw in enumerate(islice(read_rows(rows, config.max_job_bytes), _FIRST_ROWS), 1):
        if not (failure := parser.parse(number, raw).failure):
            return
        bad.append(f"line {raw.line}: {failure.message}")
    say(f"warning: no valid request in the first {count(len(bad), 'row')}; {bad[0]}")
    if "needs messages or prompt" in bad[0]:
        say("records become requests with a template, as in --template 'Summarise: {{ text }}'")


def _run(
    placements: list[Placement], saved: SavedRun, delivery: Delivery, fresh: bool, began: float
) -> tuple[Job, dict[str, float], bool]:
    config = saved.config
    job, resumed_rows = _take_up(saved, fresh)
    resumed_tokens = job.totals.completion_tokens if job else 0
    if job:  # `results` needs it for the kept answers, even if the model then fails to load
        delivery.keep_table(saved.store, job)
    with ExitStack() as stack:
        if job and job.finished:
            submitted = time.monotonic()
        else:
            say(views.describe_cluster(config, placements))
            cluster = stack.enter_context(launch(replace(config, port=0), placements, saved.owner))
            submitted = time.monotonic()
            try:
                is_new, job = job is None, saved.submit(job)
                if is_new:
                    delivery.keep_table(saved.store, job)
                with delivery.writing_ahead(saved.store, job):
                    job = _follow(cluster, saved, job)
            except LaunchError as error:
                raise LaunchError(f"{error}; {resume_hint(fresh)}") from error
        written = delivery.deliver(saved.store, job)
        seconds = submitted - began, time.monotonic() - submitted
    return job, figures_of(job.totals, resumed_rows, resumed_tokens, *seconds), written


def _take_up(saved: SavedRun, fresh: bool) -> tuple[Job | None, int]:
    """The job, if earlier commands have left anything for it, and how many rows they finished.

    This comes before the model loads, which may then not be needed.
    """
    job = saved.resume(fresh)
    rows = job.totals.done if job else 0
    if job and job.finished:
        say(f"job {job.id} has already run this input; --fresh starts over")
    elif job:
        say(f"resuming with {count(rows, 'row')} done; --fresh starts over")
    if saved.may_reuse(job):
        say("looking for answers that earlier runs to this output have for the same requests")
        before = saved.submit(job)
        job = saved.reuse(before)
        kept, left = job.totals.done - before.totals.done, job.totals.rows - job.totals.done
        say(f"kept {count(kept, 'answer')}, with {count(left, 'row')} to run; --fresh keeps none")
        rows += kept
    return job, rows


def _follow(cluster: LaunchedCluster, saved: SavedRun, job: Job) -> Job:
    """Shows progress until the job is complete, and raises if it ends in any other way."""
    cluster.progress.announce(job.id)
    say(f"job {job.id}: {count(job.totals.rows, 'row')}")
    with Display() as display, closing(saved.store.watch(job.id)) as states:
        while not job.finished:
            cluster.check()
            if not cluster.can_finish_rows():
                raise LaunchError("a stage has no worker left, since all have drained")
            if display.is_due():
                display.update([views.bar(batch_object(job, cluster.progress.job(job.id)))])
            time.sleep(_POLL_SECONDS)
            job = next(states)
    if job.status == "failed":
        raise LaunchError(f"job {job.id} failed: {job.error}")
    if job.status == "cancelled":
        raise LaunchError(f"job {job.id} was cancelled")
    return job


def _estimate(job: Job, whole: int, figures: dict[str, float]) -> Estimate:
    worked = figures["completion_tokens"] > figures["resumed_completion_tokens"]
    worked |= _only_read_prompts(figures)
    computed = int(figures["rows"] - figures["resumed_rows"]) if worked else 0
    return Estimate.of_job(batch_object(job), whole, computed, figures["job_seconds"])


def _pace(figures: dict[str, float]) -> str:
    tokens = figures["completion_tokens"] - figures["resumed_completion_tokens"]
    done, unit = tokens, "output tokens"
    if _only_read_prompts(figures):
        done, unit = figures["rows"] - figures["resumed_rows"], "rows"
    if not done:
        return "no new tokens"
    seconds = figures["job_seconds"]
    return (
        f"{rate(done / seconds, unit)} for {duration(seconds)}, "
        f"after {duration(figures['startup_seconds'])} of start-up"
    )


def _only_read_prompts(figures: dict[str, float]) -> bool:
    """As a job that embeds or scores does."""
    return figures["prompt_tokens"] > 0 and not figures["completion_tokens"]
