"""The fixed-length table, on one GPU: python -m benchmarks.fixed_length [-- options of run]

A published shape with random weights, random token ids, greedy, `ignore_eos`. Each job's first
rows are sampled instead, and their logprobs checked against transformers with the same weights.
"""

import sys
from contextlib import nullcontext
from functools import partial

import torch

from benchmarks.support import ceilings, runs
from benchmarks.support.answer_check import WRONG, AnswerCheck
from benchmarks.support.cluster import cluster
from benchmarks.support.peer import Peer
from benchmarks.support.shapes import SHAPES

PUBLISHED = ["128/128/10000", "1000/1000/3000", "2048/128/1500"]
PEER_BATCH = {(128, 128): 1024, (2048, 128): 80}  # what fits; 1000/1000 takes many minutes


def main() -> None:
    parser = runs.parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--workloads", nargs="+", default=PUBLISHED, metavar="INPUT/OUTPUT/ROWS")
    parser.add_argument("--up", action="store_true", help="run all jobs on one cluster")
    parser.add_argument("--peer", action="store_true", help="also time transformers' generate")
    parser.add_argument("options", nargs="*", help="passed on to splitbatch run")
    arguments = parser.parse_args()
    given = runs.read_options(arguments.options)
    with runs.shaped(arguments.tokenizer, SHAPES[arguments.shape]) as model:
        check, results = AnswerCheck(model, arguments.options), []
        ceiling = ceilings.measure(check.spec.fp8)
        torch.cuda.empty_cache()
        print(f"{torch.cuda.get_device_name()}: {ceiling}")
        each_alone = nullcontext(partial(runs.run, model, options=arguments.options))
        with cluster(model, arguments.options) if arguments.up else each_alone as run:
            for workload in arguments.workloads:
                prompt, output, count = map(int, workload.split("/"))
                rows = runs.fixed_rows(count, prompt, output, check.spec.vocab_size)
                check.mark(rows)
                outcome = run(rows)
                if outcome.report["completion_tokens"] != count * output:
                    sys.exit(f"{workload} did not generate {count * output} tokens")
                limit = ceiling.limit(
                    check.spec, prompt, output, 1 if given.kv_dtype == "fp8" else 2
                )
                print(f"{prompt}/{output}: {outcome}: {outcome.rate / limit:.1%} of {limit:,.0f}")
                check.keep(f"{prompt}/{output}", rows, outcome)
                results.append((rows, outcome.rate))
        if arguments.peer:
            _time_peer(check.peer, results)
        if not check.passes():
            sys.exit(WRONG)


def _time_peer(peer: Peer, results: list[tuple[list[runs.Row], float]]) -> None:
    for rows, ours in results:
        prompt, output = len(rows[0]["prompt"]), rows[0]["max_tokens"]
        if batch := PEER_BATCH.get((prompt, output)):
            rate = peer.rate([row["prompt"] for row in rows[:batch]], output)
            print(f"{prompt}/{output}: transformers {rate:,.0f}; ours {ours / rate:.1f}x")


if __name__ == "__main__":
    main()
