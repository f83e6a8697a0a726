"""The real coordinator, job store and Redis under 512 simulated H100 groups. It needs Linux.

    python -m benchmarks.many_groups [--groups 512] [--host ADDRESS] [PROMPT/OUTPUT/ROWS ...]

Each group has a socket of its own, and sends what a real one would: handoffs with their prompt's
ids, checkpoints, heartbeats. With an address of this machine that is not loopback, the sockets are
under CURVE, as between hosts. One process simulates them all, and its clock falls behind when it
cannot keep up, so the result is the coordinator's CPU time for each row.
"""

import argparse
import gc
import json
import multiprocessing
import random
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from heapq import heapreplace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil
import zmq
from msgspec.structs import replace

from benchmarks.scale import make_config, service
from benchmarks.support.simulated_h100 import IDENTITY, SimulatedH100, limit_seconds
from model_specs.checkpoint.fingerprint import fingerprint
from protocol import messages as m
from protocol import sockets
from protocol.config import Config
from protocol.frames import Frame, WorkerEnd
from protocol.link import control_endpoint
from splitbatch._launch.redis_server import find_redis, install_hint, redis_command
from splitbatch.client import Client, ClientError

WORKLOADS = ["2048/128/100000", "128/2048/100000", "128/128/300000"]
IDLE_SECONDS, BEAT_SECONDS, CHECKPOINT_SECONDS = 0.05, 0.5, 2.0
DECODER = msgspec.msgpack.Decoder(Frame[list[m.Command]])


class Remote:
    """A simulated group on a socket."""

    def __init__(self, config: Config, context: Any, number: int, shape: tuple[int, int]) -> None:
        self.h100 = SimulatedH100(f"group-{number}", "flexible", *shape)
        self.socket = sockets.connect(context, zmq.DEALER, *control_endpoint(config))
        self._end = WorkerEnd(number)
        self._sealed: m.Handoff | None = None  # its handoffs are all alike
        self._pending: list[m.Event] = []  # of the step under way, with its Load last
        self._beat_at, self._checkpoint_at = 0.0, random.Random(number).random()

    def greet(self, identity: m.Identity) -> None:
        self._send([replace(self.h100.hello, identity=identity)])

    def step(self, now: float) -> float:
        """Ends a step and starts the next, whose length it returns."""
        if self._pending and (len(self._pending) > 1 or now >= self._beat_at):
            self._send(self._pending)
            self._beat_at = now + BEAT_SECONDS
        while int(self.socket.get(zmq.EVENTS)) & zmq.POLLIN:
            for command in self._end.receive(DECODER.decode(self.socket.recv())):
                if isinstance(command, m.Reset | m.Dismiss):
                    raise SystemExit(f"{self.h100.hello.group} got {command}")
                self.h100.obey(command)
        if not self._end.accepted:
            return IDLE_SECONDS
        seconds, self._pending = self.h100.step()
        if now >= self._checkpoint_at:
            self._checkpoint_at = now + CHECKPOINT_SECONDS
            self._pending[-1:-1] = self.h100.checkpoints()
        return seconds or IDLE_SECONDS

    def _send(self, events: list[m.Event]) -> None:
        for index, event in enumerate(events):
            if isinstance(event, m.Held):
                self._sealed = self._sealed or event.handoff.seal()
                events[index] = m.Held(event.attempt, self._sealed)
        self.socket.send(msgspec.msgpack.encode(self._end.frame(events)))


class Swarm:
    def __init__(self, config: Config, groups: int, shape: tuple[int, int]) -> None:
        self._context = zmq.Context()
        sockets.make_room_for_peers(self._context)
        self._remotes = [Remote(config, self._context, number, shape) for number in range(groups)]
        identity = replace(IDENTITY, model=fingerprint(config))
        for remote in self._remotes:
            remote.greet(identity)
        self._step_ends = [(IDLE_SECONDS * number / groups, number) for number in range(groups)]
        self.now = 0.0

    def _run_until(self, done: threading.Event) -> None:
        """Never ahead of the real clock, and making up at most a moment of a delay."""
        origin = time.monotonic() - self.now
        while not done.is_set():
            self.now, number = self._step_ends[0]
            early = origin + self.now - time.monotonic()
            if early > 0.001:
                time.sleep(early)
            origin += max(0, -early - IDLE_SECONDS)
            heapreplace(self._step_ends, (self.now + self._remotes[number].step(self.now), number))

    def run_during(self, action: Callable[[], Any]) -> Any:
        done = threading.Event()
        pool = ThreadPoolExecutor(1)
        result = pool.submit(action)
        result.add_done_callback(lambda _: done.set())
        pool.shutdown(wait=False)
        self._run_until(done)
        return result.result()

    def close(self) -> None:
        self._context.destroy(linger=0)


def write_input(path: Path, prompt: int, output: int, rows: int) -> None:
    """Prompts of four bytes a token, with no prefix in common."""
    noise = random.Random(0)
    with path.open("w") as file:
        for _ in range(rows):
            body = {"prompt": noise.randbytes(2 * prompt).hex(), "max_tokens": output}
            file.write(json.dumps(body) + "\n")


def await_groups(client: Client, groups: int) -> None:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(ClientError):
            if len(client.workers()) == groups:
                return
        time.sleep(0.2)
    raise SystemExit("the groups did not join")


def measure(
    folder: Path, model: str, host: str, groups: int, prompt: int, output: int, rows: int
) -> dict[str, float]:
    program = find_redis()
    if not program:
        raise SystemExit(f"this needs Redis: {install_hint()}")
    write_input(folder / "input.jsonl", prompt, output, rows)
    with socket.create_server((host, 0)) as free:
        url = f"tcp://{host}:{free.getsockname()[1]}"
    config = replace(make_config(folder, model), coordinator_url=url, heartbeat_timeout=120.0)
    usage: dict[str, Any] = {}
    with ExitStack() as stack:
        command = redis_command(program, folder / "redis")
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(server.terminate)
        swarm = stack.enter_context(closing(Swarm(config, groups, (prompt, output))))
        others = set(multiprocessing.active_children())
        stack.enter_context(service("coordinator", config, usage))
        [child] = set(multiprocessing.active_children()) - others
        coordinator = psutil.Process(child.pid)
        stack.enter_context(service("api", config, usage))
        client = stack.enter_context(Client(f"http://127.0.0.1:{config.port}", config.api_key))
        swarm.run_during(lambda: await_groups(client, groups))

        def clocks() -> np.ndarray:
            return np.array([time.monotonic(), swarm.now, sum(coordinator.cpu_times()[:2])])

        before = clocks()
        swarm.run_during(lambda: time.sleep(3))
        idle = clocks() - before
        job = swarm.run_during(lambda: client.submit(folder / "input.jsonl"))
        before = clocks()
        counts = swarm.run_during(lambda: client.wait(job))["request_counts"]
        seconds, simulated, cpu = clocks() - before
    if counts["completed"] != rows:
        raise SystemExit(f"{rows} rows gave the counts {counts}")
    return {
        "Rows/s that the groups could do": groups / limit_seconds(prompt, output),
        "Rows per coordinator CPU-second": rows / cpu,
        "Groups that one core would serve": rows / cpu * limit_seconds(prompt, output),
        "Coordinator CPU-seconds": cpu,
        "Simulated seconds": simulated,
        "Real seconds": seconds,
        "Coordinator with no job, % of a core": 100 * idle[2] / idle[0],
        "Coordinator peak RSS, MB": usage["coordinator"]["peak_bytes"] / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, metavar="PROMPT/OUTPUT/ROWS")
    parser.add_argument("--groups", type=int, default=512)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    gc.set_threshold(500_000)
    for workload in options.workloads:
        shape = map(int, workload.split("/"))
        with tempfile.TemporaryDirectory() as folder:
            figures = measure(Path(folder), options.model, options.host, options.groups, *shape)
        print(workload)
        for name, value in figures.items():
            print(f"  {name:<40}{value:>10,.{0 if value >= 100 else 1}f}", flush=True)


if __name__ == "__main__":
    main()
