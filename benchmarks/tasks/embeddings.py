"""Embeds one Parquet file into another, with `splitbatch run` and with sentence-transformers.

python -m benchmarks.tasks.embeddings DATA --shape bge-base --rows 200000
python -m benchmarks.tasks.embeddings DATA --shape qwen3-embedding-0.6b --rows 200000
python -m benchmarks.tasks.embeddings DATA --rows 4000 \\
    --model sentence-transformers/all-MiniLM-L6-v2

DATA is a folder with gsm8k_test.jsonl, banking77_test.csv and mt_bench_question.jsonl. A shape gets
one checkpoint of random weights, which both load. Options after `--` go to `splitbatch run`.
"""

import argparse
import csv
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from benchmarks.tasks.embedding_shapes import SHAPES, save_embedder

_WARM_UP_ROWS = 64
_COMPARED_ROWS = 5000


def sentences(data: Path) -> list[str]:
    texts = []
    for line in (data / "gsm8k_test.jsonl").read_text().splitlines():
        texts.append(json.loads(line)["question"])
    for line in (data / "mt_bench_question.jsonl").read_text().splitlines():
        texts += json.loads(line)["turns"]
    with (data / "banking77_test.csv").open(newline="") as file:
        texts += [record["text"] for record in csv.DictReader(file)]
    return sorted({x.strip() for text in texts for x in re.split(r"(?<=[.?!])\s+", text)} - {""})


def write_corpus(path: Path, parts: list[str], rows: int) -> Path:
    """Distinct texts of 1 to 30 sentences. The median has 5, and a tenth have over 12."""
    chance, texts = random.Random(0), dict[str, None]()
    while len(texts) < rows:
        count = min(max(round(chance.lognormvariate(1.6, 0.7)), 1), 30)
        texts[" ".join(chance.choices(parts, k=count))] = None
    pq.write_table(pa.table({"text": list(texts)}), path)
    return path


def timed(*command: Any) -> tuple[float, str]:
    began = time.perf_counter()
    words = [sys.executable, "-m", *map(str, command)]
    printed = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - began, printed


def ours(
    model: str, dtype: str, source: Path, out: Path, options: list[str]
) -> tuple[float, dict[str, Any]]:
    report = out.with_suffix(".json")
    seconds, _ = timed(
        *("splitbatch", "run", source, "-o", out, "--model", model, "--dtype", dtype),
        *("--template", "{{ text }}", "--embed", "--set", "truncate_prompt_tokens=-1"),
        *("--no-prefix-sharing", "--home", out.parent / "home", "--report", report, *options),
    )
    return seconds, json.loads(report.read_text())


def first_vectors(path: Path) -> NDArray[np.float32]:
    batch = next(pq.ParquetFile(path).iter_batches(_COMPARED_ROWS, columns=["embedding"]))
    vectors: NDArray[np.float32] = batch["embedding"].flatten().to_numpy().reshape(len(batch), -1)
    return vectors


def agreement(mine: Path, theirs: Path) -> str:
    """Random weights give every text much the same vector, so the mean is taken off first."""
    a, b = first_vectors(mine), first_vectors(theirs)
    largest, centre = np.abs(a - b).max(), b.mean(0)
    a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (a - centre, b - centre))
    return (
        f"the first {len(a):,} vectors differ by at most {largest:.2g}; about their mean, the "
        f"least cosine is {(a * b).sum(1).min():.4f}, and that of neighbouring rows averages "
        f"{(a[1:] * b[:-1]).sum(1).mean():.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--shape", choices=SHAPES)
    which.add_argument("--model", help="real weights, by hub name or folder")
    parser.add_argument("--tokenizer", help="for a shape: a hub name or folder")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--dtype", help="a shape's is 16 bits wide, and a model's float32")
    parser.add_argument(
        "--batch-sizes", default="32,64,128,256,512,1024", help="the peer's, to try"
    )
    parser.add_argument("--trial-rows", type=int, default=8192, help="on which those are tried")
    parser.add_argument("--no-peer", action="store_true")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    given, options = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    dtype = given.dtype or (SHAPES[given.shape].dtype if given.shape else "float32")
    with tempfile.TemporaryDirectory() as name:
        folder, parts = Path(name), sentences(given.data)
        model = given.model or str(save_embedder(folder / "model", given.shape, given.tokenizer))
        source = write_corpus(folder / "in.parquet", parts, given.rows)
        mine, theirs = folder / "ours.parquet", folder / "theirs.parquet"
        # Each side runs once before it is timed, which fills the caches of files and kernels.
        few = write_corpus(folder / "few.parquet", parts, min(given.rows, _WARM_UP_ROWS))
        ours(model, dtype, few, folder / "few-out.parquet", options)
        whole, report = ours(model, dtype, source, mine, options)
        job, tokens = report["job_seconds"], report["prompt_tokens"]
        print(f"{given.rows:,} texts of {tokens / given.rows:.0f} tokens on average, in {dtype}")
        print(f"splitbatch: {whole:.1f} s, of which {job:.1f} s after start-up", flush=True)
        if given.no_peer:
            return
        peer = "benchmarks.tasks.embedding_peer", model, dtype, source
        _, trials = timed(*peer, "--try", given.batch_sizes, "--rows", given.trial_rows)
        rates = json.loads(trials)
        best = max(rates, key=rates.get)
        print(f"sentence-transformers' texts/s by batch size: {rates}", flush=True)
        its_whole, its_job = timed(*peer, "--batch-size", best, "--out", theirs)
        print(f"at {best}: {its_whole:.1f} s, of which {float(its_job):.1f} s after start-up")
        print(f"{its_whole / whole:.2f} times as fast; {float(its_job) / job:.2f} after start-up")
        print(agreement(mine, theirs))


if __name__ == "__main__":
    main()
