"""The cores and memory that this process may use, which in a container are not the machine's."""

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

# A container sees its own control group here. Version 2's files lie in the folder itself, and
# version 1's in a folder for each controller. "No limit" is `max`, -1 or an enormous number.
_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")  # lines of `number:controllers:/group`


def count_cores() -> int:
    """A quota is rounded down: threads that overdraw it are all stopped until its next period."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    match _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            cores = min(cores or 1, quota // period)
    return cores or 1


def memory_bytes() -> int:
    """Slurm and systemd set their limits on a nested group, or on one of its parents."""
    limits = _numbers(
        *(f"{group}/memory.max" for group in _groups("")),
        *(f"memory/{group}/memory.limit_in_bytes" for group in _groups("memory")),
    )
    return min([int(psutil.virtual_memory().total), *limits])


def allocatable_bytes() -> int:
    """What `ulimit -v` and `ulimit -d` leave this process. They count untouched pages too."""
    left, taken = sys.maxsize, psutil.Process().memory_info()
    for kind, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left = min(left, limit - getattr(taken, field))
    return left


def _groups(controller: str) -> list[Path]:
    """This process's group and its parents, relative to the root. Version 2 names no controller."""
    own = Path()
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(group.lstrip("/"))
    return [own, *own.parents]


def _numbers(*names: str) -> list[int]:
    """The unsigned numbers in those of the control group's files that can be read."""
    words: list[str] = []
    for name in names:
        with suppress(OSError):
            words += (_CGROUP / name).read_text().split()
    return [int(word) for word in words if word.isdecimal()]
