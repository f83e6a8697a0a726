"""One huge job through the real API, coordinator and Redis, against workers that answer at once.
It needs Linux.

    python -m benchmarks.scale --rows 1000000
"""

import argparse
import gc
import json
import multiprocessing
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import redis

from model_specs.checkpoint.fingerprint import fingerprint
from protocol import messages as m
from protocol.config import Config, Role
from protocol.link import CoordinatorLink
from protocol.requests import Choice, Generation
from splitbatch._launch.redis_server import find_redis, install_hint, redis_command
from splitbatch.client import Client, ClientError

OWNER = "up"
LOAD = m.Load(prefill_window=1024, decode_window=1024)
CHOICE = Choice(index=0, text=" card_arrival", finish_reason="stop", completion_tokens=4)
HANDOFF = m.Handoff(
    ticket=bytes(16),
    prompt_ids=list(range(1000, 1024)),
    choices={0: Generation([1])},
    max_tokens=8,
    cached_tokens=0,
)


class InstantWorker:
    def __init__(self, config: Config, role: Role, group: str | None = None) -> None:
        hello = m.Hello(
            group=group or role,
            role=role,
            identity=m.Identity(model=fingerprint(config), dtype="none", block_layout="none"),
            pids=(os.getpid(),),
            source=m.KvSource(group or role, ("ipc://nowhere",)),
            pages=4096,
            max_len=4096,
        )
        self._linked = threading.Event()
        self.link = CoordinatorLink(config, hello, self._obey, lambda: LOAD)
        self._linked.set()

    def _obey(self, commands: list[m.Command]) -> None:
        self._linked.wait()
        events: list[m.Event] = []
        for command in commands:
            if isinstance(command, m.Prefill):
                events.append(m.Held(command.attempt, HANDOFF))
            elif isinstance(command, m.Decode):
                events += m.Decoding(command.attempt), m.Finished(command.attempt, CHOICE, 24, 0)
            elif isinstance(command, m.Reset):
                self.link.rejoin()
        self.link.send(events)


def serve(name: str, config: Config, pipe: Connection) -> None:
    """Runs one service until the pipe says stop, then answers with what the process used."""
    from jobs.progress import RedisProgress
    from jobs.store import JobStore

    stop = threading.Event()

    def await_stop() -> None:
        pipe.poll(None)
        stop.set()

    threading.Thread(target=await_stop, daemon=True).start()
    store, progress = JobStore(Path(config.home)), RedisProgress(config.redis_url or "", OWNER)
    if name == "api":
        from jobs.api.server import run_api

        run_api(config, store, progress, OWNER, stop)
    else:
        from coordinator.service import run_coordinator

        run_coordinator(config, store, progress, OWNER, stop)
    pipe.send({"cpu_seconds": time.process_time(), "peak_bytes": peak_rss()})


def peak_rss() -> int:
    """Not from getrusage, whose figure on Linux starts at the parent's size."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


@contextmanager
def service(name: str, config: Config, usage: dict[str, Any]) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(name, config, theirs))
    process.start()
    theirs.close()
    try:
        yield
        ours.send("stop")
        usage[name] = ours.recv()
    finally:
        process.kill()
        process.join()


def write_input(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for row in range(rows):
            text = f"Name the intent of message {row}: I am still waiting on my card."
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": 8}
            line = {"custom_id": f"r{row}", "url": "/v1/chat/completions", "body": body}
            file.write(json.dumps(line) + "\n")


def make_config(folder: Path, model: str) -> Config:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return Config(
        model=model,
        home=str(folder / "home"),
        port=port,
        api_key="benchmark",
        redis_url=f"unix://{folder}/redis",
        coordinator_url=f"ipc://{folder}/coordinator",
    )


def await_workers(client: Client) -> None:
    deadline = time.monotonic() + 120
    while True:
        try:
            if len(client.workers()) == 2:
                return
        except ClientError:
            pass
        if time.monotonic() > deadline:
            raise SystemExit("the services did not start")
        time.sleep(0.1)


def measure(folder: Path, model: str, rows: int) -> dict[str, float]:
    program = find_redis()
    if not program:
        raise SystemExit(f"this needs Redis: {install_hint()}")
    write_input(folder / "input.jsonl", rows)
    config = make_config(folder, model)
    usage: dict[str, Any] = {}
    with ExitStack() as stack:
        command = redis_command(program, folder / "redis")
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(server.terminate)
        for role in ("prefill", "decode"):
            stack.callback(InstantWorker(config, role).link.close)
        for name in ("api", "coordinator"):
            stack.enter_context(service(name, config, usage))
        client = stack.enter_context(Client(f"http://127.0.0.1:{config.port}", config.api_key))
        await_workers(client)

        started = time.monotonic()
        job = client.submit(folder / "input.jsonl")
        planned = time.monotonic()
        counts = client.wait(job)["request_counts"]
        finished = time.monotonic()
        with (folder / "output.jsonl").open("wb") as file:
            client.download(job, file)
        downloaded = time.monotonic()
        with redis.Redis.from_url(config.redis_url or "") as connection:
            memory: Any = connection.info("memory")
    with (folder / "output.jsonl").open("rb") as output:
        lines = sum(1 for _ in output)
    if not lines == counts["completed"] == rows:
        raise SystemExit(f"{rows} rows gave {lines} lines of output and the counts {counts}")
    coordinator = usage["coordinator"]
    return {
        "Rows": rows,
        "Upload and intake, rows/s": rows / (planned - started),
        "Coordinator, rows/s": rows / (finished - planned),
        "Coordinator, CPU µs per row": 1e6 * coordinator["cpu_seconds"] / rows,
        "Download, rows/s": rows / (downloaded - finished),
        "API peak RSS, MB": usage["api"]["peak_bytes"] / 1e6,
        "Coordinator peak RSS, MB": coordinator["peak_bytes"] / 1e6,
        "Redis peak memory, MB": memory["used_memory_peak"] / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    gc.set_threshold(500_000)  # so that the workers, in this process, leave the cores free
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(Path(folder), options.model, options.rows)
    for name, value in figures.items():
        print(f"{name:<30}{value:>12,.{0 if value >= 100 else 1}f}")


if __name__ == "__main__":
    main()
