"""Answers of unknown lengths, on one GPU: python -m benchmarks.open_ended [-- options of run]

Prompts have 16 + lognormal(5.7, 0.9) random tokens, and at most 4,000. Rows are sampled at
temperature 1 until they draw one of 256 random stop tokens, or have 4,096 tokens. So answers have
about 500 tokens and vary widely, and the job ends with thousands of steps of a few rows.
"""

import random
import sys
from itertools import pairwise

import torch

from benchmarks.real_jobs import TINY
from benchmarks.support import ceilings, runs
from benchmarks.support.answer_check import WRONG, AnswerCheck
from benchmarks.support.cluster import cluster
from benchmarks.support.shapes import SHAPES
from model_specs.spec import ModelSpec

PHASES = ["rows wait to start", "over 256 rows are left", "65 to 256", "64 or fewer"]

Timeline = list[tuple[float, runs.Row]]  # a job's seconds, and its progress then


def open_rows(count: int, vocabulary: int, seed: int = 0) -> list[runs.Row]:
    """The rows have seeds, since the longest answer alone decides how many steps the tail has."""
    chance, ids = random.Random(seed), range(vocabulary)
    body = {"max_tokens": 4096, "temperature": 1, "stop_token_ids": chance.sample(ids, 256)}
    lengths = [min(16 + int(chance.lognormvariate(5.7, 0.9)), 4000) for _ in range(count)]
    return [
        {"prompt": chance.choices(ids, k=length), "seed": chance.getrandbits(62), **body}
        for length in lengths
    ]


def phase_seconds(timeline: Timeline, job_seconds: float) -> dict[str, float]:
    """What the progress showed lasts until it is read again. Intake counts as the first phase."""
    marks = [(0.0, PHASES[0]), *((at, _phase(progress)) for at, progress in timeline)]
    seconds = dict.fromkeys(PHASES, 0.0)
    for (start, phase), (end, _) in pairwise([*marks, (job_seconds, "")]):
        seconds[phase] += end - start
    return seconds


def _phase(progress: runs.Row) -> str:
    rows = progress["decoding"]
    waiting = any(progress[stage] for stage in ("queued", "prefilling", "held", "pulling"))
    if waiting or not (rows or progress["completion_tokens"]):
        return PHASES[0]
    return PHASES[1 if rows > 256 else 2 if rows > 64 else 3]


def limit(
    ceiling: ceilings.Ceilings, spec: ModelSpec, lengths: list[tuple[int, int]], kv_item_size: int
) -> float:
    """With no tail: each row, by its prompt and answer, costs what it would among its like."""
    seconds = sum(n / ceiling.limit(spec, prompt, n, kv_item_size) for prompt, n in lengths)
    return sum(n for _, n in lengths) / seconds


def main() -> None:
    parser = runs.parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--rows", type=int, default=2500)
    parser.add_argument("--seed", type=int, default=0, help="of the prompts and of the sampling")
    parser.add_argument("--tiny", action="store_true", help="a model that a CPU can run")
    parser.add_argument("options", nargs="*", help="passed on to splitbatch run")
    arguments = parser.parse_args()
    shape = TINY if arguments.tiny else SHAPES[arguments.shape]
    with runs.shaped(arguments.tokenizer, shape) as model:
        check, ceiling = AnswerCheck(model, arguments.options), None
        if not arguments.tiny:
            ceiling = ceilings.measure(check.spec.fp8)
            torch.cuda.empty_cache()
            print(f"{torch.cuda.get_device_name()}: {ceiling}")
        rows = open_rows(arguments.rows, shape["vocab_size"], arguments.seed)
        # The job's first rows end in full steps, so these check the kernels of its tail.
        few = open_rows(4, shape["vocab_size"], arguments.seed + 1)
        few = [row | {"max_tokens": 64, "stop_token_ids": []} for row in few]
        check.mark(rows)
        check.mark(few)
        timeline: Timeline = []
        with cluster(model, arguments.options, lambda *seen: timeline.append(seen)) as run:
            outcome = run(rows)
            phases = phase_seconds(timeline, outcome.report["job_seconds"])
            check.keep("open", rows, outcome)
            check.keep("few rows", few, run(few))

        usages = (row["response"]["body"]["usage"] for row in outcome.rows)
        lengths = [(usage["prompt_tokens"], usage["completion_tokens"]) for usage in usages]
        print(f"open: {outcome}; the longest answer has {max(n for _, n in lengths):,} tokens")
        for phase, seconds in phases.items():
            print(f"{phase:>24}: {seconds:5.1f} s, {seconds / sum(phases.values()):4.0%}")
        if ceiling:
            kv_item_size = 1 if runs.read_options(arguments.options).kv_dtype == "fp8" else 2
            most = limit(ceiling, check.spec, lengths, kv_item_size)
            print(f"open: {outcome.rate / most:.1%} of {most:,.0f}, the limit with no tail")
        if not check.passes():
            sys.exit(WRONG)


if __name__ == "__main__":
    main()
