"""A cluster: Redis, the coordinator and the API on this machine, and the worker groups."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from urllib.parse import quote

from msgspec.structs import replace

from jobs.api.listener import listen, url_of
from jobs.progress import MemoryProgress, Progress, RedisProgress
from jobs.store import JobStore
from model_specs.load import load_spec
from protocol.config import Config, Placement
from protocol.errors import UsageError
from splitbatch._launch import health, preflight, redis_server
from splitbatch._launch.child import Child
from splitbatch._launch.home import Home
from splitbatch._launch.logs import LogFile
from splitbatch._launch.on_ray import reservations
from splitbatch._launch.pinning import pin_commits
from splitbatch._launch.placement import worker_arguments
from splitbatch._launch.process import LocalProcess, Process, our_command
from splitbatch._launch.reaper import Reaper, socket_parent
from splitbatch._launch.settings import child_environment
from splitbatch._launch.supervisor import LaunchError, Supervisor

_TEND_SECONDS = 0.1
_STOP_SECONDS = 10.0


@contextmanager
def launch(config: Config, placements: list[Placement], owner: str) -> Iterator["LaunchedCluster"]:
    """Yields the cluster once it is ready, and stops all of it afterwards."""
    preflight.require_key_off_loopback(config)
    config = pin_commits(config)
    if config.ray_address:
        from splitbatch._launch.on_ray import driver

        config = replace(config, coordinator_url=driver.coordinator_url(config))
    with ExitStack() as stack:
        listener = stack.enter_context(listen(config))
        preflight.check_machine(config, placements)
        preflight.fetch_weights(config)
        reaper = stack.enter_context(Reaper(socket_parent()))
        cluster = LaunchedCluster(config, owner, reaper, listener)
        stack.enter_context(closing(cluster.progress))
        stack.callback(cluster.stop)
        stack.enter_context(cluster.announced())
        cluster.start(placements)
        yield cluster


class LaunchedCluster:
    def __init__(self, config: Config, owner: str, reaper: Reaper, listener: socket.socket) -> None:
        self._owner, self._reaper, self._listener = owner, reaper, listener
        self._home = Home(config.home)
        self._store = JobStore(self._home.path)
        self._redis = None if config.redis_url else redis_server.find_redis()
        self._redis_socket = reaper.folder / "redis"
        self._key = config.api_key or self._home.key()
        self._config = config = replace(
            config,
            home=str(self._home.path),
            api_key=self._key,
            coordinator_url=config.coordinator_url or f"ipc://{reaper.folder}/coordinator",
            redis_url=f"unix://{quote(str(self._redis_socket))}"
            if self._redis
            else config.redis_url,
        )
        self.url = url_of(listener)
        self.progress: Progress = (
            RedisProgress(config.redis_url, owner) if config.redis_url else MemoryProgress()
        )
        self._supervisor = Supervisor(config, self._rows_done)
        self._worker_health = health.WorkerHealth(self.progress)
        self._coordinator: LocalProcess | None = None
        self._roles: dict[str, str] = {}
        self._stages = {"prefill", "decode"} if load_spec(config).generates else {"prefill"}
        self._stopping = threading.Event()
        self._pool = ThreadPoolExecutor()
        self._threads: dict[str, Future[None]] = {}

    def announced(self) -> AbstractContextManager[None]:
        return self._home.announce(self._owner, self.url, self._key)

    def start(self, placements: list[Placement]) -> None:
        if self._redis:
            command = redis_server.redis_command(self._redis, self._redis_socket)
            probe = partial(health.of_listener, f"ipc://{self._redis_socket}")
            self._spawn("redis", self._local(command), probe)
            self._wait_until_ready()
        elif not self.progress.reachable():
            raise UsageError("the Redis of --redis-url does not answer, or refuses writes")
        if self._config.launcher == "ray" and not self._config.ray_address:
            self._start_private_ray(placements)
        # The largest first, or small groups might leave no Ray node with room for them.
        for placement in sorted(placements, key=lambda each: -each.tp * each.memory_share):
            self._spawn_worker(placement)
        if self._config.redis_url:
            self._spawn_services()
        else:
            self._host_services()
        self._wait_until_ready()
        self._threads["supervisor"] = self._pool.submit(self._tend)

    def check(self) -> None:
        """Raises if the cluster cannot go on."""
        for name, thread in self._threads.items():
            if thread.done():
                error = thread.exception()
                if isinstance(error, LaunchError | UsageError):
                    raise error
                raise LaunchError(f"the {name} has stopped: {error!r}") from error

    def can_finish_rows(self) -> bool:
        """False once so many groups have drained that a stage has none left."""
        roles = {self._roles.get(child.name) for child in list(self._supervisor.children)}
        return bool(roles & {"both", "flexible"}) or roles >= self._stages

    def stop(self) -> None:
        self._stopping.set()
        if supervisor := self._threads.get("supervisor"):
            supervisor.exception()  # after this, nothing is restarted
        children = {child.name: child for child in self._supervisor.children}
        # The coordinator goes first: it commits the answers that it has, and sees no worker die.
        if self._coordinator:
            self._coordinator.terminate(_STOP_SECONDS)
        elif hosted := self._threads.get("coordinator"):
            wait([hosted], _STOP_SECONDS)
        doomed = [child.process for name, child in children.items() if name not in ("ray", "redis")]
        for process in doomed:
            process.kill()
        if self._config.launcher == "ray":
            from splitbatch._launch.on_ray import driver

            driver.disconnect(doomed)
        if "ray" in children:
            children["ray"].process.kill()
        self._pool.shutdown()
        if self._redis and "redis" in children:
            children["redis"].process.kill()
        elif children:
            self.progress.clear()

    def _wait_until_ready(self) -> None:
        while self._supervisor.starting():
            self.check()
            time.sleep(0.02)

    def _tend(self) -> None:
        while not self._stopping.wait(_TEND_SECONDS):
            self._supervisor.tend()

    def _local(self, command: Sequence[str], pass_fds: Sequence[int] = ()) -> LocalProcess:
        environment = child_environment(self._config, os.environ)
        return LocalProcess(command, environment, self._reaper.process_group, pass_fds)

    def _spawn(self, name: str, process: Process, probe: Callable[[int], health.Health]) -> None:
        log_file = LogFile(self._home.logs(self._owner) / f"{name}.log")
        # Ray's driver, which is this process, cannot move on to a new Ray.
        self._supervisor.start(
            Child(name, process, log_file, probe, name in self._roles, restartable=name != "ray")
        )

    def _start_private_ray(self, placements: list[Placement]) -> None:
        folder = self._reaper.folder / "ray"
        command = reservations.private_node_command(folder, placements)
        self._spawn("ray", self._local(command), partial(health.of_file, folder / "address"))
        from splitbatch._launch.on_ray import driver  # slow to import, so Ray starts meanwhile

        self._wait_until_ready()
        driver.connect((folder / "address").read_text())

    def _spawn_worker(self, placement: Placement) -> None:
        self._roles[placement.group] = placement.role
        process: Process
        if self._config.launcher == "ray":
            from splitbatch._launch.on_ray import driver

            process = driver.group(self._config, placement)
        else:
            devices = ",".join(placement.devices)
            process = self._local(our_command(*worker_arguments(placement), "--devices", devices))
        self._spawn(
            placement.group, process, partial(self._worker_health.of_worker, placement.group)
        )

    def _spawn_services(self) -> None:
        probe = partial(health.of_listener, str(self._config.coordinator_url))
        self._coordinator = self._local(our_command("coordinator", "--owner", self._owner))
        self._spawn("coordinator", self._coordinator, probe)
        # We keep the socket, so a restarted API has the same port, and clients queue meanwhile.
        descriptor = self._listener.fileno()
        command = our_command("api", "--owner", self._owner, "--listen-fd", str(descriptor))
        self._spawn("api", self._local(command, [descriptor]), partial(health.of_api, self.url))

    def _host_services(self) -> None:
        """Without a Redis, the services can only share their progress within one process."""
        from coordinator.service import run_coordinator
        from jobs.api.server import run_api

        shared = (self._config, self._store, self.progress, self._owner, self._stopping)
        self._threads["coordinator"] = self._pool.submit(run_coordinator, *shared)
        self._threads["API"] = self._pool.submit(run_api, *shared, self._listener)

    def _rows_done(self) -> int:
        return sum(job.totals.done for job in self._store.jobs(self._owner))
