"""Which earlier runs stay in the home folder. One with answers that nobody has is always kept."""

import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from jobs.records import Job, NotFound, StoreError
from jobs.store import JobStore
from splitbatch._launch.home import Home

KEPT_COMPLETED_RUNS = 5  # at any age; and at most so many of one series, apart from pilots
KEPT_OTHER_RUNS = 20
KEPT_FOR_REUSE_SECONDS = 7 * 24 * 3600


def remove_old_runs(home: Home, store: JobStore, owner: str, series: str) -> None:
    """Makes room for the run of this `owner` and `series`."""
    runs: dict[str, list[Job]] = {other: [] for other in home.runs()}  # the latest first
    for job in store.jobs():
        runs.setdefault(job.spec.owner, []).append(job)
    spare = {
        other: jobs
        for other, jobs in runs.items()
        if other.startswith("run-")
        and other != owner
        and not any(job.has_undelivered_answers for job in jobs)
    }
    answered = {other: jobs for other, jobs in spare.items() if any(map(_has_answers, jobs))}
    unanswered = [other for other in spare if spare[other] and other not in answered]
    unstarted = [other for other in spare if not spare[other]]  # only their logs are left
    old = [*_not_for_reuse(home, store, answered, series)]
    for other in old + unanswered[KEPT_OTHER_RUNS:] + unstarted[KEPT_OTHER_RUNS:]:
        with home.lock(other) as idle, suppress(NotFound, StoreError):
            # It may have gone on, and stopped again, since the jobs were listed.
            if idle and all(store.job(job.id) == job for job in spare[other]):
                home.forget(other)
                for job in spare[other]:
                    store.delete(job.id)


def _has_answers(job: Job) -> bool:
    return job.status == "completed" or job.totals.completed > 0


def _not_for_reuse(
    home: Home, store: JobStore, runs: dict[str, list[Job]], series: str
) -> Iterator[str]:
    """What is kept only in case it is wanted again never takes more of the disk than is free."""
    used, since = home.runs(), time.time() - KEPT_FOR_REUSE_SECONDS
    room = shutil.disk_usage(home.path).free
    versions: Counter[str | None] = Counter([series])
    for rank, (owner, jobs) in enumerate(runs.items(), 2):  # the first is the one that starts
        spec, size = jobs[0].spec, sum(store.size(job.id) for job in jobs)
        versions[spec.series] += not spec.pilot
        superseded = not spec.pilot and versions[spec.series] > KEPT_COMPLETED_RUNS
        wanted = spec.series == series or (used.get(owner, 0) > since and size < room)
        if rank <= KEPT_COMPLETED_RUNS:
            continue
        if spec.series and wanted and not superseded:
            room -= size
        else:
            yield owner
