"""Default sizes on a smaller card.

python -m benchmarks.models.small_gpu [--shape S] [--gigabytes N]

This process takes all but so much of the GPU's memory. The job then fills the KV pool, and has the
rows that need the most memory beside it: long prompts, and many short ones with logprobs and top-k.
"""

import re

import torch

from benchmarks.support import runs
from benchmarks.support.shapes import SHAPES


def main() -> None:
    parser = runs.parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--gigabytes", type=float, default=24)
    arguments = parser.parse_args()
    free, _ = torch.cuda.mem_get_info()
    ballast = torch.empty(free - int(arguments.gigabytes * 1e9), dtype=torch.uint8, device="cuda")
    print(f"{torch.cuda.mem_get_info()[0] / 1e9:.2f} GB are left")
    rows = runs.fixed_rows(8, 6000, 16)
    rows += runs.fixed_rows(1500, 4, 16, temperature=1, top_k=20, logprobs=5)
    with runs.shaped(arguments.tokenizer, SHAPES[arguments.shape]) as model:
        outcome = runs.run(model, rows)
    print(outcome, *re.findall(r"the pool holds .*|\d+ MiB of the GPU .*", outcome.log), sep="\n")
    del ballast


if __name__ == "__main__":
    main()
