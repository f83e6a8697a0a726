"""Counts the answers that depend on their job: python -m benchmarks.models.reproducible FILE

FILE is GSM8K's test.jsonl. Each question is asked greedily and sampled, with logprobs, in a plain
job and in six others. Give `-- --reproducible`, and it fails if one bit differs; without that, it
shows how many answers change. Nothing is timed, so the jobs may run side by side.
"""

import gc
import json
import os
import random
import re
import signal
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support import runs
from benchmarks.support.shapes import SHAPES
from splitbatch.client import Client

_ALONE = 20
_ROOMY, _TIGHT = 400, 100  # tokens of KV for each row of a step


class Job(NamedTuple):
    name: str
    rows: list[runs.Row]
    options: tuple[str, ...] = ()
    is_preempted: bool = False
    is_killed: bool = False


def main() -> None:
    parser = runs.parser(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--config", type=json.loads, default={}, help="JSON to change its config")
    parser.add_argument("--questions", type=int, help="only the first N")
    # More than decode expects of an answer at first, so that a small pool makes it preempt.
    parser.add_argument("--max-tokens", type=int, default=320)
    parser.add_argument("--side-by-side", type=int, default=1, metavar="JOBS")
    parser.add_argument("options", nargs="*", help="passed on to splitbatch run")
    arguments = parser.parse_intermixed_args()
    gc.disable()  # each job's logprobs are millions of objects, in no cycle
    questions = [json.loads(line)["question"] for line in arguments.file.open()]
    is_reproducible = "--reproducible" in arguments.options
    rows = _rows(questions[: arguments.questions], arguments.max_tokens, not is_reproducible)
    with (
        runs.shaped(arguments.tokenizer, SHAPES[arguments.shape] | arguments.config) as model,
        ThreadPoolExecutor(arguments.side_by_side) as pool,
    ):
        jobs = _jobs(rows)
        results = pool.map(lambda job: _answers(model, job, arguments.options), jobs)
        plain = next(results)
        changes = [_report(job, plain, found) for job, found in zip(jobs[1:], results, strict=True)]
    if is_reproducible and any(changes):
        sys.exit("answers changed under --reproducible")


def _rows(questions: list[str], max_tokens: int, seeded: bool) -> list[runs.Row]:
    """Unless they are `seeded`, sampled rows take their seeds from their requests."""
    rows = []
    for number, question in enumerate(questions):
        body = {"messages": [{"role": "user", "content": question}], "max_tokens": max_tokens}
        body |= {"logprobs": True, "top_logprobs": 1}
        sampled = {"temperature": 0.7, "top_p": 0.9} | ({"seed": number} if seeded else {})
        rows.append({"custom_id": f"greedy {number}", "temperature": 0} | body)
        rows.append({"custom_id": f"sampled {number}"} | sampled | body)
    return rows


def _jobs(rows: list[runs.Row]) -> list[Job]:
    """Several waves of rows, so that a kill finds some of them running."""
    sequences = min(len(rows) // 3 + 1, 512)

    def pool(tokens_each: int) -> tuple[str, ...]:
        tokens = max(sequences * tokens_each, 1024)
        return "--max-sequences", str(sequences), "--kv-cache-tokens", str(tokens)

    roomy, few = pool(_ROOMY), 2 * min(_ALONE, len(rows) // 4)
    return [
        Job("plain", rows, roomy),
        Job("shuffled", random.Random(0).sample(rows, len(rows)), roomy),
        Job("split", rows, (*roomy, *runs.SPLIT)),
        Job("unshared", rows, (*roomy, "--no-prefix-sharing")),
        Job("preempted", rows, pool(_TIGHT), is_preempted=True),
        Job("killed", rows, (*roomy, *runs.SPLIT), is_killed=True),
        Job("alone", rows[-few:], (*roomy, "--max-sequences", "1")),
    ]


def _answers(model: Path, job: Job, options: list[str]) -> dict[str, Any]:
    """Each row's choices, which hold its text, tokens and logprobs."""
    with tempfile.TemporaryDirectory() as home, ThreadPoolExecutor(1) as thread:
        running = thread.submit(runs.run, model, job.rows, [*job.options, *options, "--home", home])
        if job.is_killed:
            _kill_the_decoder(Path(home), running)
        outcome, log = running.result(), runs.read_logs(Path(home))
    if job.is_preempted:
        if not (counts := re.findall(r"preemption number (\d+)", log)):
            sys.exit("the small pool forced no preemption")
        print(f"{job.name}: at least {counts[-1]} preemptions")
    return {row["custom_id"]: row["response"]["body"]["choices"] for row in outcome.rows}


def _kill_the_decoder(home: Path, running: Future[runs.Outcome]) -> None:
    """Once it has finished some rows, and has others under way."""
    while not (running.done() or any(home.glob("clusters/*.json"))):
        time.sleep(0.1)
    if running.done():
        return  # it has failed, and will say why
    address = json.loads(next(home.glob("clusters/*.json")).read_text())
    with Client(address["url"], address["key"]) as client:
        while not any(job["request_counts"]["completed"] for job in client.jobs()):
            time.sleep(0.05)
        [decoder] = [worker for worker in client.workers() if worker["role"] == "decode"]
        os.kill(decoder["pids"][0], signal.SIGKILL)
        counts = client.jobs()[0]["request_counts"]
    if counts["completed"] == counts["total"]:
        sys.exit("the job had ended before the kill")
    print(f"killed: after {counts['completed']:,} of {counts['total']:,} rows")


def _report(job: Job, plain: dict[str, Any], found: dict[str, Any]) -> int:
    changed = [name for name, choices in found.items() if choices != plain[name]]
    for kind in ("greedy", "sampled"):
        own = [name for name in changed if name.startswith(kind)]
        texts = sum(found[name][0]["message"] != plain[name][0]["message"] for name in own)
        print(f"{job.name}, {kind}: {len(own):,} of {len(found) // 2:,} changed, {texts:,} in text")
    return len(changed)


if __name__ == "__main__":
    main()
