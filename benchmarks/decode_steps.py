"""Rounds of several steps against single steps, on one GPU: python -m benchmarks.decode_steps"""

import sys

from benchmarks.support import runs
from benchmarks.support.answer_check import WRONG, AnswerCheck


def variants(steps: int) -> dict[str, tuple[str, ...]]:
    rounds = ("--decode-steps", str(steps), "--prefill-policy")
    return {
        "single steps, one ahead": (),
        # So large a chunk takes in all waiting prompts whole, in few steps.
        "rounds, unchunked": (*rounds, "single-step-with-prefill", "--prefill-chunk", "32768"),
        "rounds, single-step-with-prefill": (*rounds, "single-step-with-prefill"),
        "rounds, let-prefill-wait": (*rounds, "let-prefill-wait"),
        # Its default chunk is that of the unchunked rounds.
        "the same, smaller chunks": (*rounds, "let-prefill-wait", "--prefill-chunk", "16384"),
    }


def main() -> None:
    parser = runs.parser(__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--workload", default="128/128/3072", metavar="INPUT/OUTPUT/ROWS")
    arguments = parser.parse_args()
    prompt, output, count = map(int, arguments.workload.split("/"))
    rows = runs.fixed_rows(count, prompt, output)
    with runs.llama_8b(arguments.tokenizer) as model:
        check = AnswerCheck(model)
        check.mark(rows)
        for name, options in variants(arguments.steps).items():
            print(f"{name}: {(outcome := runs.run(model, rows, options))}")
            check.keep(name, rows, outcome)
        if not check.passes():
            sys.exit(WRONG)


if __name__ == "__main__":
    main()
