"""Pools of several groups of layers and of state, all in one memory, between unequal TP sizes."""

import queue
from contextlib import ExitStack, closing

import pytest
import torch

from kv_transfer.puller import KvPuller, Pull
from kv_transfer.server import KvServer
from model_runtime.cache.pool import PoolShapes, memory_of
from model_specs.sizes.cache_layout import LayerGroup, StateGroup
from model_specs.spec import DeltaNetSpec
from protocol.config import Config
from protocol.messages import KvSource
from tests.kv_transfer.host_driver import HostDriver
from tests.kv_transfer.peers import DEADLINE, IDENTITY, contents
from tests.kv_transfer.test_transports import every_way

GROUPS = [LayerGroup((5,), 8, 2, 32, None), LayerGroup((0, 1, 2, 3, 4), 8, 4, 16, 20)]
STATE = StateGroup(
    2, DeltaNetSpec(heads=6, key_heads=2, key_size=16, value_size=16, conv_size=4), 6656
)
# Pages, for each pool. The last block in each is used.
HELD, SKIPPED, TARGETS = [[1, 0, 2], [7, 4], [5, 3]], [1, 0, 0], [[2, 1], [3, 5], [0, 7]]


@pytest.mark.parametrize(
    ("transport", "device"),
    [pytest.param(*x.values[0], id=x.id, marks=x.marks) for x in every_way if x.id != "cuda-ipc"],
)
@pytest.mark.parametrize(
    ("source_tp", "target_tp", "with_state"), [(3, 2, True), (1, 4, True), (3, 2, False)]
)
def test_each_rank_gets_its_heads_of_each_group(
    monkeypatch, tmp_path, transport, device, source_tp, target_tp, with_state
):
    """A process cannot map its own GPU memory, so the stages' tests cover CUDA IPC itself."""
    config, driver = Config(kv_transport=transport), HostDriver(tmp_path)
    if transport == "nixl":
        pytest.importorskip("nixl")

    def pools(tp, rank):
        shapes = PoolShapes(GROUPS, 16, torch.float16, tp, rank, STATE if with_state else None)
        return shapes.allocate(8, torch.device(device))

    def blocks_in(pools, pages):
        pairs = zip(pools, pages, strict=False)
        return [[(page + 1) * pool.blocks // 8 - 1 for page in each] for pool, each in pairs]

    def expected(pool, pages):
        noise = contents(pool, pages)
        return (noise % 255 + 1).byte() if pool.data.dtype == torch.uint8 else noise

    with ExitStack() as stack:
        addresses = []
        for theirs in (pools(source_tp, rank) for rank in range(source_tp)):
            held = blocks_in(theirs, HELD)
            for pool, blocks, pages in zip(theirs, held, HELD, strict=False):
                pool.data[:, :, blocks] = expected(pool, pages).to(device)
            if transport == "cuda-ipc":
                driver.install(monkeypatch)
                driver.adopt(*theirs)
            server = stack.enter_context(closing(KvServer(config, IDENTITY, theirs)))
            server.hold(b"a", held)
            addresses.append(server.address)
        source = KvSource("a", tuple(addresses))
        for ours in (pools(target_tp, rank) for rank in range(target_tp)):
            ended, wanted = (
                queue.SimpleQueue(),
                list(zip(SKIPPED, blocks_in(ours, TARGETS), strict=False)),
            )
            with closing(KvPuller(config, IDENTITY, ours, ended.put)) as puller:
                puller.start([Pull(1, source, b"a", wanted)])
                [pulled] = ended.get(timeout=DEADLINE)
            assert pulled.error is None
            for pool, pages, (skipped, targets) in zip(ours, HELD, wanted, strict=False):
                assert torch.equal(pool.data[:, :, targets].cpu(), expected(pool, pages[skipped:]))
            written = memory_of(ours).view(torch.int16).count_nonzero()
            assert pulled.kv_bytes == 2 * written
        assert not driver.mapped
