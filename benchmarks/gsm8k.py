"""GSM8K's test questions as chat rows, on one GPU: python -m benchmarks.gsm8k gsm8k_test.jsonl

The file is test.jsonl of github.com/openai/grade-school-math (Cobbe et al.).
"""

import json
from pathlib import Path

from benchmarks.support import runs
from benchmarks.support.shapes import SHAPES


def main() -> None:
    parser = runs.parser(__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("options", nargs="*", help="passed on to splitbatch run")
    arguments = parser.parse_intermixed_args()
    questions = [json.loads(line)["question"] for line in arguments.questions.open()]
    rows = [
        {"messages": [{"role": "user", "content": text}], "max_tokens": 256, "temperature": 0}
        for text in questions
    ]
    with runs.shaped(arguments.tokenizer, SHAPES[arguments.shape]) as model:
        for name, options in [("colocated", ()), ("two processes", runs.SPLIT)]:
            outcome = runs.run(model, rows, [*options, *arguments.options])
            prompts = "{prompt_tokens:,} prompt tokens, {cached_tokens:,} cached"
            print(f"{name}: {outcome}; {prompts.format(**outcome.report)}")


if __name__ == "__main__":
    main()
