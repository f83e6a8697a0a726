"""What FP8 costs in perplexity, on real weights: python -m benchmarks.fp8_quality gsm8k_test.jsonl

The text is GSM8K's first test problems with their solutions. On the CPU, FP8 is emulated.
"""

import argparse
import json
import math
from itertools import islice
from pathlib import Path
from statistics import fmean

from benchmarks.support import runs

VARIANTS = {
    "float32": (),
    "FP8 weights and activations": ("--quantization", "fp8"),
    "and FP8 KV": ("--quantization", "fp8", "--kv-dtype", "fp8"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--count", type=int, default=24)
    arguments = parser.parse_args()
    problems = map(json.loads, islice(arguments.problems.open(), arguments.count))
    texts = [f"{problem['question']}\n{problem['answer']}" for problem in problems]
    rows = [{"prompt": text, "max_tokens": 0, "echo": True, "logprobs": 0} for text in texts]
    exact = None
    for name, options in VARIANTS.items():
        answers = runs.run(arguments.model, rows, ("--device", "cpu", *options)).rows
        scored = [answer["response"]["body"]["choices"][0]["logprobs"] for answer in answers]
        logprobs = [value for each in scored for value in each["token_logprobs"][1:]]
        perplexity = math.exp(-fmean(logprobs))
        exact = exact or perplexity
        print(
            f"{name}: {perplexity:.4f} over {len(logprobs)} tokens, {perplexity / exact - 1:+.2%}"
        )


if __name__ == "__main__":
    main()
