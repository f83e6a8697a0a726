"""Reaches jobs through a cluster, or with none running, in the home folder."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx

from jobs.api.objects import batch_object
from jobs.progress.snapshots import JobProgress
from jobs.records import Job, NotFound, StoreError
from jobs.store import JobStore
from jobs.store.job_store import warn_once
from protocol.config import Config
from protocol.errors import UsageError
from splitbatch.client import Client, ClientError, ClusterUnavailableError

T = TypeVar("T")


class HomeJobs:
    """The part of `Client` that needs no cluster."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._store = JobStore(Path(config.home))

    def status(self, job: str) -> dict[str, Any]:
        return _idle(self._store.job(job))

    def jobs(self) -> list[dict[str, Any]]:
        return [_idle(job) for job in self._store.jobs(strict=True)]

    def cancel(self, job: str) -> dict[str, Any]:
        return _idle(self._store.cancel(job))

    def retry(self, job: str) -> dict[str, Any]:
        return _idle(self._store.retry(job, self._config))

    def delete(self, job: str) -> None:
        self._store.delete(job)

    def explain(self, job: str, custom_id: str) -> dict[str, Any]:
        from jobs.explain import explain  # it loads a tokenizer

        return explain(self._store, job, custom_id)


def _idle(job: Job) -> dict[str, Any]:
    """Its status alone would suggest that something is at work on it."""
    command = "`splitbatch up`" if job.spec.owner == "up" else "its `splitbatch run` command"
    note = f"no cluster is running; it waits for {command}"
    if job.spec.owner.startswith("llm-"):
        note = "its LLM was killed, and the next one deletes it"
    return batch_object(job, JobProgress(queued=job.totals.rows - job.totals.done, note=note))


def is_remote() -> bool:
    """Whether a cluster is named, so that the home folder says nothing about its jobs."""
    return bool(os.environ.get("SPLITBATCH_URL"))


def whole_id(config: Config, job: str) -> str:
    if not is_remote():
        return JobStore(Path(config.home)).resolve(job)
    # A job that cannot be read can still be deleted, and any other call meets the error again.
    with connect(config) as client, suppress(ClientError):
        return client.status(job)["id"]
    return job


def sizes(config: Config, jobs: Collection[str]) -> dict[str, int]:
    """The bytes that each job takes on disk, which are not known for a remote cluster."""
    store = JobStore(Path(config.home))
    return {} if is_remote() else {job: store.size(job) for job in jobs}


def warn_of_unreadable(config: Config, listed: Collection[str]) -> None:
    """A cluster leaves such jobs out of its list, and names them only in its log."""
    store = JobStore(Path(config.home))
    for job in [] if is_remote() else sorted(set(store.ids()).difference(listed)):
        try:
            store.job(job)
        except NotFound:
            continue
        except StoreError as error:
            warn_once(str(error))


def connect(config: Config) -> Client:
    try:
        return Client(api_key=config.api_key, home=config.home)
    except (ImportError, ValueError, httpx.InvalidURL) as error:
        raise UsageError(
            "SPLITBATCH_URL or a proxy variable (ALL_PROXY, HTTP_PROXY, HTTPS_PROXY, NO_PROXY) "
            f"cannot be used: {error}"
        ) from error


def ask(config: Config, call: Callable[[Client | HomeJobs], T]) -> T:
    try:
        with connect(config) as client:
            return call(client)
    except ClusterUnavailableError:
        if is_remote():
            raise
    return call(HomeJobs(config))


def ask_owner(config: Config, job: str, call: Callable[[Client | HomeJobs], T]) -> T:
    """For what only a job's own cluster does, while another may be running in the home folder."""
    is_idle = False
    if not is_remote():
        with connect(config) as client, suppress(StoreError):  # the call meets that error again
            is_idle = JobStore(Path(config.home)).identify(job).spec.owner not in client._clusters()
    return call(HomeJobs(config)) if is_idle else ask(config, call)


def submit_input(client: Client, requests: Path, table: Path | None) -> str:
    """The cluster keeps the table too, so that `results` can write it on any machine."""
    with requests.open("rb") as file:
        batch = client._upload(file)
    try:
        if table:
            client._send_table(batch["id"], table)
        return client._wait_for_intake(batch)
    except BaseException:  # nobody has learnt its id
        with suppress(ClientError):
            client.delete(batch["id"])
        raise


@contextmanager
def kept_table(config: Config, job: str) -> Iterator[Path | None]:
    if not is_remote():
        yield JobStore(Path(config.home)).table(job)
        return
    with connect(config) as client, tempfile.NamedTemporaryFile(prefix="splitbatch-") as copy:
        try:
            copy.writelines(client._stream(job, "/table"))
            copy.flush()
        except ClientError as error:
            if error.status != 404:
                raise
        yield Path(copy.name) if copy.tell() else None


def output_rows(config: Config, job: str, failed: bool) -> Iterator[bytes]:
    """Not through `ask`: a cluster that stopped halfway would give rows twice."""
    if is_remote():
        with connect(config) as client:
            try:
                yield from client._output_rows(job, failed)
            except ClusterUnavailableError as error:  # a reply that has begun can only break off
                raise ClusterUnavailableError(
                    f"the download of job {job} broke off, and `splitbatch status {job}` says "
                    f"if the job is the cause: {error}"
                ) from error
    else:
        yield from JobStore(Path(config.home)).results(job, "errors" if failed else "all")
