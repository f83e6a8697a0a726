"""What the routes share: this cluster's store, progress and model."""

import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
from starlette.concurrency import run_in_threadpool

from jobs.api.intake import IntakeThreads
from jobs.api.objects import Json, batch_object
from jobs.api.uploads import Uploads
from jobs.progress import Progress
from jobs.records import Job, JobSpec
from jobs.store import JobStore
from model_specs.checkpoint.fingerprint import fingerprint
from model_specs.load import load_spec
from protocol.config import Config

T = TypeVar("T")

_POLL_SECONDS = 0.02
_SLOW_THREADS = 64


class Service:
    def __init__(
        self, config: Config, store: JobStore, progress: Progress, owner: str, stop: threading.Event
    ) -> None:
        self.config = config
        self.store = store
        self.progress = progress
        self.owner = owner
        self.stop = stop
        self.model = load_spec(config)
        self.intake = IntakeThreads(config, store, progress, stop)
        self.uploads = Uploads(config.max_job_bytes, stop)
        self.started_at = int(time.time())
        self._fingerprint = fingerprint(config)
        self._slow_threads = anyio.CapacityLimiter(_SLOW_THREADS)

    def job_spec(self, **settings: Any) -> JobSpec:
        return JobSpec.of(self.config, self.owner, self._fingerprint, **settings)

    def batch(self, job: Job) -> Json:
        return batch_object(job, None if job.finished else self.progress.job(job.id))

    def delete(self, job_id: str) -> None:
        self.store.delete(job_id)
        self.progress.announce(job_id)

    def max_len(self) -> int:
        """The longest sequence that the model and every group allow."""
        pools = [worker.max_len for worker in self.progress.workers() if worker.max_len]
        return min([self.model.context, *pools])

    async def run_slowly(self, function: Callable[[], T]) -> T:
        """For what waits on a worker or a long copy: it leaves the ordinary threads to the rest."""
        return await anyio.to_thread.run_sync(function, limiter=self._slow_threads)

    async def wait(self, job_id: str, until: Callable[[Job], Awaitable[bool]]) -> Job:
        """Watches the store, which works without Redis. Also returns when the API is stopping."""
        while True:
            job = await run_in_threadpool(self.store.job, job_id)
            if await until(job) or self.stop.is_set():
                return job
            await anyio.sleep(_POLL_SECONDS)
