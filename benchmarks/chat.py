"""examples/chat.jsonl on the CPU, against transformers' `generate`: python -m benchmarks.chat

Both run real weights in float32 and write 64 tokens for each of the 32 prompts, which transformers
takes as one padded batch. The texts must be equal.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.support import runs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64


def generate(
    name: str, conversations: list[list[dict[str, str]]], **lengths: int
) -> tuple[list[str], float]:
    """The answers, and output tokens/s without loading."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    began = time.perf_counter()
    batch: Any = tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**batch, do_sample=False, **lengths)
    answers = ids[:, batch["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    return texts, answers.numel() / (time.perf_counter() - began)


def main() -> None:
    lines = (Path(__file__).parents[1] / "examples/chat.jsonl").read_text().splitlines()
    settings = {"max_tokens": TOKENS, "min_tokens": TOKENS, "temperature": 0}
    rows = [{"messages": json.loads(line)["body"]["messages"], **settings} for line in lines]
    outcome = runs.run(MODEL, rows, ("--device", "cpu"))
    texts, rate = generate(
        MODEL, [row["messages"] for row in rows], max_new_tokens=TOKENS, min_new_tokens=TOKENS
    )
    print(f"{outcome}; transformers {rate:.0f} tokens/s; ours is {outcome.rate / rate:.2f}x")
    if different := outcome.differing_lines(texts):
        sys.exit(f"the answers to the lines {different} differ from transformers'")


if __name__ == "__main__":
    main()
