"""Jobs with shared prefixes, on one GPU: python -m benchmarks.real_jobs DATA [-- options of run]

DATA is a folder with banking77_test.csv and banking77_categories.json (Casanueva et al., PolyAI),
and gsm8k_test.jsonl and gsm8k_train_first64.jsonl (Cobbe et al.).
"""

import csv
import json
import random
import sys
from itertools import pairwise, takewhile
from pathlib import Path

from benchmarks.support import runs
from benchmarks.support.answer_check import WRONG, AnswerCheck
from benchmarks.support.shapes import LLAMA_1B, LLAMA_8B, QWEN3_5_9B, SHAPES
from protocol.requests import Chat
from tokenization.tokenizer import Tokenizer

INSTRUCTIONS = [
    "You sort the messages that a bank's customers send. Reply with one of these labels:",
    "Which of the following topics is the customer asking about? Name the topic and no more.",
    "Route this support ticket. The queues are listed below; answer with the best one's name.",
    "Read the question and choose the intent that fits it most closely, from this list:",
]
SHOTS = 8
# Enough to count prefill's work on a CPU. It says nothing about speed.
_SMALL = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 49152}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TINY = LLAMA_1B | _SMALL | {"num_hidden_layers": 1}
TINY_HYBRID = QWEN3_5_9B | _SMALL | {"num_hidden_layers": 2, "full_attention_interval": 2}
TINY_HYBRID |= {"head_dim": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
TINY_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


def classify(data: Path, count: int | None) -> list[runs.Row]:
    labels = "\n".join(json.loads((data / "banking77_categories.json").read_text()))
    with (data / "banking77_test.csv").open(newline="") as file:
        questions = [row["text"] for row in csv.DictReader(file)][:count]
    rows = [
        _row(f"{instruction}\n{labels}", question, max_tokens=8)
        for question in questions
        for instruction in INSTRUCTIONS
    ]
    random.Random(0).shuffle(rows)
    return rows


def few_shot(data: Path, count: int | None) -> list[runs.Row]:
    examples, problems = (
        [json.loads(line) for line in (data / name).read_text().splitlines()]
        for name in ("gsm8k_train_first64.jsonl", "gsm8k_test.jsonl")
    )
    shots = "\n\n".join(f"Q: {x['question']}\nA: {x['answer']}" for x in examples[:SHOTS])
    return [_row(shots, problem["question"], max_tokens=256) for problem in problems[:count]]


def sample(data: Path, count: int | None) -> list[runs.Row]:
    settings = {"n": 1024, "temperature": 0.6, "max_tokens": 128}
    return [row | settings for row in few_shot(data, count or 128)]


JOBS = {"classify": classify, "few-shot": few_shot, "sample": sample}


def _row(system: str, user: str, max_tokens: int) -> runs.Row:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}


def least_prefill(model: Path, rows: list[runs.Row]) -> int:
    """The tokens in the trie of the prompts."""
    tokenizer = Tokenizer(model)
    prompts = sorted(tokenizer.encode_prompt(Chat(row["messages"]), 0) for row in rows)
    shared = sum(sum(takewhile(bool, map(int.__eq__, a, b))) for a, b in pairwise(prompts))
    return sum(map(len, prompts)) - shared


def main() -> None:
    parser = runs.parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--shape", choices=SHAPES, help="instead of Llama's")
    parser.add_argument("--questions", type=int, help="only the first so many")
    parser.add_argument("--unshared", action="store_true", help="also with sharing turned off")
    parser.add_argument(
        "--tiny", action="store_true", help="a model of its kind that a CPU can run"
    )
    parser.add_argument("options", nargs="*", help="passed on to splitbatch run")
    arguments = parser.parse_intermixed_args()
    passed = True
    for name in arguments.jobs:
        rows = JOBS[name](arguments.data, arguments.questions)
        shape = SHAPES.get(arguments.shape, LLAMA_1B if name == "sample" else LLAMA_8B)
        if arguments.tiny:
            shape = TINY_HYBRID if "linear_num_key_heads" in shape else TINY
        with runs.shaped(arguments.tokenizer, shape) as model:
            check = AnswerCheck(model, arguments.options)
            check.mark(rows)
            outcome = runs.run(model, rows, arguments.options)
            print(f"{name}: {outcome}")
            check.keep(name, rows, outcome)
            if name != "sample":
                computed = outcome.report["prompt_tokens"] - outcome.report["cached_tokens"]
                least = least_prefill(model, rows)
                print(f"{name}: prefilled {computed:,} tokens, {computed / least:.3f}x the least")
            if name != "sample" and arguments.unshared:
                slow = runs.run(model, rows, [*arguments.options, "--no-prefix-sharing"])
                print(f"{name}, unshared: {slow}; sharing is {outcome.rate / slow.rate:.1f}x")
            passed &= check.passes()
    if not passed:
        sys.exit(WRONG)


if __name__ == "__main__":
    main()
