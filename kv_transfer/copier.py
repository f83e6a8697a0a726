"""Block copies that stay out of the model's way: on a GPU they run on a stream of their own."""

import asyncio
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch

from model_runtime.cache.pool import KvPool


def pair_up(source_blocks: Sequence[int], target_blocks: Sequence[int]) -> torch.Tensor:
    """The `pairs` of a gather. NumPy reads a list several times faster than torch does."""
    return torch.from_numpy(np.array((source_blocks, target_blocks), np.int64).T.copy())


def gather(source: torch.Tensor, target: torch.Tensor, pairs: torch.Tensor) -> None:
    """Copies block `s` of `source` to block `t` of `target` for each row (s, t) of int64 `pairs`.

    Both are pools, or slices of pools with as many heads. It is the reference for the kernel in
    `gather_kernel`. It assigns through NumPy views, which is a plain memcpy on this thread, where
    `copy_` would wake a second team of OpenMP threads beside the model's.
    """
    sources, targets = as_bytes(source), as_bytes(target)
    for source_block, target_block in pairs.tolist():
        targets[:, :, target_block] = sources[:, :, source_block]


def as_bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(torch.uint8).numpy()


def block_bytes(pool: KvPool, heads: range) -> int:
    return math.prod(shape_like(pool, 1, len(heads))) * pool.data.itemsize


def shape_like(pool: KvPool, blocks: int, heads: int) -> tuple[int, ...]:
    layers, halves, _, _, block_size, head_size = pool.data.shape
    return (layers, halves, blocks, heads, block_size, head_size)


class Copier:
    """Copies for a pool on the CPU, where each is over when it returns."""

    def enter_thread(self) -> None:
        """Prepares the calling thread for the other methods, except `mark`, which needs none."""

    def mark(self) -> torch.Event | None:
        """The point that the model's queued work has reached, for `write` to come after."""
        return None

    def pack(self, source: torch.Tensor, blocks: list[int]) -> memoryview:
        """The bytes of `source[:, :, blocks]`, in host memory."""
        packed = source.new_empty((*source.shape[:2], len(blocks), *source.shape[3:]))
        gather(source, packed, pair_up(blocks, range(len(blocks))))
        return as_bytes(packed).reshape(-1).data

    async def write(
        self,
        source: torch.Tensor,
        target: torch.Tensor,
        pairs: torch.Tensor,
        after: Iterable[torch.Event],
    ) -> None:
        """Gathers from host or device memory. It ends, even if cancelled, only once that has."""
        gather(source, target, pairs)

    def close(self) -> None:
        """Ends the copier's helper thread, if it has one."""


class CudaCopier(Copier):
    def __init__(self, pool: KvPool) -> None:
        from kv_transfer import gather_kernel  # Triton is installed only on Linux

        self._kernel = gather_kernel.gather
        self._device = pool.data.device
        self._stream = torch.cuda.Stream(self._device, priority=-1)
        self._waiter = ThreadPoolExecutor(1, "kv-wait", initializer=self.enter_thread)
        with self._on_stream() as finished:  # compiles the kernel now, and not during a job
            scratch = pool.data.new_empty((1, 2, 2, 1, *pool.data.shape[4:]))
            self._gather(scratch, scratch, pair_up([0], [1]))
        finished.synchronize()

    def enter_thread(self) -> None:
        torch.cuda.set_device(self._device)  # or the thread would open a context on GPU 0

    def mark(self) -> torch.Event | None:
        event: torch.Event = torch.cuda.default_stream(self._device).record_event()
        return event

    def pack(self, source: torch.Tensor, blocks: list[int]) -> memoryview:
        shape = (*source.shape[:2], len(blocks), *source.shape[3:])
        # torch caches pinned memory, and takes this back when ZeroMQ lets go of the array.
        pinned = torch.empty(shape, dtype=source.dtype, pin_memory=True)
        with self._on_stream() as finished:
            packed = source.new_empty(shape)
            self._gather(source, packed, pair_up(blocks, range(len(blocks))))
            pinned.copy_(packed, non_blocking=True)
        finished.synchronize()
        return as_bytes(pinned).reshape(-1).data

    async def write(
        self,
        source: torch.Tensor,
        target: torch.Tensor,
        pairs: torch.Tensor,
        after: Iterable[torch.Event],
    ) -> None:
        with self._on_stream() as finished:
            if not source.is_cuda:
                pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
                np.copyto(as_bytes(pinned), as_bytes(source))
                source = pinned.to(self._device, non_blocking=True)
            for event in after:
                self._stream.wait_event(event)
            self._gather(source, target, pairs)
        try:
            await asyncio.wrap_future(self._waiter.submit(finished.synchronize))
        except BaseException:
            finished.synchronize()
            raise

    def close(self) -> None:
        self._waiter.shutdown()

    def _gather(self, source: torch.Tensor, target: torch.Tensor, pairs: torch.Tensor) -> None:
        self._kernel(source, target, pairs.pin_memory().to(self._device, non_blocking=True))

    @contextmanager
    def _on_stream(self) -> Iterator[torch.cuda.Event]:
        """Queues work on the side stream. The event marks its end, and sleeps when waited for."""
        finished = torch.cuda.Event(blocking=True)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield finished
            finished.record(self._stream)


def make_copier(pool: KvPool) -> Copier:
    return CudaCopier(pool) if pool.data.is_cuda else Copier()
