"""Keeps a CPU rank's threads to the cores that other processes leave free.

OpenMP's threads spin between operations. On a free core that pays: waking one can take longer than
the operation. On a shared core, a spinning thread keeps the one that it waits for from running.
"""

import logging
import os
import time
from typing import NamedTuple

import psutil
import torch

log = logging.getLogger(__name__)

_PERIOD = 0.5  # seconds; the system counts a core's time in hundredths


class _Reading(NamedTuple):
    time: float
    cores: int  # that this process may use
    taken: float  # seconds for which other processes have run on them


def _read() -> _Reading:
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        cores = [core for number, core in enumerate(cores) if number in allowed] or cores
    busy = sum(core.user + core.nice + core.system for core in cores)
    return _Reading(time.monotonic(), len(cores), busy - time.process_time())


class CpuThreads:
    def __init__(self) -> None:
        """The present number of threads is the most that it will use."""
        self._most, self._last = torch.get_num_threads(), _read()

    def adjust(self) -> None:
        """Call it between steps, from the thread that runs them."""
        if self._most == 1 or time.monotonic() < self._last.time + _PERIOD:
            return
        before, now = self._last, _read()
        self._last = now
        free = now.cores - (now.taken - before.taken) / (now.time - before.time)
        # A busy process that shares a core with one of the threads takes only half of it.
        threads = min(max(int(free + 0.3), 1), self._most)
        if threads != torch.get_num_threads():
            log.debug("%.1f cores are free: using %d threads", free, threads)
            torch.set_num_threads(threads)
