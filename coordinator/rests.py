"""Keeps a job whose rows crash workers to a small share of the cluster's time.

The job is charged for its trials and for the restarts that it causes. It then rests in proportion,
but only while some other job has work.
"""

from collections.abc import Collection

from coordinator.cluster import DEAD_SHOWN_SECONDS, Cluster
from coordinator.job import OpenJob
from coordinator.tasks import QUEUED

SHARE = 0.25


class Rests:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._trial: tuple[OpenJob, float] | None = None  # whose it is, and when it began
        self._restarts: dict[OpenJob, float] = {}  # since when each has been charged

    def trial_began(self, job: OpenJob) -> None:
        self._trial = job, self._cluster.now

    def trial_ended(self) -> None:
        if self._trial and self._trial[0].crashes:
            self._charge(*self._trial)
        self._trial = None

    def crashed(self, job: OpenJob) -> None:
        """What this costs is known only when a group joins, so until then the job rests."""
        since = self._cluster.now
        if self._trial and self._trial[0] is job:
            since, self._trial = self._trial[1], None
        job.crashes += 1
        job.rests_until = self._cluster.now + DEAD_SHOWN_SECONDS
        self._restarts.setdefault(job, since)

    def hand_over(self, job: OpenJob, successor: OpenJob) -> None:
        successor.crashes, successor.rests_until = job.crashes, job.rests_until
        if job in self._restarts:
            self._restarts[successor] = self._restarts.pop(job)

    def group_joined(self) -> None:
        for job, since in self._restarts.items():
            self._charge(job, since)
        self._restarts.clear()

    def resting(self, jobs: Collection[OpenJob]) -> Collection[OpenJob]:
        """The jobs of which no task may start now."""
        tired = {job for job in jobs if job.rests_until > self._cluster.now}
        if tired and any(job.counts[QUEUED] or job.running for job in jobs if job not in tired):
            return tired
        return ()

    def _charge(self, job: OpenJob, since: float) -> None:
        """It took one group of each stage, which of a large cluster is less than its share."""
        groups, now = self._cluster.groups.values(), self._cluster.now
        fewest = min(sum(group.prefills for group in groups), sum(group.keeps for group in groups))
        cost = (now - since) / max(fewest, 1)
        job.rests_until = since + cost / SHARE
