"""CUDA graphs for steps that only decode, where launching kernels would take most of the time."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from model_runtime.cache.pool import KvPool
from model_runtime.kernels.operands import FP8
from model_runtime.step.batch import Batch
from model_runtime.step.capture import Capture, side_stream
from model_runtime.step.inputs import Inputs, Launch, PackedBatch, context_splits

# The sizes between 192 and 512 that are left out fit cuBLAS's tiles so badly that the next one
# here is as fast, or faster.
GRAPH_SIZES = [1, 2, 4, 8, 16, 32, 48, *range(64, 193, 32), 256, 320, 384, *range(512, 1025, 64)]
GRAPH_SIZES += range(1152, 2049, 128)
_BUFFER_INTS = 1 << 20
# From this size on there is a second graph, which reads shared prefixes once. It launches one more
# kernel in each layer, so it must spare attention some tokens.
_LEAST_TILED, _WORTH_TILES = 16, 8192
# In FP8, where a program is only a warp or two, uneven rows all wait for the longest. So they are
# split further: always in a job's last rows, and up to _MOST_UNEVEN in a third graph, for batches
# whose longest row is over _LONG and twice the mean.
_TAIL_ROWS, _MOST_UNEVEN, _LONG = 96, 192, 1024
_TAIL_SPLITS, _UNEVEN_SPLITS = 4, 8

Kind = Literal["plain", "tiled", "uneven"]


def _kinds(rows: int, pool: KvPool) -> list[Kind]:
    kinds: list[Kind] = ["tiled", "plain"] if rows >= _LEAST_TILED else ["plain"]
    if pool.data.dtype == FP8 and _TAIL_ROWS < rows <= _MOST_UNEVEN:
        kinds.append("uneven")
    return kinds


def _splits(rows: int, kind: Kind, pool: KvPool) -> int:
    """A graph cannot know its contexts, and takes them to be equally long."""
    longest, factor = pool.window or 1 << 20, 1
    if kind == "uneven" and not pool.window:
        factor = _UNEVEN_SPLITS
    elif rows <= _TAIL_ROWS and pool.data.dtype == FP8:
        factor = _TAIL_SPLITS
    return context_splits(longest, rows * longest // factor, len(pool.heads))


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[Inputs], Tensor],
        pools: Sequence[KvPool],
        most_rows: int,
        capture: Capture,
    ) -> None:
        self._pools = pools
        self._buffer = torch.zeros(_BUFFER_INTS, dtype=torch.int32, device=pools[0].data.device)
        self._sizes = GRAPH_SIZES[: bisect_left(GRAPH_SIZES, most_rows) + 1]
        self._graphs: dict[tuple[int, Kind], tuple[torch.cuda.CUDAGraph, Inputs, Tensor]] = {}
        memory = torch.cuda.graph_pool_handle()
        with side_stream():
            # The largest first: the others reuse its memory.
            for size, kind in [(n, x) for n in self._sizes[::-1] for x in _kinds(n, pools[0])]:
                packed = self._pack(Batch(), size)
                for group, pool in zip(packed.groups, pools, strict=False):
                    group.splits = _splits(size, kind, pool)
                    group.tile_count = size // 2 if kind == "tiled" else 0
                self._buffer[: len(packed.array)] = torch.from_numpy(packed.array)
                inputs = packed.inputs(self._buffer)
                forward(inputs)  # compiles kernels and lets cuBLAS allocate, outside the graph
                graph, hidden = capture(partial(forward, inputs), memory)
                graph.replay()  # the first replay is slow, and should not fall in a job
                self._graphs[size, kind] = graph, inputs, hidden

    def load(self, batch: Batch) -> Launch | None:
        """None if no graph suits the batch. A launch is good until the next load."""
        rows = len(batch.lengths)
        if batch.chunk_sizes or batch.copies or rows > self._sizes[-1]:
            return None
        size = self._sizes[bisect_left(self._sizes, rows)]
        packed = self._pack(batch, size)
        # One very long context among short ones needs more splits than the graph has. Every rank
        # must decide alike, whatever its heads, since padding changes the collectives' sizes.
        longest, total = max(batch.lengths), sum(batch.lengths)
        lopsided = longest > max(8192, 4 * total // rows)
        if lopsided or len(packed.array) > _BUFFER_INTS:
            return None
        source = torch.from_numpy(packed.array).pin_memory()
        self._buffer[: len(source)].copy_(source, non_blocking=True)
        kind: Kind = "plain"
        if size >= _LEAST_TILED and packed.groups[0].spared >= _WORTH_TILES:
            kind = "tiled"
        elif (size, "uneven") in self._graphs and longest > max(_LONG, 2 * total // rows):
            kind = "uneven"
        graph, inputs, hidden = self._graphs[size, kind]

        def replay() -> Tensor:
            graph.replay()
            return hidden[:rows]

        return Launch(inputs, replay)

    def _pack(self, batch: Batch, size: int) -> PackedBatch:
        return PackedBatch(batch, self._pools, padding=size - len(batch.lengths))
