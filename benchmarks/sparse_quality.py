"""What sparse prefill costs in quality, on real weights: python -m benchmarks.sparse_quality

The texts are chapters of Python's language reference, as `pydoc` ships them. Patterns are searched
on one chapter, and judged on two others in which facts have been planted.
"""

import argparse
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import NamedTuple

from benchmarks.support import runs
from benchmarks.support.sparse_plugins import counting
from model_specs.checkpoint.files import model_folder
from tokenization.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SEARCHED, JUDGED = "specialnames", ("compound", "types")
VAULTS = ["amber", "birch", "copper", "desert", "eagle", "forest"]
VAULTS += ["granite", "harbor", "island", "jungle", "lemon", "marble"]
_QUESTION_ROOM = 64


class Verdict(NamedTuple):
    logprobs: list[float]  # of the texts' tokens
    answers: list[str]
    recalled: list[bool]

    def __str__(self) -> str:
        marks = "".join("-+"[hit] for hit in self.recalled)
        return (
            f"perplexity {math.exp(-fmean(self.logprobs)):.4f} over {len(self.logprobs):,} tokens; "
            f"{sum(self.recalled)} of {len(self.recalled)} facts ({marks})"
        )

    def distance(self, other: "Verdict") -> str:
        """Unlike in perplexity and recall, changes for the better do not cancel the others."""
        moved = fmean(abs(a - b) for a, b in zip(self.logprobs, other.logprobs, strict=True))
        same = sum(a == b for a, b in zip(self.answers, other.answers, strict=True))
        return (
            f"a token's logprob moves by {moved:.4f} on average; "
            f"{same} of {len(self.answers)} answers are the same"
        )


def planted(tokenizer: Tokenizer, topic: str, length: int) -> tuple[list[int], dict[str, str]]:
    """A text with a fact about each vault, at even depths, and the codes."""
    chance = random.Random(topic)
    codes = {vault: str(chance.randrange(10_000, 100_000)) for vault in VAULTS}
    room = length - _QUESTION_ROOM
    chapters = "\n\n".join(topics[name] for name in topic.split("+"))
    text = tokenizer.decode(tokenizer.encode(chapters)[: room - 20 * len(codes)])
    for depth, vault in reversed(list(enumerate(chance.sample(VAULTS, len(VAULTS))))):
        at = text.index("\n\n", len(text) * depth // (len(codes) + 1))
        text = f"{text[:at]}\n\n{_fact(vault)} {codes[vault]}.{text[at:]}"
    return tokenizer.encode(text)[:room], codes


def _fact(vault: str) -> str:
    return f"The access code of the {vault} vault is"


def judge(model: str, texts: list[str], length: int, options: list[str]) -> Verdict:
    tokenizer, rows, expected = Tokenizer(model_folder(model)), [], []
    for topic in texts:
        ids, codes = planted(tokenizer, topic, length)
        # As long as a question's row, so that the plan keeps it ahead of them.
        rows.append({"prompt": ids, "max_tokens": 8, "temperature": 0, "echo": True, "logprobs": 0})
        expected.append("")
        # The questions find the text in the prefix cache, so it was not prefilled to suit them.
        for vault, code in codes.items():
            question = f"\n\nWhat is the access code of the {vault} vault?\n{_fact(vault)}"
            prompt = ids + tokenizer.encode(question, special_tokens=False)
            rows.append({"prompt": prompt, "max_tokens": 8, "temperature": 0})
            expected.append(code)
    logprobs, answers, recalled = [], [], []
    for row, code in zip(runs.run(model, rows, options).rows, expected, strict=True):
        choice, usage = row["response"]["body"]["choices"][0], row["response"]["body"]["usage"]
        if code:
            if usage["prompt_tokens_details"]["cached_tokens"] < length // 2:
                raise RuntimeError("a question did not find its text in the prefix cache")
            answers.append(choice["text"])
            recalled.append(code in choice["text"])
        else:
            logprobs += choice["logprobs"]["token_logprobs"][1 : usage["prompt_tokens"]]
    return Verdict(logprobs, answers, recalled)


def search(model: str, length: int, budget: float, patterns: Path, options: list[str]) -> None:
    tokenizer, text = Tokenizer(model_folder(model)), patterns.with_suffix(".txt")
    text.write_text(tokenizer.decode(tokenizer.encode(topics[SEARCHED])[:length]))
    command = [sys.executable, "-m", "splitbatch", "sparse-search", "--model", model]
    subprocess.run(
        [*command, "--text", text, "-o", patterns, "--budget", str(budget), *options], check=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--length", type=int, default=8192)
    # Under 0.4, since the dense tails come on top and other text may cost a little more.
    parser.add_argument("--budget", type=float, default=0.38)
    parser.add_argument("--texts", nargs="+", default=JUDGED, help="chapters; + joins short ones")
    parser.add_argument("--prefill-chunk", default="512")
    parser.add_argument("--patterns", type=Path, help="searched first, unless the file exists")
    parser.add_argument("--only", choices=["dense", "sparse"])
    arguments = parser.parse_args()
    model, texts, length = arguments.model, arguments.texts, arguments.length
    options = ["--prefill-chunk", arguments.prefill_chunk]
    dense = None
    if arguments.only != "sparse":
        dense = judge(model, texts, length, options)
        print(f"dense: {dense}", flush=True)
    if arguments.only != "dense":
        with tempfile.TemporaryDirectory() as folder, counting() as (plugin, share):
            patterns = arguments.patterns or Path(folder) / "patterns.json"
            if not patterns.exists():
                search(model, length, arguments.budget, patterns, options)
            options += ["--sparse-patterns", str(patterns), "--sparse-min-tokens", "0", *plugin]
            sparse = judge(model, texts, length, options)
            print(f"sparse: {sparse}; {share():.1%} of causal attention")
        if dense:
            print(f"from dense to sparse: {sparse.distance(dense)}")


if __name__ == "__main__":
    main()
