"""A real coordinator, store and Redis, with fake workers behind real links."""

import json
import multiprocessing
import queue
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path
from random import Random

import msgspec

from coordinator.service import run_coordinator
from jobs.progress import RedisProgress
from jobs.records import JobSpec
from jobs.store import JobStore
from model_specs.checkpoint.fingerprint import fingerprint
from protocol import messages as m
from protocol.config import Config
from protocol.link import CoordinatorLink
from splitbatch._launch.redis_server import find_redis, redis_command
from tests.cluster import wait_for
from tests.coordinator import fake_worker as fake

OWNER = "up"


class LinkedWorker:
    """Steps only while `running` is set."""

    def __init__(self, config, group, role, peers, running, **identity):
        self.worker = peers[group] = fake.FakeWorker(group, role, Random(0), peers, pid=1)
        self.worker.room, self.worker.window = 64, 32
        identity = msgspec.structs.replace(
            fake.IDENTITY, **{"model": fingerprint(config)} | identity
        )
        hello = msgspec.structs.replace(self.worker.hello, identity=identity)
        self.commands = []
        self.running = threading.Event()
        if running:
            self.running.set()
        self._inbox = queue.SimpleQueue()
        self.link = CoordinatorLink(config, hello, self._inbox.put, lambda: self.worker.load(False))
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def received(self, kind):
        return [command for command in self.commands if isinstance(command, kind)]

    def close(self):
        self._inbox.put(None)
        self._thread.join()
        self.link.close()

    def _run(self):
        while True:
            try:
                commands = self._inbox.get(timeout=0.002)
            except queue.Empty:
                commands = []
            if commands is None:
                return
            for command in commands:
                self._obey(command)
            if self.running.is_set():
                self.worker.step(preemption=0)
            events, self.worker.events = self.worker.events, []
            if events:
                self.link.send(events)

    def _obey(self, command):
        self.commands.append(command)
        if isinstance(command, m.Reset):
            self.worker.drop_everything()
            self.link.rejoin()
        elif isinstance(command, m.Apply):
            self.link.send([m.Applied(command.call, [m.RankAnswer(0, command.name)])])
        elif not isinstance(command, m.Forget):
            self.worker.obey(command)


def coordinate(config, stop=None):
    progress = RedisProgress(config.redis_url, OWNER)
    run_coordinator(config, JobStore(Path(config.home)), progress, OWNER, stop or threading.Event())
    progress.close()


class Rig(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        (folder / "model").mkdir()
        (folder / "model/config.json").write_text("{}")
        self.config = Config(
            model=str(folder / "model"),
            home=str(folder / "home"),
            redis_url=f"unix://{folder}/redis",
            coordinator_url=f"ipc://{folder}/control",
            heartbeat_timeout=60,
        )
        self.store = JobStore(folder / "home")
        self.progress = RedisProgress(self.config.redis_url, OWNER)
        self.callback(self.progress.close)
        self.peers = {}
        self.start_redis()
        self.callback(self.kill_redis)

    def configure(self, **changes):
        self.config = msgspec.structs.replace(self.config, **changes)

    def start_redis(self):
        command = redis_command(find_redis(), self.folder / "redis")
        self.redis = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_for(self.progress.reachable, "Redis")

    def kill_redis(self):
        self.redis.kill()
        self.redis.wait()

    def coordinator(self):
        """On a thread. Returns a function that stops it."""
        stop = threading.Event()
        thread = threading.Thread(target=coordinate, args=(self.config, stop))
        thread.start()
        return self.callback(lambda: (stop.set(), thread.join()))

    def coordinator_process(self):
        process = multiprocessing.get_context("spawn").Process(
            target=coordinate, args=(self.config,)
        )
        process.start()
        self.callback(lambda: (process.kill(), process.join()))
        return process

    def worker(self, group="g", role="both", config=None, running=True, **identity):
        worker = LinkedWorker(config or self.config, group, role, self.peers, running, **identity)
        self.callback(worker.close)
        return worker

    def submit(self, rows, owner=OWNER, urgent=False, **fields):
        body = {"prompt": [fake.ORDINARY], "max_tokens": 6, "n": 2}
        lines = [json.dumps(body | {"seed": row} | fields).encode() + b"\n" for row in range(rows)]
        spec = JobSpec(owner=owner, model="m", fingerprint=fingerprint(self.config), urgent=urgent)
        job = self.store.intake(self.store.create(spec, lines).id, self.config)
        self.progress.announce(job.id)
        return job.id

    def states(self):
        return {worker.id: worker.state for worker in self.progress.workers()}

    def wait_for_note(self, job, start):
        """Notes are published late, so an earlier one, or none, may still stand in Redis."""

        def note():
            text = (progress := self.progress.job(job)) and progress.note
            return text if text and text.startswith(start) else None

        return wait_for(note, f"a note that starts with {start!r}")

    def wait_for_end(self, job):
        wait_for(lambda: self.store.job(job).finished, "the job's end", timeout=60)
        return self.store.job(job)

    def check(self, job, rows):
        """The job completes with the right text in every row, and the workers let go of it all."""
        assert self.wait_for_end(job).status == "completed"
        lines = b"".join(self.store.results(job)).splitlines()
        bodies = [json.loads(line)["response"]["body"] for line in lines]
        assert [[choice["text"] for choice in body["choices"]] for body in bodies] == [
            [str(fake.answer_tokens(fake.request(row), choice)) for choice in range(2)]
            for row in range(rows)
        ]
        wait_for(lambda: all(worker.empty for worker in self.peers.values()), "empty workers")
