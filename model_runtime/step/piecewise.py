"""CUDA graphs for steps of any mix of rows and chunks: one for each stretch between two attentions.

All but attention depends only on the number of tokens, so a step is padded to the next size that
was captured. Attention runs between the replays as in any other step. A model with experts needs
this, as its steps of a few thousand tokens take the GPU less time than launching them would.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model_runtime.cache.pool import KvPool, StatePool
from model_runtime.step.batch import Batch
from model_runtime.step.capture import side_stream
from model_runtime.step.inputs import Inputs, Launch, PackedBatch, upload

SIZE_STEP = 128  # tokens


class _Piece(NamedTuple):
    graph: torch.cuda.CUDAGraph
    attend: Callable[..., None]  # follows the graph, and takes the rest
    operands: list[Tensor]  # with a row for each token, like `out`
    cache: Tensor
    out: Tensor


class _Recording:
    """Captures the model's forward pass, and starts a new graph at each attention."""

    def __init__(self, forward: Callable[[Inputs], Tensor], inputs: Inputs, memory: Any) -> None:
        self._memory = memory
        self._pieces: list[_Piece] = []
        torch.cuda.current_stream().synchronize()
        self._begin()
        try:
            self._hidden = _unowned(forward(replace(inputs, graph_break=self._break)))
        finally:
            self._last.capture_end()
        # A graph's first replay is slow, and should not fall in a job.
        for graph in (*(piece.graph for piece in self._pieces), self._last):
            graph.replay()

    def replay(self, inputs: Inputs) -> Tensor:
        tokens = len(inputs.tokens)
        for graph, attend, operands, cache, out in self._pieces:
            graph.replay()
            attend(*(x[:tokens] for x in operands), cache, inputs, out[:tokens])
        self._last.replay()
        return self._hidden[:tokens]

    def _begin(self) -> None:
        self._last = torch.cuda.CUDAGraph()
        self._last.capture_begin(self._memory, capture_error_mode="thread_local")

    def _break(
        self, attend: Callable[..., None], operands: Sequence[Tensor], cache: Tensor, out: Tensor
    ) -> None:
        self._last.capture_end()
        views = list(map(_unowned, operands))
        self._pieces.append(_Piece(self._last, attend, views, cache, _unowned(out)))
        self._begin()


class PiecewiseGraphs:
    def __init__(
        self, forward: Callable[[Inputs], Tensor], pools: Sequence[KvPool], most_tokens: int
    ) -> None:
        self.most_tokens = largest = _padded(most_tokens)
        device = pools[0].data.device
        # What the graphs read: tokens, positions and each group's slots. Padding has the slot -1.
        groups = sum(not isinstance(pool, StatePool) for pool in pools)
        self._buffer = torch.zeros(2 + groups, largest, dtype=torch.int32, device=device)
        self._buffer[2:] = -1
        self._recordings: dict[int, _Recording] = {}
        memory = torch.cuda.graph_pool_handle()
        with side_stream():
            for size in range(largest, 0, -SIZE_STEP):  # the others reuse the largest's memory
                packed = PackedBatch(Batch(), pools, padding=size)
                tokens, positions, *slots = self._buffer[:, :size]
                inputs = packed.inputs(upload(packed.array, device))
                kv = [x._replace(slots=own) for x, own in zip(inputs.kv, slots, strict=True)]
                inputs = replace(inputs, tokens=tokens, positions=positions, kv=kv)
                # Compiles kernels and lets cuBLAS allocate, outside the graphs.
                forward(replace(inputs, graph_break=lambda *_: None))
                self._recordings[size] = _Recording(forward, inputs, memory)

    def load(self, inputs: Inputs) -> Launch | None:
        """None if the step is too large."""
        recording = self._recordings.get(_padded(len(inputs.tokens)))
        return Launch(inputs, partial(self._run, recording, inputs)) if recording else None

    def _run(self, recording: _Recording, inputs: Inputs) -> Tensor:
        count, slots = len(inputs.tokens), (group.slots for group in inputs.kv)
        self._buffer[:, :count] = torch.stack([inputs.tokens, inputs.positions, *slots])
        self._buffer[2:, count:].fill_(-1)
        hidden = recording.replay(inputs)
        return hidden if inputs.every_token else hidden[inputs.last_tokens]


def _padded(tokens: int) -> int:
    return tokens + -tokens % SIZE_STEP


def _unowned(x: Tensor) -> Tensor:
    """A view of x's memory that does not keep it from being reused by the graphs captured later.

    It holds x's values only at the same point of a replay at which x was alive in the capture.
    """
    storage = x.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "version": 2}
    described = SimpleNamespace(
        __cuda_array_interface__=interface | {"data": (storage.data_ptr(), False)}
    )
    raw = torch.as_tensor(described, device=x.device)
    return raw.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
