"""CUDA graphs for steps that only decode, where launching kernels would take most of the time."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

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
_TAIL_ROWS, _TAIL_SPLITS = 96, 4


def _splits(rows: int, pool: KvPool) -> int:
    """A graph cannot know its contexts, and takes them to be equally long.

    The last rows of a job are far from that. In FP8, where a program is only a warp or two, they
    would all wait for the longest, so they are split further.
    """
    longest = pool.window or 1 << 20
    is_tail = rows <= _TAIL_ROWS and pool.data.dtype == FP8
    total = rows * longest // (_TAIL_SPLITS if is_tail else 1)
    return context_splits(longest, total, len(pool.heads))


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
        self._graphs: dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, Inputs, Tensor]] = {}
        memory = torch.cuda.graph_pool_handle()
        with side_stream():
            # The largest first: the others reuse its memory.
            for size, tiled in product(reversed(self._sizes), (True, False)):
                if tiled and size < _LEAST_TILED:
                    continue
                packed = self._pack(Batch(), size)
                for group, pool in zip(packed.groups, pools, strict=False):
                    group.splits = _splits(size, pool)
                    group.tile_count = tiled * size // 2
                self._buffer[: len(packed.array)] = torch.from_numpy(packed.array)
                inputs = packed.inputs(self._buffer)
                forward(inputs)  # compiles kernels and lets cuBLAS allocate, outside the graph
                graph, hidden = capture(partial(forward, inputs), memory)
                graph.replay()  # the first replay is slow, and should not fall in a job
                self._graphs[size, tiled] = graph, inputs, hidden

    def load(self, batch: Batch) -> Launch | None:
        """None if no graph suits the batch. A launch is good until the next load."""
        rows = len(batch.lengths)
        if batch.chunk_sizes or batch.copies or rows > self._sizes[-1]:
            return None
        size = self._sizes[bisect_left(self._sizes, rows)]
        packed = self._pack(batch, size)
        # One very long context among short ones needs more splits than the graph has. Every rank
        # must decide alike, whatever its heads, since padding changes the collectives' sizes.
        lopsided = max(batch.lengths) > max(8192, 4 * sum(batch.lengths) // rows)
        if lopsided or len(packed.array) > _BUFFER_INTS:
            return None
        source = torch.from_numpy(packed.array).pin_memory()
        self._buffer[: len(source)].copy_(source, non_blocking=True)
        tiled = size >= _LEAST_TILED and packed.groups[0].spared >= _WORTH_TILES
        graph, inputs, hidden = self._graphs[size, tiled]

        def replay() -> Tensor:
            graph.replay()
            return hidden[:rows]

        return Launch(inputs, replay)

    def _pack(self, batch: Batch, size: int) -> PackedBatch:
        return PackedBatch(batch, self._pools, padding=size - len(batch.lengths))
