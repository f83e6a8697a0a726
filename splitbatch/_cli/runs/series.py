"""The runs with one output, model and settings, which reuse each other's answers."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from jobs.records import Damaged, DiskError, Job, NotFound, StoreError
from jobs.store import JobStore
from jobs.store.job_store import warn_once
from model_specs.load import load_spec
from protocol.config import Config
from splitbatch._launch.home import Home


class Series:
    def __init__(self, config: Config, includes: Callable[[Job], bool]) -> None:
        self._config = config
        self._includes = includes
        self._home = Home(config.home)
        self._store = JobStore(self._home.path)

    def with_answers(self, job: Job | None = None) -> list[Job]:
        """Newest first. Given a `job`, only the others that it has yet to search."""
        found = []
        for job_id in self._ids():
            with suppress(NotFound):
                other = self._read(job_id)
                seen = job.searched.get(job_id, 0) if job else 0
                if other and other.totals.completed > seen and not (job and job.id == job_id):
                    found.append(other)
        return found

    def give_answers(self, job: Job) -> Job:
        """The newest answer to a request wins."""
        for other in self.with_answers(job):
            if job.finished:
                break
            with suppress(NotFound):  # another run has just removed it
                if self._reuse(job, other):
                    with suppress(StoreError):  # it is then only kept for longer
                        self._store.mark_delivered(other)
            job = self._store.job(job.id)
        return job

    def discard(self) -> None:
        """Deletes every job that is not running."""
        for job_id in self._ids():
            with suppress(NotFound):
                owner = self._store.identify(job_id).spec.owner
                with self._home.lock(owner) as idle:
                    if idle:
                        self._store.delete(job_id)
                        self._home.forget(owner)

    def _ids(self) -> list[str]:
        ids = []
        for job in self._store.identities():
            try:
                if self._includes(job):
                    ids.append(job.id)
            except NotFound:
                continue
            except StoreError as error:
                warn_once(str(error))
        return ids

    def _read(self, job_id: str) -> Job | None:
        try:
            return self._store.job(job_id)
        except DiskError:
            raise  # it may pass, and the answers would have been paid for twice
        except StoreError:
            return self._repaired(job_id)

    def _reuse(self, job: Job, other: Job) -> bool:
        reuse = partial(self._store.reuse, job.id, other.id, load_spec(self._config).context)
        with suppress(Damaged):
            return reuse()
        try:
            return bool(self._repaired(other.id)) and reuse()
        except Damaged as error:
            warn_once(str(error))
            return False

    def _repaired(self, job_id: str) -> Job | None:
        try:
            return self._store.repair(job_id, self._config) or self._store.job(job_id)
        except DiskError:
            raise
        except StoreError as error:
            warn_once(str(error))
            return None
