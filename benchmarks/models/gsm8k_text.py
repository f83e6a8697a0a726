"""Real weights on GSM8K, against transformers.

python -m benchmarks.models.gsm8k_text gsm8k_test.jsonl

The first questions run through a prefill and a decode worker on the CPU, greedily, in float32. The
texts must equal those of transformers' `generate`.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.chat import generate
from benchmarks.support import runs

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--count", type=int, default=16)
    arguments = parser.parse_args()
    lines = arguments.questions.read_text().splitlines()[: arguments.count]
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]
    rows = [{"messages": chat, "max_tokens": TOKENS, "temperature": 0} for chat in chats]
    outcome = runs.run(arguments.model, rows, ("--device", "cpu", *runs.SPLIT))
    texts, _ = generate(arguments.model, chats, max_new_tokens=TOKENS)
    print(f"{outcome}; the first answer: {texts[0]!r}")
    if different := outcome.differing_lines(texts):
        sys.exit(f"the answers to the lines {different} differ from transformers'")
    print(f"all {len(texts)} texts equal transformers'")


if __name__ == "__main__":
    main()
