"""The cluster as the user sees it."""

from coordinator.cluster import Cluster
from coordinator.group import Group
from jobs.progress import WorkerStatus


def worker_statuses(cluster: Cluster) -> list[WorkerStatus]:
    """With no prefill pool to feed it, a flexible group is doing both stages, and says so."""
    fed = any(not group.keeps for group in cluster.groups.values())
    groups = [*cluster.groups.values(), *cluster.dead.values()]
    return [_status(group, fed) for group in sorted(groups, key=lambda group: group.id)]


def _status(group: Group, fed: bool) -> WorkerStatus:
    dead = group.farewell is not None
    return WorkerStatus(
        id=group.id,
        role="both" if group.flexible and not fed else group.pool,
        state="dead" if dead else "draining" if group.draining else "ready",
        tp=len(group.hello.pids),
        pids=group.hello.pids,
        kv_blocks_total=group.hello.pages,
        kv_blocks_in_use=0 if dead else group.load.pages_in_use,
        notes=group.hello.notes,
        max_len=group.hello.max_len,
        prefill_tokens=group.load.prefill_tokens,
        generated_tokens=group.load.generated_tokens,
    )


def shortage(cluster: Cluster) -> str | None:
    """Why no row can start, if none can."""
    hellos = (group.hello for group in cluster.groups.values() if not group.draining)
    roles = {hello.role if hello.generates else "both" for hello in hellos}
    if not roles:
        return "waiting for workers"
    if roles == {"prefill"}:
        return "waiting for a decode worker"
    return "waiting for a prefill worker" if roles == {"decode"} else None
