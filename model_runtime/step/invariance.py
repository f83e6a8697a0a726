"""The test that a group passes before it serves under `--reproducible`.

The kernels' order of sums is fixed by design, but it also rests on the hardware, on Triton and on
torch. So one prompt's last token goes through the real model in each way that a job could take it,
and its logits must not differ in a bit.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from model_runtime.step.batch import Batch, Segment
from model_runtime.step.graphs import GRAPH_SIZES
from model_runtime.step.inputs import WORTH_FLAT
from model_specs.reproducible import not_reproducible
from model_specs.sizes.step_sizes import COPIED_ROWS

if TYPE_CHECKING:
    from model_runtime.step.runner import Runner

# On a GPU the prompt takes a flat copy, and 16 rows that share it take a graph with tiles. The
# CPU's kernels have no such thresholds, and its tokens are slow.
_GPU_LENGTH, _CPU_LENGTH = 2 * WORTH_FLAT + 71, 19
_CPU_SIZES = [1, 3, 18]


def check_invariance(runner: "Runner") -> None:
    """Every rank must call it, before its pool holds anything."""
    prompt = _Prompt.fitting(runner)
    expected = runner.forward(prompt.chunk(0, len(prompt.tokens))).logits[0].clone()
    if not expected.isfinite().all():
        raise not_reproducible("it cannot be tested on a model whose logits are not finite")
    for way, batch, places in _ways(runner, prompt):
        if not _all_equal(runner.forward(batch).logits, places, expected):
            raise not_reproducible(f"on this machine, a token gets other logits {way}")


def _all_equal(logits: Tensor, places: list[slice], expected: Tensor) -> bool:
    """In parts, since a step's logits may take all the memory that is set aside for them."""
    parts = (part for place in places for part in torch.split(logits[place], COPIED_ROWS))
    return all((part == expected).all() for part in parts)


def _ways(runner: "Runner", prompt: "_Prompt") -> Iterator[tuple[str, Batch, list[slice]]]:
    """Steps to run in turn, each with those of its sequences that end in the last token."""
    last, sizes = len(prompt.tokens) - 1, runner.sizes
    yield "", prompt.chunk(0, last // 2), []
    yield "", prompt.chunk(last // 2, last), []
    on_gpu = runner.kernels.in_triton
    # cuBLAS chooses its FP8 kernel by the step's size, and most steps have a graph's.
    in_graphs = (size for size in GRAPH_SIZES if size <= sizes.graph_rows)
    for rows in sorted({*_sizes_up_to(sizes.max_sequences), *in_graphs}) if on_gpu else _CPU_SIZES:
        yield f"in a step of {rows} decode rows", *prompt.in_decode_rows(rows)
    if runner.placement.role != "decode":
        for tokens in _sizes_up_to(sizes.prefill_chunk) if on_gpu else _CPU_SIZES[1:2]:
            yield f"in a step of {tokens} prompt tokens", *prompt.around_chunks(tokens - 1)


def _sizes_up_to(most: int) -> list[int]:
    """Near enough to each other to reach the products' tiles of every shape."""
    return sorted({max(int(most * 0.75**power), 1) for power in range(48)})


class _Prompt:
    """Random tokens, with blocks and two states of their own. Other rows share one more block."""

    def __init__(self, runner: "Runner", length: int) -> None:
        self.tokens = (
            np.random.default_rng(0).integers(runner.spec.vocab_size, size=length).tolist()
        )
        self._block_size, self._context = runner.config.kv_block_size, runner.spec.context
        blocks, self.pages = -(-length // self._block_size), 0
        groups = [self._take(blocks + 1, x.blocks_per_page) for x in runner.pagings]
        self._blocks = np.array(groups, np.int32)  # [groups, blocks + 1]
        self._state = self._copy = np.zeros(0, np.int32)
        if state := runner.state_paging:
            self._state = self._take(state.layers, state.slots_per_page)
            self._copy = self._take(state.layers, state.slots_per_page)
        self._no_state = np.full_like(self._state, -1).tobytes()

    @classmethod
    def fitting(cls, runner: "Runner") -> "_Prompt":
        length = min(_GPU_LENGTH if runner.kernels.in_triton else _CPU_LENGTH, runner.spec.context)
        while length > 2:
            if (prompt := cls(runner, length)).pages <= runner.pages:
                return prompt
            length //= 2
        raise not_reproducible("the KV pool or the context is too small to test it")

    def chunk(self, start: int, end: int) -> Batch:
        state = self._state.tobytes()
        table = self._blocks[:, : -(-end // self._block_size)].tobytes() + state
        segment = Segment(0, 0, end - start, state if start else b"", state)
        return Batch(self.tokens[start:end], [end], [table], [end - start], segments=[segment])

    def in_decode_rows(self, rows: int) -> tuple[Batch, list[slice]]:
        """The last token in every row of a step. With a state, only one row can have it."""
        own = 1 if len(self._state) else rows
        table = self._blocks[:, :-1].tobytes() + self._copy.tobytes()
        batch = Batch(
            tokens=self.tokens[-1:] * own + np.resize(self.tokens, rows - own).tolist(),
            lengths=[len(self.tokens)] * own + [1] * (rows - own),
            tables=[table] * own + [self._spare_table(1)] * (rows - own),
            slot_copies=dict(zip(self._copy.tolist(), self._state.tolist(), strict=True)),
        )
        return batch, [slice(own)]

    def around_chunks(self, tokens: int) -> tuple[Batch, list[slice]]:
        """The last token as a decode row, then so many tokens of other prompts, and then it again
        as a chunk: a product may split the sums of only its first tiles, or of only its last."""
        batch, places = self.in_decode_rows(1)
        for first in range(0, tokens, self._context):
            size = min(self._context, tokens - first)
            batch.tokens += np.resize(self.tokens, size).tolist()
            batch.lengths.append(size)
            batch.tables.append(self._spare_table(size))
            batch.chunk_sizes.append(size)
            batch.segments.append(Segment(0, first, size, b"", self._no_state))
        batch.tokens.append(self.tokens[-1])
        batch.lengths.append(len(self.tokens))
        batch.tables.append(batch.tables[0])
        batch.chunk_sizes.append(1)
        batch.segments.append(Segment(0, tokens, 1, self._state.tobytes(), self._no_state))
        return batch, [*places, slice(-1, None)]

    def _spare_table(self, length: int) -> bytes:
        blocks = self._blocks[:, -1:].repeat(-(-length // self._block_size), axis=1)
        return blocks.tobytes() + self._no_state

    def _take(self, count: int, per_page: int) -> np.ndarray:
        first, self.pages = self.pages * per_page, self.pages - (-count // per_page)
        return np.arange(first, first + count, dtype=np.int32)
