"""Threads and the KV pool fit a container's limits, here as files in the kernel's formats."""

import os
import resource
import runpy
from types import SimpleNamespace

import psutil
import pytest
import torch

from model_runtime.cache.memory import pool_pages
from model_runtime.cache.pool import PoolShapes
from model_specs.sizes.cache_layout import LayerGroup
from protocol import host
from protocol.config import Config, Placement
from protocol.errors import UsageError
from splitbatch._launch.preflight import plan_cluster
from tokenization import grammars

GIB = 1 << 30


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Writes the control group's files, on a machine of 16 cores and 64 GiB."""
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "450000 100000"}, 4),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "3200000 100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
        ({"cpu/cpu.cfs_quota_us": 150000, "cpu/cpu.cfs_period_us": 50000}, 3),
    ],
)
def test_threads_fit_the_cpu_quota(limit, tiny_model, files, threads):
    limit(files)
    _, [placement] = plan_cluster(Config(model=str(tiny_model), device="cpu"))
    assert placement.threads == threads


@pytest.mark.parametrize(("quota", "threads"), [("max", 12), (400000, 3), (50000, 1)])
def test_grammar_threads_fit_the_cpu_quota(limit, quota, threads):
    limit({"cpu.max": f"{quota} 100000"})
    assert runpy.run_path(grammars.__file__)["_THREADS"] == threads


def pool_mebibytes(**settings):
    placement = Placement(group="g", role="both", devices=("cpu",))
    shapes = PoolShapes([LayerGroup(tuple(range(8)), 8, 8, 128, None)], 32, torch.bfloat16, 1, 0)
    return pool_pages(Config(**settings), placement, torch.device("cpu"), shapes, 0)


@pytest.mark.parametrize(
    ("files", "mebibytes"),
    [
        ({}, 4096),
        ({"memory.max": "max"}, 4096),
        ({"memory.max": 2 * GIB}, 512),
        ({"memory/memory.limit_in_bytes": 9223372036854771712}, 4096),
        ({"memory/memory.limit_in_bytes": GIB}, 256),
        ({"memberships": "0::/job/step", "job/memory.max": GIB, "job/step/memory.max": "max"}, 256),
        ({"memberships": "0::/job", "other/memory.max": GIB}, 4096),
        ({"memberships": "4:memory:/job\n0::/", "memory/job/memory.limit_in_bytes": GIB}, 256),
    ],
)
def test_the_default_pool_fits_the_memory_limit(limit, files, mebibytes):
    limit(files)
    assert pool_mebibytes() == mebibytes


def test_a_pool_beyond_the_memory_limit_is_refused(limit):
    tokens = 2048 * Config().kv_block_size
    assert pool_mebibytes(kv_cache_tokens=tokens) == 2048
    limit({"memory.max": GIB})
    with pytest.raises(UsageError, match="does not fit on cpu"):
        pool_mebibytes(kv_cache_tokens=tokens)


@pytest.mark.parametrize(
    ("kind", "field"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")]
)
def test_the_pool_fits_what_a_ulimit_leaves(limit, kind, field):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), field) + GIB, before[1]))
    try:
        assert pool_mebibytes() == pytest.approx(256, abs=32)
        with pytest.raises(UsageError, match="does not fit on cpu"):
            pool_mebibytes(kv_cache_tokens=2048 * Config().kv_block_size)
    finally:
        resource.setrlimit(kind, before)
