"""An `LLM`'s cluster, its jobs, and what they leave in the home folder."""

import os
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from jobs.progress import JobProgress
from jobs.records import Job, JobSpec, NotFound, StoreError
from jobs.store import JobStore
from model_specs.checkpoint.files import find_model, tokenizer_folder
from model_specs.checkpoint.fingerprint import fingerprint
from model_specs.checkpoint.generation import sampling_defaults
from model_specs.load import load_spec
from protocol.config import Config
from protocol.errors import UsageError
from splitbatch._cli.terminal import say
from splitbatch._cli.views import describe_cluster
from splitbatch._launch import preflight
from splitbatch._launch.cluster import LaunchedCluster, launch
from splitbatch._launch.home import Home
from splitbatch._launch.pinning import pin_commits
from splitbatch._launch.settings import closest, load_config
from splitbatch._launch.supervisor import LaunchError
from splitbatch._llm.host.call import Call, UnknownArgument
from splitbatch._llm.messages import Progress, Started
from splitbatch.client import Client
from tokenization.tokenizer import Tokenizer

_POLL_SECONDS = 0.005
_REPORT_SECONDS = 0.25
_KEPT_LOGS = 5  # of clusters that have ended, since an error may point to one


@contextmanager
def open_session(settings: dict[str, Any]) -> Iterator["Session"]:
    config = _config(settings)
    # vLLM takes the model's sampling defaults unless it is told not to, and `run` the other way.
    as_in_vllm = _config(settings, Config(generation_config="model")).generation_config
    config, placements = preflight.plan_groups(pin_commits(config))
    home, owner = Home(config.home), f"llm-{secrets.token_hex(8)}"
    store = JobStore(home.path)
    with home.lock(owner):
        _tidy(home, store)
        say(describe_cluster(config, placements))
        try:
            with launch(replace(config, port=0), placements, owner) as cluster:
                yield Session(config, cluster, store, owner, as_in_vllm)
        finally:
            _delete_jobs(store, owner)


def _config(settings: dict[str, Any], base: Config | None = None) -> Config:
    settings = settings.copy()
    file = settings.pop("config", None) or os.environ.get("SPLITBATCH_CONFIG")
    if unknown := sorted(settings.keys() - Config.__struct_fields__):
        meant = closest(unknown[0], Config.__struct_fields__)
        hint = f"; did you mean {meant}?" if meant else ""
        raise UnknownArgument(f"LLM has no setting {unknown[0]}{hint}")
    return load_config(Path(file) if file else None, os.environ, settings, base)


def _tidy(home: Home, store: JobStore) -> None:
    """Removes the jobs of hosts that were killed, which nobody can ask for again, and old logs."""
    for age, owner in enumerate(home.runs("llm")):
        with home.lock(owner) as ended:
            if ended:
                _delete_jobs(store, owner)
                if age >= _KEPT_LOGS:
                    home.forget(owner)


def _delete_jobs(store: JobStore, owner: str) -> None:
    with suppress(StoreError):
        for job_id in store.owned_by(owner):
            with suppress(NotFound):
                store.delete(job_id)


class Session:
    """Calls use it from their own threads."""

    def __init__(
        self,
        config: Config,
        cluster: LaunchedCluster,
        store: JobStore,
        owner: str,
        generation_config: Literal["ignore", "model"],
    ) -> None:
        """`generation_config` is for calls without `SamplingParams`."""
        self.config, self.store = config, store
        self._cluster, self._generation_config = cluster, generation_config
        self._failure: Exception | None = None
        self._tasks = load_spec(config).tasks
        self._spec = JobSpec.of(config, owner, fingerprint(config))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(find_model(self.config), self.config.reply_format)

    def require(self, task: str) -> None:
        if task not in self._tasks:
            raise UsageError(f"the model cannot {task}; it can {' and '.join(self._tasks)}")

    def max_len(self) -> int:
        """The longest sequence that the model and every group allow."""
        pools = [worker.max_len for worker in self._cluster.progress.workers() if worker.max_len]
        return min([load_spec(self.config).context, *pools])

    def describe(self) -> Started:
        files, defaults = find_model(self.config), {}
        try:
            config = replace(self.config, generation_config=self._generation_config)
            defaults = sampling_defaults(config)
        except UsageError as error:
            say(f"warning: {error}; its sampling defaults are not used")
        folders = files.base.folder, tokenizer_folder(files.folders)
        return Started(str(folders[0].absolute()), str(folders[1].absolute()), defaults)

    def examine(self) -> Exception | None:
        """Why the cluster cannot go on, if it cannot. Running calls then fail with the same."""
        try:
            self._cluster.check()
            if not self._cluster.can_finish_rows():
                raise LaunchError("a stage has no worker left, since all have drained")
        except (LaunchError, UsageError) as error:
            self._failure = LaunchError(f"the cluster has stopped, so make a new LLM: {error}")
        return self._failure

    def apply(self, call: Call, name: str, pool: Literal["prefill", "decode"] | None) -> None:
        with Client(self._cluster.url, self.config.api_key, self.config.home) as client:
            for answer in client.apply(name, pool):
                call.send(answer)

    @contextmanager
    def job(self, call: Call, name: str, content: Iterable[bytes], seed: int) -> Iterator[Job]:
        """Yields the job of these rows when it is complete. It is deleted in any case."""
        job = self.store.create(replace(self._spec, input_name=name), content, seed)
        try:
            job = self.store.intake(job.id, self.config)
            if not job.planned:
                raise UsageError(job.error)
            self._cluster.progress.announce(job.id)
            yield self._follow(call, job)
        except NotFound:
            raise self._failure or LaunchError(f"job {job.id} was deleted") from None
        finally:
            with suppress(NotFound):
                self.store.delete(job.id)
            self._cluster.progress.announce(job.id)

    def _follow(self, call: Call, job: Job) -> Job:
        report_at = 0.0
        with closing(self.store.watch(job.id)) as states:
            while not job.finished:
                call.wait(_POLL_SECONDS)
                if self._failure:
                    raise self._failure
                job = next(states)
                if job.finished or time.monotonic() >= report_at:
                    report_at = time.monotonic() + _REPORT_SECONDS
                    live = self._cluster.progress.job(job.id) or JobProgress()
                    left = job.totals.rows - job.totals.done
                    call.report(Progress(left, live.tokens_per_second, live.note))
        if job.status != "completed":
            cause = f"failed: {job.error}" if job.error else "was cancelled"
            raise LaunchError(f"job {job.id} {cause}")
        return job
