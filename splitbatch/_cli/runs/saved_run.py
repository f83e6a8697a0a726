"""What a `run` keeps in the home folder, and how the same command finds it again."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from jobs.input.decoding import too_large
from jobs.records import DiskError, Job, JobSpec, StoreError
from jobs.store import JobStore
from jobs.store.database import VECTOR_PAGE_BYTES
from jobs.store.files import read_chunks, sha256_of
from model_specs.checkpoint.fingerprint import earlier_fingerprint, fingerprint
from model_specs.load import load_spec
from model_specs.sparse_patterns import sparse_settings
from protocol.config import Config
from protocol.errors import UsageError
from protocol.identity import finished_run_key, resume_key
from splitbatch._cli.runs.retention import remove_old_runs
from splitbatch._cli.runs.series import Series
from splitbatch._cli.terminal import say
from splitbatch._launch.home import Home
from splitbatch._launch.pinning import pin_commits, pin_to_job


class SavedRun:
    """Runs are the same when their input, model, output path and answers would be.

    So an unfinished run resumes on other pools too, as it must after it ran out of memory.
    """

    def __init__(
        self,
        config: Config,
        rows: Path,
        output: str,
        fresh: bool = False,
        *,
        piped: bool = False,
        pilot: bool = False,
        input_name: str = "",
    ) -> None:
        """Unless it is `fresh`, a run that has begun keeps to the hub commits that it had.

        A `piped` run neither takes answers from others nor gives any. A `pilot` removes no others.
        """
        self._rows, self._pilot = rows, pilot
        self._input_name = os.fsencode(input_name).decode(errors="replace")
        self._starts_over = False
        self._replaced: tuple[str, set[str]] | None = None  # a job, and its changed images
        self._home = Home(config.home)
        self.store = JobStore(self._home.path)
        self._seen = _version(rows)
        if rows.stat().st_size > config.max_job_bytes:
            raise too_large(config.max_job_bytes)
        content = sha256_of(rows)

        config = self._as_named_before(config, output)

        def owner(model: str, content: str = content) -> str:
            return _owner(config, output, model, content)

        def resumes(job: Job) -> bool:
            open_ended = job.has_undelivered_answers or not job.finished
            ours = job.spec.owner == owner(job.spec.fingerprint)
            return ours and open_ended and not fresh

        self.config = pin_commits(pin_to_job(config, resumes))
        self._fingerprint = fingerprint(self.config)
        self.owner = owner(self._fingerprint)
        if earlier := earlier_fingerprint(self.config):
            models = {job.spec.fingerprint for job in self.store.jobs(owner(earlier))}
            if models & {earlier, self._fingerprint}:
                self.owner = owner(earlier)
        self._metadata = {"settings": finished_run_key(config)}
        self._series_name = "" if piped else owner(self._fingerprint, content="")

        def in_series(job: Job) -> bool:
            spec, models = job.spec, {self._fingerprint, earlier or self._fingerprint}
            if piped or spec.series is not None:
                return not piped and spec.series == self._series_name
            if not (spec.owner.startswith("run-") and spec.fingerprint in models):
                return False
            # Format 1 tells its output and settings only by the owner that they gave its input.
            return spec.owner in [owner(each, self.store.input_sha256(job.id)) for each in models]

        self._series = Series(self.config, in_series)

    def _as_named_before(self, config: Config, output: str) -> Config:
        """A run is known by its model's name, but `m`, `./m` and `m/` are one folder."""
        if not os.path.isdir(config.model):
            return config
        for spec in (job.spec for job in self.store.jobs()):
            if os.path.realpath(spec.model) == os.path.realpath(config.model):
                before = replace(config, model=spec.model)
                if spec.series == _owner(before, output, spec.fingerprint, content=""):
                    return before
        return config

    @contextmanager
    def held(self) -> Iterator[Self]:
        """Keeps identical runs out, and makes room by removing old ones."""
        with ExitStack() as stack:
            if not stack.enter_context(self._home.lock(self.owner)):
                say("the same run is going on in another process; waiting for it to end")
                stack.enter_context(self._home.lock(self.owner, wait=True))
            self._home.logs(self.owner).touch()
            self._home.sweep()
            if not self._pilot:
                remove_old_runs(self._home, self.store, self.owner, self._series_name)
            yield self

    def resume(self, fresh: bool) -> Job | None:
        """The job to go on with. A completed one stands only for the very same settings."""
        for job_id in list(self.store.owned_by(self.owner)):
            if fresh:
                self.store.delete(job_id)
            elif job := self._usable(job_id):
                return self._reopen(job)
        if fresh and not self._pilot:
            self._series.discard()
        self._starts_over |= fresh
        return None

    def may_reuse(self, job: Job | None) -> bool:
        """Whether other runs have answers that `job`, or else a new one, has not looked through."""
        if job.finished if job else self._starts_over:
            return False
        return bool(self._series.with_answers(job))

    def reuse(self, job: Job) -> Job:
        return self._series.give_answers(job)

    def _usable(self, job_id: str) -> Job | None:
        try:
            job = self.store.repair(job_id, self.config) or self.store.job(job_id)
        except DiskError:
            raise
        except StoreError as error:
            say(f"warning: {error}")
            return None
        images = self.store.compare_images(job, self.config)
        if images.gone:
            say(
                f"warning: job {job.id}'s copies stand in for {images.gone:,} of its images, which "
                f"cannot be read now; for example, {images.first_cause}"
            )
        if images.changed:
            say(f"some images have changed since job {job.id} read them")
            self._replaced = job.id, images.changed
            # It stays in its series, and so gives its other answers to the job that follows it.
            self.store.respecify(job.id, owner="run-" + _digest(self.owner, job.id))
            return None
        outdated = job.status == "completed" and job.spec.metadata != self._metadata
        if job.planned and not outdated:
            return job
        self._starts_over |= outdated
        if job.has_undelivered_answers:
            say(f"job {job.id} had other settings; it is kept, as it was never written out")
        elif not (outdated and self._pilot):
            self.store.delete(job.id)
        return None

    def _reopen(self, job: Job) -> Job:
        # It is this command that must find it finished. Format 1 has no series.
        series = self._series_name if job.spec.series is None else job.spec.series
        if (job.spec.metadata, job.spec.series) != (self._metadata, series):
            job = self.store.respecify(job.id, metadata=self._metadata, series=series)
        if job.status == "cancelling":  # no coordinator was there to end it
            epoch = self.store.next_epoch(self.owner)
            with closing(self.store.claim(job.id, self.owner, epoch)) as claim:
                job = claim.finish()
        if job.status in ("cancelled", "failed"):
            return self.store.retry(job.id, self.config)
        return job

    def submit(self, job: Job | None) -> Job:
        """Makes the job if there is none, and has its input read."""
        if job is None:
            spec = JobSpec.of(
                self.config,
                self.owner,
                self._fingerprint,
                metadata=self._metadata,
                series=self._series_name,
                pilot=self._pilot,
                input_name=self._input_name,
            )
            if (pooling := load_spec(self.config).pooling) and pooling.task == "embed":
                spec = replace(spec, page_bytes=VECTOR_PAGE_BYTES)
            shunned = self._series.with_answers() if self._starts_over else []
            job = self.store.create(spec, self._unchanged_chunks(), shun=shunned)
            if self._replaced:
                self.store.adopt_images(job.id, *self._replaced, self.config)
        if not job.planned:
            job = self.store.intake(job.id, self.config)
        if job.status == "failed" and not job.planned:
            self.store.delete(job.id)
            raise UsageError(job.error)
        return job

    def _unchanged_chunks(self) -> Iterator[bytes]:
        yield from read_chunks(self._rows)
        if _version(self._rows) != self._seen:
            raise UsageError(f"{self._rows} changed while the cluster started; run it again")


def _version(path: Path) -> tuple[int, int, int]:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _owner(config: Config, output: str, model: str, content: str) -> str:
    key = resume_key(content, model, config) + (sparse_settings(config) or "")
    return "run-" + _digest(key, output, *map(_plugin_source, config.plugin))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:16]


def _plugin_source(plugin: str) -> bytes:
    """A changed plugin is a changed model. It is found without importing it, and torch with it."""
    folders, origin = sys.path, None
    for name in plugin.partition(":")[0].split("."):
        spec = PathFinder.find_spec(name, folders)
        if spec is None:
            return b""  # the worker says so, or an import hook provides it
        folders, origin = list(spec.submodule_search_locations or []), spec.origin
    return Path(origin).read_bytes() if origin and Path(origin).is_file() else b""
