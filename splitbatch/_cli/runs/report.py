"""What `--report` says."""

import json
from collections import Counter
from collections.abc import Mapping

from jobs.records import Job, Totals
from jobs.store import JobStore
from splitbatch._cli.output import Output
from splitbatch._tables.options import JobOptions


def figures_of(
    totals: Totals, resumed_rows: int, resumed_tokens: int, startup: float, seconds: float
) -> dict[str, float]:
    return {
        "rows": totals.rows,
        "failed_rows": totals.failed,
        "resumed_rows": resumed_rows,
        "prompt_tokens": totals.prompt_tokens,
        "cached_tokens": totals.cached_tokens,
        "completion_tokens": totals.completion_tokens,
        "resumed_completion_tokens": resumed_tokens,
        "kv_bytes_moved": totals.kv_bytes,
        "startup_seconds": round(startup, 3),
        "job_seconds": round(seconds, 3),
    }


def finish_reasons(store: JobStore, job: Job, options: JobOptions) -> Counter[str]:
    if options.embed and options.template is not None:  # one vector a row: no need to read them
        return +Counter(stop=job.totals.completed)
    return Counter(
        choice.finish_reason
        for answer in store.answers(job.id)
        for choices in answer.choices
        for choice in choices
    )


def write_report(
    output: Output, figures: Mapping[str, float], totals: Totals, reasons: Counter[str]
) -> None:
    """The rates are of this command's own work, and the counts of the whole job."""
    seconds = max(figures["job_seconds"], 0.001)
    rows = figures["rows"] - figures["resumed_rows"]
    tokens = figures["completion_tokens"] - figures["resumed_completion_tokens"]
    report = {
        **figures,
        "rows_per_second": round(rows / seconds, 3),
        "completion_tokens_per_second": round(tokens / seconds, 3),
        "finish_reasons": dict(reasons.most_common()),
        "errors": dict(Counter(totals.errors).most_common()),
        "truncated_rows": totals.truncated,
    }
    with output.open() as file:
        file.write(json.dumps(report, indent=2).encode() + b"\n")
