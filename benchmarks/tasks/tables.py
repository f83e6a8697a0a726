"""A huge table through `splitbatch run`, against workers that answer at once. It needs Linux.

python -m benchmarks.tasks.tables --rows 1000000 --input csv --output parquet --again
"""

import argparse
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from benchmarks.scale import InstantWorker
from jobs.input.decoding import ANY_SIZE
from splitbatch._launch import cluster
from splitbatch._launch.process import our_command
from splitbatch._launch.settings import load_config

FORMATS = ["csv", "tsv", "parquet", "jsonl", "xlsx", "csv.gz", "csv.zst", "jsonl.gz", "jsonl.zst"]
TEMPLATE = "Name the intent of message {{ id }}: {{ text }}"
_SELF = sys.executable, "-m", "benchmarks.tasks.tables"
_BATCH_ROWS = 10_000
_POLL_SECONDS = 0.05


def write_input(path: Path, rows: int, first: int = 0) -> None:
    import pyarrow as pa

    from splitbatch._tables.output.writing import write_table

    schema = pa.schema(dict.fromkeys(["id", "text", "channel"], pa.string()))

    def batches() -> Iterator[Any]:
        for start in range(first, rows, _BATCH_ROWS):
            numbers = range(start, min(start + _BATCH_ROWS, rows))
            texts = [f"I am still waiting, after {n % 97} days, on my card." for n in numbers]
            columns = [[f"{n:09}" for n in numbers], texts, ["web"] * len(numbers)]
            yield pa.record_batch(columns, schema=schema)

    with path.open("wb") as file:
        write_table(pa.RecordBatchReader.from_batches(schema, batches()), file, path.name)


def check_output(path: Path, rows: int) -> None:
    from splitbatch._tables.files import File
    from splitbatch._tables.formats import read_table
    from splitbatch._tables.options import Layout

    seen = 0
    for batch in read_table([File(path.name, path)], Layout(), ANY_SIZE):
        ids = [f"{n:09}" for n in range(seen, seen + len(batch))]
        if batch["id"].to_pylist() != ids or not all(batch["answer"].to_pylist()):
            raise SystemExit(f"a row after row {seen} is out of place or has no answer")
        seen += len(batch)
    if seen != rows:
        raise SystemExit(f"{rows} rows gave {seen} rows of output")


class Run:
    """Watches the command from outside: when each step began, and each process's peak memory."""

    def __init__(self, arguments: list[str], out: Path) -> None:
        self.peaks: dict[str, float] = {}
        self._said: list[tuple[float, str]] = []
        report = out.with_name("report.json")
        command = [*_SELF, "run", *arguments, "-o", str(out), "--report", str(report)]
        began, writing = time.monotonic(), 0.0
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            listener = threading.Thread(target=self._listen, args=(process,))
            listener.start()
            while process.poll() is None:
                self._note_peaks(process.pid)
                if not writing and self._when("job ") and any(out.parent.glob(".out*partial*")):
                    writing = time.monotonic()
                time.sleep(_POLL_SECONDS)
            listener.join()
        if process.returncode:
            raise SystemExit("".join(line for _, line in self._said))
        if not writing:
            raise SystemExit("the output was written too quickly to time: raise --rows")
        self.seconds = time.monotonic() - began
        self.report = json.loads(report.read_bytes())
        # The report's two times end when the cluster is ready, and when the output is on disk.
        ready = began + self.report["startup_seconds"]
        self.read_seconds = self._when("loading") - began + self._when("job ") - ready
        self.write_seconds = out.stat().st_mtime + time.monotonic() - time.time() - writing

    def _listen(self, process: "subprocess.Popen[str]") -> None:
        for line in process.stderr or []:
            self._said.append((time.monotonic(), line))

    def _when(self, start: str) -> float:
        return next((moment for moment, line in self._said if line.startswith(start)), 0.0)

    def _note_peaks(self, pid: int) -> None:
        with suppress(OSError):
            tasks = Path(f"/proc/{pid}/task").glob("*/children")
            for each in [
                pid,
                *(int(child) for task in tasks for child in task.read_text().split()),
            ]:
                with suppress(psutil.Error, IndexError):
                    words = " ".join(psutil.Process(each).cmdline()).split()
                    name = next((w for w in words if w in ("run", "api", "coordinator")), "others")
                    peak = Path(f"/proc/{each}/status").read_text().split("VmHWM:")[1].split()[0]
                    self.peaks[name] = max(self.peaks.get(name, 0), int(peak) * 1024 / 1e6)


def measure(folder: Path, options: argparse.Namespace) -> dict[str, float]:
    rows, source, out = (
        options.rows,
        folder / f"in.{options.input}",
        folder / f"out.{options.output}",
    )
    arguments = [str(source), "--template", options.template, "--set", "max_tokens=8"]
    arguments += ["--model", options.model, "--weights", "random", "--device", "cpu"]
    arguments += ["--prefill", "1", "--decode", "1", "--home", str(folder / "home")]
    write_input(source, rows, first=10 if options.again else 0)
    run = Run(arguments, out)
    figures = {
        "Rows": run.report["rows"],
        "Reading and intake, rows/s": run.report["rows"] / run.read_seconds,
        "Writing, rows/s": run.report["rows"] / run.write_seconds,
        "The whole command, s": run.seconds,
        **{f"Peak RSS of {name}, MB": peak for name, peak in run.peaks.items()},
    }
    if options.again:
        write_input(source, rows)
        run = Run(arguments, out)
        figures |= {
            "Again: rows computed": rows - run.report["resumed_rows"],
            "Again: reading and reuse, rows/s": rows / run.read_seconds,
            "Again: the whole command, s": run.seconds,
            "Again: highest peak RSS, MB": max(run.peaks.values()),
        }
    check_output(out, rows)
    return figures


def run_with_instant_workers() -> None:
    """The real command, but for the program that a worker's process runs."""
    from splitbatch._cli.app import run_command

    def command(*arguments: str) -> list[str]:
        return [*_SELF, *arguments] if arguments[0] == "worker" else our_command(*arguments)

    with patch.object(cluster, "our_command", command):
        sys.exit(run_command())


def work(role: Any, group: str) -> None:
    gc.set_threshold(500_000)  # so that the workers leave the cores free
    InstantWorker(load_config(None, os.environ, {}), role, group)
    signal.pause()


def main() -> None:
    match sys.argv[1:]:
        case ["run", *_]:
            return run_with_instant_workers()
        case ["worker", "--role", role, "--group", group, *_]:
            return work(role, group)
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--input", choices=FORMATS, default="csv")
    parser.add_argument("--output", choices=FORMATS, default="parquet")
    parser.add_argument(
        "--template", default=TEMPLATE, help="over the columns id, text and channel"
    )
    parser.add_argument(
        "--again", action="store_true", help="then put 10 new rows first, and run the command again"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(Path(folder), parser.parse_args())
    for name, value in figures.items():
        print(f"{name:<34}{value:>12,.{0 if value >= 100 or value % 1 == 0 else 1}f}")


if __name__ == "__main__":
    main()
