"""Makes rows, and runs them through the real command."""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

from benchmarks.support.shapes import LLAMA_8B, TOKENIZER, save_shape

Row = dict[str, Any]
_IDS: int = LLAMA_8B["vocab_size"]
SPLIT = ("--prefill", "1", "--decode", "1")


class Outcome(NamedTuple):
    report: dict[str, Any]
    rows: list[Row]
    log: str  # of all the cluster's processes

    @property
    def rate(self) -> float:
        """Output tokens per second, for the whole job."""
        return float(self.report["completion_tokens"] / self.report["job_seconds"])

    @property
    def experts_in_use(self) -> str:
        """In the steps that workers logged, of those at least a quarter as large as the median."""
        found = re.findall(r"step of (\d+) tokens used (\S+) of (\d+) .* had (\S+)", self.log)
        if not found:
            return ""
        usual = median(int(tokens) for tokens, *_ in found)
        full = [step for step in found if int(step[0]) >= usual / 4]
        used, busiest = ([float(step[column]) for step in full] for column in (1, 3))
        return (
            f"; {len(full)} steps used {mean(used):.1f} of {found[0][2]} experts per layer "
            f"({min(used):.1f} at the least), and the busiest had {mean(busiest):.1f}x the mean"
        )

    def differing_lines(self, texts: list[str]) -> list[int]:
        """Those whose chat answer is not the text given for it."""
        ours = [row["response"]["body"]["choices"][0]["message"]["content"] for row in self.rows]
        return [n for n, (a, b) in enumerate(zip(ours, texts, strict=True), 1) if a != b]

    def __str__(self) -> str:
        report = self.report
        return (
            f"{self.rate:,.0f} tokens/s, {report['rows'] / report['job_seconds']:,.1f} rows/s "
            f"({report['rows']:,} rows, "
            f"{report['completion_tokens']:,} tokens in {report['job_seconds']:.1f} s, "
            f"start-up {report['startup_seconds']:.0f} s, "
            f"{report['kv_bytes_moved'] / 1e9:.1f} GB of KV moved{self.experts_in_use})"
        )


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--tokenizer", default=TOKENIZER, help="hub name or folder")
    return arguments


def read_options(options: Sequence[str]) -> argparse.Namespace:
    """The options of `splitbatch run` that decide what a job is compared with; None if absent."""
    known = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--quantization", "--kv-dtype", "--device"):
        known.add_argument(flag)
    return known.parse_known_args(options)[0]


@contextmanager
def shaped(tokenizer: str, shape: dict[str, Any]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield save_shape(Path(folder) / "shape", tokenizer, shape)


def llama_8b(tokenizer: str) -> AbstractContextManager[Path]:
    return shaped(tokenizer, LLAMA_8B)


def fixed_rows(
    count: int, prompt_tokens: int, output_tokens: int, vocabulary: int = _IDS, **settings: Any
) -> list[Row]:
    """Every shape gets the same prompts, unless its `vocabulary` is smaller than Llama's."""
    chance, ids = random.Random(0), range(min(vocabulary, _IDS))
    body = {"max_tokens": output_tokens, "temperature": 0, "ignore_eos": True} | settings
    return [{"prompt": chance.choices(ids, k=prompt_tokens), **body} for _ in range(count)]


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_logs(home: Path) -> str:
    return "".join(path.read_text() for path in sorted(home.glob("logs/*/*.log")))


def run(model: Path | str, rows: list[Row], options: Sequence[str] = ()) -> Outcome:
    """A Path is a shape, which gets random weights. Raises if any row fails."""
    with tempfile.TemporaryDirectory() as name:
        source, output, report, home = (Path(name) / x for x in ("in", "out", "report", "home"))
        write_rows(source, rows)
        command: list[str | Path] = [
            sys.executable,
            "-m",
            "splitbatch",
            "run",
            source,
            "-o",
            output,
        ]
        command += ["--model", model, "--report", report, "--home", home]
        command += ["--weights", "random" if isinstance(model, Path) else "checkpoint"]
        subprocess.run([*command, *options], check=True)
        answers = [json.loads(line) for line in output.read_text().splitlines()]
        return Outcome(json.loads(report.read_text()), answers, read_logs(home))
