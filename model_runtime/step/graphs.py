"""CUDA graphs for steps that only decode, where launching kernels would take most of the time."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from model_runtime.cache.pool import KvPool
from model_runtime.step.batch import Batch
from model_runtime.step.capture import Capture, side_stream
from model_runtime.step.context_splits import ALWAYS_SPLIT_ROWS
from model_runtime.step.inputs import LEAST_TILED, Inputs, Launch, PackedBatch

# The sizes between 192 and 512 that are left out fit cuBLAS's tiles so badly that the next one
# here is as fast, or faster.
GRAPH_SIZES = [1, 2, 4, 8, 16, 32, 48, *range(64, 193, 32), 256, 320, 384, *range(512, 1025, 64)]
GRAPH_SIZES += range(1152, 2049, 128)
_BLOCK_IDS = 1 << 20  # that the buffer has room for


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[Inputs], Tensor],
        pools: Sequence[KvPool],
        most_rows: int,
        capture: Capture,
    ) -> None:
        self._pools = pools
        self._sizes = GRAPH_SIZES[: bisect_left(GRAPH_SIZES, most_rows) + 1]
        ints = _BLOCK_IDS + max(len(self._pack(Batch(), size).array) for size in self._sizes)
        self._buffer = torch.zeros(ints, dtype=torch.int32, device=pools[0].data.device)
        self._graphs: dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, Inputs, Tensor]] = {}
        memory = torch.cuda.graph_pool_handle()
        with side_stream():
            # The largest first: the others reuse its memory.
            for size, tiled in product(self._sizes[::-1], (True, False)):
                if tiled and size < LEAST_TILED:
                    continue
                packed = self._pack(Batch(), size)
                for group in packed.groups:
                    group.tile_count = size // 2 if tiled else 0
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
        # One very long context among short ones must be split, which a large graph may not do.
        # Every rank must decide alike, whatever its heads: padding changes the collectives' sizes.
        longest, total = max(batch.lengths), sum(batch.lengths)
        lopsided = size > ALWAYS_SPLIT_ROWS and longest > max(8192, 4 * total // rows)
        if lopsided or sum(map(len, batch.tables)) // 4 >= _BLOCK_IDS:
            return None
        packed = self._pack(batch, size)
        source = torch.from_numpy(packed.array).pin_memory()
        self._buffer[: len(source)].copy_(source, non_blocking=True)
        graph, inputs, hidden = self._graphs[size, packed.groups[0].is_worth_tiles]

        def replay() -> Tensor:
            graph.replay()
            return hidden[:rows]

        return Launch(inputs, replay)

    def _pack(self, batch: Batch, size: int) -> PackedBatch:
        return PackedBatch(batch, self._pools, size - len(batch.lengths), for_graph=True)
