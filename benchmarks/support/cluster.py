"""Runs several jobs on one `splitbatch up`, which spares each of them the start-up."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.support.runs import Outcome, Row, read_logs, write_rows
from splitbatch.client import Batch, Client

Watch = Callable[[float, Row], None]


@contextmanager
def cluster(
    shape: Path, options: Sequence[str], watch: Watch | None = None
) -> Iterator[Callable[[list[Row]], Outcome]]:
    """Gives a function like `runs.run`. A job is timed from upload to download.

    Four times a second, `watch` gets the job's seconds so far and its `progress`.
    """
    with tempfile.TemporaryDirectory() as name:
        home, began = Path(name), time.perf_counter()
        command = [sys.executable, "-m", "splitbatch", "up", "--port", "0", "--home", name]
        command += ["--model", str(shape), "--weights", "random", *options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert process.stderr is not None
                for line in process.stderr:
                    print(line, end="", file=sys.stderr)
                    if "ready at" in line:
                        break
                else:
                    sys.exit("the cluster did not start")
                address = json.loads((home / "clusters/up.json").read_text())
                with Client(address["url"], address["key"]) as client:
                    yield partial(_run, client, home, time.perf_counter() - began, watch)
            finally:
                process.terminate()
                print(process.communicate()[1], end="", file=sys.stderr)


def _run(
    client: Client, home: Path, startup_seconds: float, watch: Watch | None, rows: list[Row]
) -> Outcome:
    source, output, logged = (
        write_rows(home / "in", rows),
        home / "out",
        set(read_logs(home).splitlines()),
    )
    began = time.perf_counter()
    job = _wait(client, client.submit(source), began, watch)
    with output.open("wb") as file:
        client.download(job["id"], file)
    seconds = time.perf_counter() - began
    if job["request_counts"]["completed"] != len(rows):
        first = next((row["error"] for row in client.results(job["id"]) if row["error"]), None)
        sys.exit(f"not every row was answered: {job['request_counts']}; the first error: {first}")
    answers = [json.loads(line) for line in output.read_text().splitlines()]
    report = {
        "rows": len(rows),
        "completion_tokens": job["usage"]["output_tokens"],
        "kv_bytes_moved": job["progress"]["kv_bytes"],
        "job_seconds": seconds,
        "startup_seconds": startup_seconds,
    }
    log = [line for line in read_logs(home).splitlines() if line not in logged]
    return Outcome(report, answers, "\n".join(log))


def _wait(client: Client, job: str, began: float, watch: Watch | None) -> Batch:
    while watch:
        try:
            return client.wait(job, 0.25)
        except TimeoutError:
            watch(time.perf_counter() - began, client.status(job)["progress"])
    return client.wait(job)
