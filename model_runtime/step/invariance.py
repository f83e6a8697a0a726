"""The test that a group passes before it serves under `--reproducible`.

The kernels' order of sums is fixed by design, but it also rests on the hardware, on Triton and on
torch. So one prompt's last token goes through the real model in each way that a job could take it,
and its logits must not differ in a bit.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from model_runtime.step.batch import Batch, Segment
from model_runtime.step.inputs import WORTH_FLAT
from model_specs.reproducible import not_reproducible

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
    for way, batch, rows in _ways(runner, prompt):
        if not (runner.forward(batch).logits[:rows] == expected).all():
            raise not_reproducible(f"on this machine, a token gets other logits {way}")


def _ways(runner: "Runner", prompt: "_Prompt") -> Iterator[tuple[str, Batch, int]]:
    """Steps to run in turn, each with how many of its first sequences end in the last token."""
    last, sizes = len(prompt.tokens) - 1, runner.sizes
    yield "", prompt.chunk(0, last // 2), 0
    yield "", prompt.chunk(last // 2, last), 0
    on_gpu = runner.kernels.in_triton
    for rows in _sizes_up_to(sizes.max_sequences) if on_gpu else _CPU_SIZES:
        yield f"in a step of {rows} decode rows", *prompt.last_token(rows, 0)
    if runner.placement.role != "decode":
        for tokens in _sizes_up_to(sizes.prefill_chunk) if on_gpu else _CPU_SIZES[1:2]:
            yield f"beside {tokens} prompt tokens", *prompt.last_token(1, tokens)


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

    def last_token(self, rows: int, prompt_tokens: int) -> tuple[Batch, int]:
        """A step, and how many of its rows decode the last token: with a state, only one can."""
        own = 1 if len(self._state) else rows
        sizes = [
            min(self._context, prompt_tokens - x) for x in range(0, prompt_tokens, self._context)
        ]
        others = [1] * (rows - own) + sizes
        table = self._blocks[:, :-1].tobytes() + self._copy.tobytes()
        chunks = zip(accumulate([0, *sizes]), sizes, strict=False)
        batch = Batch(
            tokens=self.tokens[-1:] * own + np.resize(self.tokens, sum(others)).tolist(),
            lengths=[len(self.tokens)] * own + others,
            tables=[table] * own + list(map(self._spare_table, others)),
            chunk_sizes=sizes,
            segments=[Segment(0, first, size, b"", self._no_state) for first, size in chunks],
            slot_copies=dict(zip(self._copy.tolist(), self._state.tolist(), strict=True)),
        )
        return batch, own

    def _spare_table(self, length: int) -> bytes:
        blocks = self._blocks[:, -1:].repeat(-(-length // self._block_size), axis=1)
        return blocks.tobytes() + self._no_state

    def _take(self, count: int, per_page: int) -> np.ndarray:
        first, self.pages = self.pages * per_page, self.pages - (-count // per_page)
        return np.arange(first, first + count, dtype=np.int32)
