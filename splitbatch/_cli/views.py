"""Jobs, rows, groups and a checked file, in words."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jobs.api.objects import STAGES
from jobs.records import UNKNOWN_FIELDS
from protocol.config import Config, Placement
from splitbatch._cli.display import Bar
from splitbatch._cli.terminal import count, duration, size, table

if TYPE_CHECKING:
    from jobs.validation.check import Report
    from model_specs.sizes.needs import Needs


Json = Mapping[str, Any]

_MAX_REPEATS = 3
_MAX_NAME = 36
_MAX_SHOWN_PROMPT = 4000


def has_ended(batch: Json) -> bool:
    return batch["status"] in ("completed", "failed", "cancelled")


def describe_cluster(config: Config, placements: list[Placement]) -> str:
    groups = (f"{p.group} on {'+'.join(p.devices)}" for p in placements)
    return f"loading {config.model}: {', '.join(groups)}"


def bar(batch: Json) -> Bar:
    counts, progress = batch["request_counts"], batch["progress"]
    done = counts["completed"] + counts["failed"]
    words = [f"{done:,}/{counts['total']:,} rows"]
    if counts["failed"]:
        words.append(f"{counts['failed']:,} failed")
    if running := sum(progress[stage] for stage in STAGES[1:]):
        words.append(f"{running:,} running")
    if round(progress["tokens_per_second"]):
        words.append(f"{progress['tokens_per_second']:,.0f} tokens/s")
    if progress["eta_seconds"] is not None:
        words.append(f"ETA {duration(progress['eta_seconds'])}")
    if progress["note"]:
        words.append(progress["note"])
    return Bar(done, counts["total"], ", ".join(words))


def summary(batch: Json) -> list[str]:
    """What a person would want to know before trusting the output."""
    counts, progress = batch["request_counts"], batch["progress"]
    lines = [
        f"{count(counts['total'], 'row')}: {counts['completed']:,} answered "
        f"({progress['cut_off']:,} cut off by length, {progress['empty']:,} empty), "
        f"{counts['failed']:,} failed",
        f"tokens: {progress['prompt_tokens']:,} prompt ({progress['cached_tokens']:,} cached), "
        f"{progress['completion_tokens']:,} output",
    ]
    if truncated := progress.get("truncated"):  # an earlier version's API does not say
        lines.append(f"truncate_prompt_tokens cut the prompt of {count(truncated, 'row')}")
    if progress["errors"]:
        lines.append(f"errors: {by_cause(progress['errors'])}")
        lines += [f"  first {code}: {text}" for code, text in progress["first_errors"].items()]
    lines += _caveats(progress["ignored_fields"], batch["warnings"])
    if batch["errors"]:
        lines += [f"the job failed: {error['message']}" for error in batch["errors"]["data"]]
    return lines


def _caveats(ignored_fields: list[str], warnings: list[str]) -> list[str]:
    """The API lists an unknown field among the ignored ones too, but a person needs it once."""
    unknown = [
        name
        for warning in warnings
        if warning.startswith(UNKNOWN_FIELDS)
        for name in warning.removeprefix(UNKNOWN_FIELDS).split(", ")
    ]
    known = ", ".join(name for name in ignored_fields if name not in unknown)
    lines = [f"ignored fields: {known}"] if known else []
    return lines + [f"warning: {warning}" for warning in warnings]


def by_cause(errors: Mapping[str, int]) -> str:
    commonest = sorted(errors, key=lambda code: -errors[code])
    return ", ".join(f"{errors[code]:,} {code}" for code in commonest)


def job(batch: Json) -> list[Bar | str]:
    parts: list[Bar | str] = [
        f"{batch['id']}: {batch['status']}, {batch['model']}",
        f"input: {_input(batch)}; started: {_start(batch)}; duration: {_duration(batch)}",
        bar(batch),
    ]
    if not has_ended(batch):
        parts.append(", ".join(f"{batch['progress'][stage]:,} {stage}" for stage in STAGES))
    return [*parts, *summary(batch)]


def job_table(batches: Iterable[Json], sizes: Mapping[str, int]) -> list[str]:
    on_disk = {job: size(each) for job, each in sizes.items()}
    rows = [
        (
            batch["id"],
            batch["status"],
            batch["owner"].partition("-")[0],
            on_disk.get(batch["id"], "-"),
            bar(batch).text,
            _ending(_input(batch)),
            _ending(batch["model"]),
            _start(batch),
            _duration(batch),
        )
        for batch in batches
    ]
    header = "JOB", "STATUS", "CLUSTER", "DISK", "PROGRESS", "INPUT", "MODEL", "STARTED", "DURATION"
    return table([header, *rows])


def _input(batch: Json) -> str:
    return batch.get("input_name") or "-"


def _ending(name: str) -> str:
    """The end of a path says the most."""
    return name if len(name) <= _MAX_NAME else "..." + name[3 - _MAX_NAME :]


def _start(batch: Json) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(batch["created_at"]))


def _duration(batch: Json) -> str:
    """From its submission to its end or to now, with any time for which it was stopped."""
    end = batch[f"{batch['status']}_at"] if has_ended(batch) else time.time()
    if end is None:  # damage has failed it
        return "-"
    seconds = max(int(end) - batch["created_at"], 0)  # the store keeps whole seconds
    return f"{seconds} s" if seconds < 60 else duration(seconds)


def space(sizes: Mapping[str, int]) -> list[str]:
    if not sizes:
        return []
    return [
        f"{size(sum(sizes.values()))} on disk for {count(len(sizes), 'job')}; answers that no "
        "`run` has written out stay until `splitbatch delete JOB`"
    ]


def worker_table(workers: Iterable[Json]) -> list[str]:
    rows = [
        (w["id"], w["role"], w["tp"], w["state"], _kv_use(w), ",".join(map(str, w["pids"])))
        for w in workers
    ]
    return table([("GROUP", "ROLE", "TP", "STATE", "KV BLOCKS", "PIDS"), *rows])


def _kv_use(worker: Json) -> str:
    used, total = worker["kv_blocks_in_use"], worker["kv_blocks_total"]
    return f"{used:,}/{total:,} ({used / max(total, 1):.0%})"


def model_needs(needs: "Needs") -> list[str]:
    code = f"transformers' {needs.architecture}" if needs.architecture else "splitbatch's own"
    kind = needs.dtype if needs.weight_format == "plain" else needs.weight_format
    gpus = [
        f"  {x.count} x {x.gpu}, with {size(x.free_bytes)} left on each for the KV cache and steps"
        if x.count
        else f"  no number of {x.gpu} in one host"
        for x in needs.gpus
    ]
    return [
        f"model code: {code}",
        f"weights: {size(needs.weight_bytes)} on a GPU, in {kind}; "
        f"{size(needs.cpu_weight_bytes)} on the CPU",
        "GPUs that a group needs, at the least:",
        *gpus,
        *(f"note: {note}" for note in needs.notes),
    ]


def findings(report: "Report") -> list[str]:
    lines = [*_first_prompt(report.first_prompt), *_problems(report)]
    causes = f" ({by_cause(report.errors)})" if report.bad_rows else ""
    lines.append(f"{count(report.rows, 'row')}, of which {report.bad_rows:,} would fail{causes}")
    if report.prompts:
        lines += [
            f"prompt tokens: {report.prompt_tokens:,} (mean {report.mean_prompt:,.0f}, "
            f"longest {report.longest_prompt:,}), "
            f"{report.shared_prefix_share:.0%} of them in shared prefixes",
            f"output tokens: at most {report.max_completion_tokens:,}; "
            f"{count(report.rows_without_max_tokens, 'row')} without max_tokens",
        ]
    if report.images:
        lines.append(
            f"images: {report.images:,}, with {report.image_tokens:,} of the prompt tokens"
        )
    over = count(report.over_context, "row")
    lines.append(f"context: {report.max_model_len:,} tokens; {over} over it")
    if report.truncated_rows:
        cut = count(report.truncated_rows, "row")
        lines.append(f"truncate_prompt_tokens would cut the prompt of {cut}")
    return lines + _caveats(report.ignored_fields, report.warnings)


def _first_prompt(text: str | None) -> list[str]:
    if text is None:
        return []
    if (hidden := len(text) - _MAX_SHOWN_PROMPT) > 0:
        half = _MAX_SHOWN_PROMPT // 2
        text = f"{text[:half]}[... {count(hidden, 'character')} ...]{text[-half:]}"
    return ["first prompt:", *(f"  | {line}" for line in text.split("\n"))]


def _problems(report: "Report") -> list[str]:
    """A mistake that every row repeats must not bury the others."""
    lines: list[str] = []
    seen: Counter[str] = Counter()
    for problem in report.problems:
        seen[problem.message] += 1
        if seen[problem.message] <= _MAX_REPEATS:
            name = problem.custom_id or "no custom_id"
            lines.append(f"line {problem.line} ({name}): {problem.message}")
    if more := report.bad_rows - len(lines):
        lines.append(f"and {more:,} more")
    return lines


def story(row: Json) -> list[str]:
    lines = [f"{row['custom_id']} (line {row['line']}): {row['state']}"]
    for prompt in row["prompts"]:
        if prompt["error"]:
            lines.append(f"the prompt cannot be shown: {prompt['error']}")
            continue
        size = f", {count(prompt['tokens'], 'token')}" if prompt["tokens"] else ""
        lines += [f"prompt{size}:", *(f"  | {line}" for line in prompt["text"].split("\n"))]
    if row["settings"]:
        settings = (f"{name}={json.dumps(value)}" for name, value in row["settings"].items())
        lines += [f"settings: {', '.join(settings)}", f"seed: {row['seed']}"]
    lines.append(f"attempts: {row['attempts']}")
    lines += [
        f"choice {choice['index']}: {count(choice['completion_tokens'], 'token')}, "
        f"finish_reason {choice['finish_reason']}: {choice['why']}"
        for choice in row["choices"]
    ]
    if row["error"]:
        lines.append(f"error: {row['error']['code']}: {row['error']['message']}")
    return lines
