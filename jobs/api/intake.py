"""Takes in submitted files on background threads, and again after a crash or a full disk."""

import logging
import threading

from jobs.progress import JobProgress, Progress
from jobs.records import NotFound, StoreError
from jobs.store import JobStore
from jobs.store.files import new_id
from protocol.config import Config

log = logging.getLogger(__name__)

_AT_ONCE = 4  # several, so that a small job does not wait behind a huge one
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


class IntakeThreads:
    """Its threads die with the process, which is safe: the next one starts their work over."""

    def __init__(
        self, config: Config, store: JobStore, progress: Progress, stop: threading.Event
    ) -> None:
        self._config = config
        self._store = store
        self._progress = progress
        self._stop = stop
        self._slots = threading.Semaphore(_AT_ONCE)

    def start(self, job_id: str) -> None:
        threading.Thread(target=self._take_in, args=(job_id,), name="intake", daemon=True).start()

    def recover(self, owner: str) -> None:
        """Picks up what the API's previous process left behind."""
        arguments = (owner, new_id("batch_"))  # ids sort by age
        threading.Thread(target=self._recover, args=arguments, name="intake", daemon=True).start()

    def _recover(self, owner: str, before: str) -> None:
        for job in self._store.jobs(owner, after=before, urgent=True):
            if job.spec.urgent:  # its caller's connection died with that process
                try:
                    self._store.delete(job.id)
                except (NotFound, StoreError) as error:
                    log.warning("%s", error)
                self._progress.announce(job.id)
            elif not job.planned and not job.finished:
                self.start(job.id)

    def _take_in(self, job_id: str) -> None:
        pause = _FIRST_PAUSE
        while note := self._attempt(job_id):
            self._progress.publish_job(job_id, JobProgress(note=note), pause + 1)
            if self._stop.wait(pause):
                return
            pause = min(2 * pause, _LONGEST_PAUSE)
        if pause > _FIRST_PAUSE:
            self._progress.forget_job(job_id)
        self._progress.announce(job_id)

    def _attempt(self, job_id: str) -> str | None:
        """Says why the job has to wait, if it does."""
        try:
            with self._slots:
                self._store.intake(job_id, self._config)
        except NotFound:
            pass  # deleted meanwhile
        except StoreError as error:
            log.error("%s", error)
            return str(error)
        except Exception as error:  # such as MemoryError: the job stays, and shows the cause
            if not self._stop.is_set():  # an exiting interpreter refuses work for threads
                log.exception("reading the input of %s failed", job_id)
            return f"reading the input failed, and will be tried again: {error!r}"
        return None
