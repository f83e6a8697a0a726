"""Source groups in other processes, and a puller in this one."""

import multiprocessing
import os
import queue
import time

import psutil
import pytest
import torch

from kv_transfer.puller import KvPuller
from kv_transfer.server import KvServer
from model_runtime.cache.pool import single_pool
from protocol.messages import Identity, KvSource
from tests.kv_transfer.host_driver import HostDriver

IDENTITY = Identity(model="tiny", dtype="float16", block_layout="2 layers")
DEADLINE = 60


def make_pool(heads, device="cpu", **shape):
    shape = {"layers": 2, "blocks": 48, "block_size": 16, "head_size": 24} | shape
    return single_pool(heads=heads, dtype=torch.float16, device=torch.device(device), **shape)


def contents(pool, blocks):
    """What a source has in these blocks: noise that depends on block and head, not on the rank."""
    layers, halves, _, _, *tile = pool.data.shape

    def noise(block, head):
        generator = torch.Generator().manual_seed(1000 * block + head)
        return torch.randint(1, 2048, (layers, halves, *tile), generator=generator).half()

    by_block = [torch.stack([noise(block, head) for head in pool.heads], 2) for block in blocks]
    return torch.stack(by_block, 2)


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


class Ranks:
    """The ranks of one source group. It lives in the other process."""

    def __init__(self):
        self.servers, self.pools = [], []
        self.patch = pytest.MonkeyPatch()

    def start(self, config, identity, heads, device, shared_folder, shape):
        self.stop()
        self.pools = [make_pool(each, device, **shape) for each in heads]
        if shared_folder:
            driver = HostDriver(shared_folder)
            driver.install(self.patch)
            for pool in self.pools:
                driver.adopt(pool)
        self.servers = [KvServer(config, identity, [pool]) for pool in self.pools]
        return tuple(server.address for server in self.servers)

    def hold(self, tickets):
        blocks = sorted({block for blocks in tickets.values() for block in blocks})
        for server, pool in zip(self.servers, self.pools, strict=True):
            pool.data[:, :, blocks] = contents(pool, blocks).to(pool.data.device)
            pool.data[0, 0, 0].cpu()  # waits for the GPU
            for ticket, held in tickets.items():
                server.hold(ticket, [held])

    def drop_when_located(self, ticket):
        """Frees and overwrites the blocks at the worst moment: just after a pull has found them."""
        server, pool = self.servers[-1], self.pools[-1]
        locate = server._locate

        def locate_and_drop(span, number):
            blocks = locate(span, number)
            if span.ticket == ticket and blocks:
                server.drop(ticket)
                pool.data[:, :, blocks] = -1
            return blocks

        self.patch.setattr(server, "_locate", locate_and_drop)

    def set_variable(self, name, value):
        """For the rest of this process's life."""
        os.environ[name] = value

    def stop(self):
        for server in self.servers:
            server.close()
        self.servers, self.pools = [], []
        self.patch.undo()


def _obey(pipe):
    torch.set_num_threads(1)
    ranks = Ranks()
    while True:
        name, arguments = pipe.recv()
        pipe.send(getattr(ranks, name)(*arguments))


class SourceProcess:
    def __init__(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "triton"])  # imported once for all
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_obey, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def call(self, name, *arguments):
        self._pipe.send((name, arguments))
        assert self._pipe.poll(DEADLINE)
        return self._pipe.recv()

    def serve(self, config, heads, device="cpu", shared_folder=None, identity=IDENTITY, **shape):
        addresses = self.call("start", config, identity, heads, device, shared_folder, shape)
        return KvSource("prefill-0", addresses)

    def hold(self, tickets):
        self.call("hold", tickets)

    def pause(self):
        process = psutil.Process(self.pid)
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)

    def resume(self):
        psutil.Process(self.pid).resume()

    def kill(self):
        self._process.kill()
        self._process.join()


class Receiver:
    """A puller and its pool."""

    def __init__(self, config, pool, identity=IDENTITY):
        self.pool = pool
        self._ended = queue.SimpleQueue()
        self.puller = KvPuller(config, identity, [pool], self._done)

    def _done(self, batch):
        for pulled in batch:
            self._ended.put(pulled)

    def wait(self, count):
        """The next `count` outcomes, by attempt."""
        ended = [self._ended.get(timeout=DEADLINE) for _ in range(count)]
        assert len({pulled.attempt for pulled in ended}) == count
        return {pulled.attempt: pulled for pulled in ended}

    def pull(self, *pulls):
        self.puller.start(list(pulls))
        ended = self.wait(len(pulls))
        return [ended[pull.attempt] for pull in pulls]

    def assert_has(self, origins):
        """Each local block equals the source block that it is mapped to, and the rest are zeros."""
        if origins:
            found = self.pool.data[:, :, list(origins)].cpu()
            assert torch.equal(found, contents(self.pool, origins.values()))
        written = self.pool.data.amax((0, 1, 3, 4, 5)).nonzero().flatten().tolist()
        assert written == sorted(origins)

    def close(self):
        self.puller.close()
        assert self._ended.empty(), "a pull ended twice"
