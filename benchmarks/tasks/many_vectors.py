"""Peak memory and CPU time of each process of `run`, for a table's vectors of 1,024 numbers.

python -m benchmarks.tasks.many_vectors --rows 1000000

The model is so small that the time is that of everything around it. Options after `--` go to `run`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.tasks.embedding_shapes import save_embedder


def watch(command: list[str]) -> dict[str, tuple[float, float]]:
    """Each process's peak in MB, as the kernel has counted it, and its seconds of CPU time."""
    run, seen = subprocess.Popen(command), {}
    parent = psutil.Process(run.pid)
    while run.poll() is None:
        with suppress(psutil.Error, OSError):
            for process in [parent, *parent.children(recursive=True)]:
                words, status = process.cmdline(), Path(f"/proc/{process.pid}/status").read_text()
                if peak := re.search(r"VmHWM:\s*(\d+)", status):
                    ours = "splitbatch" in words
                    name = words[words.index("splitbatch") + 1] if ours else process.name()
                    seen[name] = int(peak[1]) * 1024 / 1e6, sum(process.cpu_times()[:2])
        time.sleep(0.1)
    if run.returncode:
        raise SystemExit(run.returncode)
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--tokenizer", help="a hub name or folder")
    parser.add_argument("options", nargs="*")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        source, out, home = (Path(name) / x for x in ("in.parquet", "out.parquet", "home"))
        model = save_embedder(Path(name) / "model", "hollow", given.tokenizer)
        texts = [f"What follows the number {row}?" for row in range(given.rows)]
        pq.write_table(pa.table({"text": texts}), source)
        command = [sys.executable, "-m", "splitbatch", "run", source, "-o", out, "--model", model]
        command += ["--template", "{{ text }}", "--embed", "--home", home, *given.options]
        for process, (peak, cpu) in watch(list(map(str, command))).items():
            print(f"{process:14}{peak:5.0f} MB {cpu / given.rows * 1e6:6.1f} CPU us/row")
        done = 0
        for batch in pq.ParquetFile(out).iter_batches(4096):
            vectors = batch["embedding"].flatten().to_numpy().reshape(len(batch), 1024)
            assert batch["text"].to_pylist() == texts[done : done + len(batch)]
            assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
            done += len(batch)
        assert done == given.rows
        print(f"{done:,} vectors in {out.stat().st_size / 1e9:.1f} GB of Parquet")


if __name__ == "__main__":
    main()
