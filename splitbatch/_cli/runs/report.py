"""What `--report` says."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping

from jobs.records import Totals
from jobs.work import Answer
from splitbatch._cli.output import Output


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


def write_report(
    output: Output, figures: Mapping[str, float], totals: Totals, answers: Iterable[Answer]
) -> None:
    """The rates are of this command's own work, and the counts of the whole job."""
    seconds = max(figures["job_seconds"], 0.001)
    rows = figures["rows"] - figures["resumed_rows"]
    tokens = figures["completion_tokens"] - figures["resumed_completion_tokens"]
    reasons = Counter(
        choice.finish_reason
        for answer in answers
        for choices in answer.choices
        for choice in choices
    )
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
