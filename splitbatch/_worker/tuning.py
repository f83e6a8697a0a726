"""What a rank's process needs of OpenMP and of the interpreter."""

import gc
import logging
import os
import sys

import torch
from msgspec.structs import replace

from protocol.config import Placement

log = logging.getLogger(__name__)


def within_openmp_limits(placement: Placement) -> Placement:
    """oneDNN splits a product among the threads that were asked for. The share of one that OpenMP
    withholds is never computed, and nothing reports it."""
    threads = placement.threads or torch.get_num_threads()
    if threads > 1 and os.environ.get("OMP_DYNAMIC", "").strip().lower() in ("true", "1"):
        log.warning("each rank uses one CPU thread, since OMP_DYNAMIC may withhold the others")
        return replace(placement, threads=1)
    limit = os.environ.get("OMP_THREAD_LIMIT", "").strip()
    if limit.isdecimal() and 0 < int(limit) < threads:
        return replace(placement, threads=int(limit))
    return placement


def keep_few_cpu_kernels() -> None:
    """For steps that seldom have the same size. Call it before the first product.

    oneDNN and torch each keep a kernel for the last 1,024 shapes, in up to a gigabyte.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "32")


def avoid_pauses() -> None:
    """For every rank, once it has loaded. A full collection over torch's objects, or another
    thread's long turn, would stall its step, and with it the whole group's."""
    gc.freeze()
    gc.set_threshold(50_000)
    sys.setswitchinterval(0.001)
