"""A worker group that computes nothing, and takes the time that one H100 would.

The model has Llama-3.1-8B's shape in bf16. Every row runs to its `max_tokens`. A pull overlaps
with compute, and so costs only the wait for the next step.
"""

from collections import deque
from functools import cache

import numpy as np

from decode_workers.pacer import Pacer
from protocol import messages as m
from protocol.config import Role
from protocol.requests import Choice, Generation

LAYER_FLOPS, HEAD_FLOPS = 2 * 6.98e9, 2 * 0.525e9  # per token
ATTENTION_FLOPS = 4 * 32 * 4096  # per pair of tokens
KV_BYTES = 131072  # per token
MEMORY_RATE, MATRIX_RATE, ATTENTION_RATE = 3.04e12, 685e12, 600e12
BATCH_ROWS, BATCH_RATES = (64, 128, 256, 512), (158e12, 304e12, 523e12, MATRIX_RATE)
KV_TOKENS = 430_000  # 56 GB, beside the weights
CHUNK, BLOCK = 8192, 32
IDENTITY = m.Identity(model="simulated", dtype="bfloat16", block_layout="simulated")
TOKEN, WORD = 50_000, " the"  # of the usual sizes, in a message


def limit_seconds(prompt: int, output: int) -> float:
    """One row's work with every part at its ceiling: no small batch, no ramp and no tail."""
    matrix = (prompt + output - 1) * LAYER_FLOPS + output * HEAD_FLOPS
    kv_reads = (output - 1) * (prompt + output / 2) * KV_BYTES
    attention = prompt * prompt / 2 * ATTENTION_FLOPS
    return matrix / MATRIX_RATE + kv_reads / MEMORY_RATE + attention / ATTENTION_RATE


@cache
def matrix_seconds(rows: int, flops_per_row: float) -> float:
    small = np.interp(rows, BATCH_ROWS, np.divide(BATCH_ROWS, BATCH_RATES))
    return flops_per_row * max(float(small), rows / MATRIX_RATE) if rows else 0.0


class SimulatedH100:
    """Its windows and its admission follow those of the real stages, whose pacer it uses."""

    def __init__(self, group: str, role: Role, prompt: int, output: int) -> None:
        self.hello = m.Hello(
            group=group,
            role=role,
            identity=IDENTITY,
            pids=(0,),
            source=m.KvSource(group, ()),
            pages=KV_TOKENS // BLOCK,
            max_len=KV_TOKENS,
        )
        self._prompt, self._output = prompt, output
        self._handoff = m.Handoff(
            ticket=bytes(16),
            prompt_ids=[TOKEN] * prompt,
            choices={0: Generation([TOKEN])},
            max_tokens=output,
            cached_tokens=0,
        )
        self._choice = Choice(
            index=0, text=WORD * output, finish_reason="length", completion_tokens=output
        )
        self._prefills: deque[m.Prefill] = deque()
        self._pulls: deque[m.Decode] = deque()
        self._held: dict[int, int] = {}  # attempt -> tokens
        self._running: dict[int, int] = {}  # attempt -> the step at which it ends; oldest first
        self._held_tokens = self._running_tokens = 0
        self._steps = self._prefilled = self._generated = self._saved_at = 0
        self._pacer, self._blocks = Pacer(KV_TOKENS // BLOCK), (prompt // BLOCK, output // BLOCK)
        self._events: list[m.Event] = []

    def obey(self, command: m.Command) -> None:
        if isinstance(command, m.Prefill):
            self._prefills.append(command)
        elif isinstance(command, m.Decode):
            self._pulls.append(command)
        elif isinstance(command, m.Release):
            self._held_tokens -= self._held.pop(command.attempt, 0)

    def step(self) -> tuple[float, list[m.Event]]:
        """How long the step takes, and the events at its end."""
        self._pacer.step()
        self._admit_pulls()
        decoding, kv_read = self._decode()
        prompts = self._prefill()
        seconds = (
            matrix_seconds(decoding + prompts * self._prompt, LAYER_FLOPS)
            + matrix_seconds(decoding + prompts, HEAD_FLOPS)
            + kv_read * KV_BYTES / MEMORY_RATE
            + prompts * self._prompt**2 / 2 * ATTENTION_FLOPS / ATTENTION_RATE
        )
        load = m.Load(
            steps=self._steps,
            pages_in_use=(self._held_tokens + self._running_tokens) // BLOCK,
            prefill_window=4 * CHUNK // self._prompt,
            decode_window=max(min(self._free // self._prompt, 256), 4),
            prefill_tokens=self._prefilled,
            generated_tokens=self._generated,
        )
        events, self._events = self._events, []
        return seconds, [*events, load]

    def checkpoints(self) -> list[m.Event]:
        """Each running row's tokens since the last call."""
        steps, self._saved_at = self._steps - self._saved_at, self._steps
        events: list[m.Event] = []
        for attempt, end in self._running.items():
            tokens = self._output - (end - self._steps)
            new = min(tokens, steps)
            events.append(m.Checkpoint(attempt, 0, tokens - new, Generation([TOKEN] * new)))
        return events

    @property
    def _free(self) -> int:
        return KV_TOKENS - self._held_tokens - self._running_tokens

    def _fits(self, backlog: int) -> bool:
        """Whether one more sequence can run to its end. Use peaks just before one ends."""
        if self._running and self._pacer.holds_back(backlog, len(self._running), *self._blocks):
            return False
        left = np.array([*self._running.values(), self._steps + self._output]) - self._steps
        tokens = (self._prompt + self._output - left)[::-1].cumsum()[::-1]
        peaks = tokens + left * np.arange(len(left), 0, -1)
        return bool(self._held_tokens + peaks.max() <= KV_TOKENS)

    def _admit_pulls(self) -> None:
        while self._pulls:
            attempt = self._pulls[0].attempt
            own = self._held.pop(attempt, 0)  # its own blocks are taken as they are
            self._held_tokens -= own
            if not self._fits(self._pulls[0].backlog):
                if own:
                    self._hold(attempt)
                return
            self._start(self._pulls.popleft().attempt)

    def _hold(self, attempt: int) -> None:
        self._held[attempt] = self._prompt
        self._held_tokens += self._prompt

    def _start(self, attempt: int) -> None:
        self._running[attempt] = self._steps + self._output - 1
        self._running_tokens += self._prompt + 1
        self._pacer.spend(*self._blocks, self._output)
        self._events.append(m.Decoding(attempt))

    def _decode(self) -> tuple[int, int]:
        rows, kv_read = len(self._running), self._running_tokens
        self._steps += 1
        self._running_tokens += rows
        self._generated += rows
        while self._running and self._running[oldest := next(iter(self._running))] <= self._steps:
            del self._running[oldest]
            self._running_tokens -= self._prompt + self._output
            self._finish(oldest)
        return rows, kv_read

    def _finish(self, attempt: int) -> None:
        self._events.append(m.Finished(attempt, self._choice, self._prompt, 0))

    def _prefill(self) -> int:
        prompts = 0
        while self._prefills and prompts * self._prompt < CHUNK:
            task = self._prefills[0]
            growth = len(self._running) * self._output
            if not (self._fits(task.backlog) if task.keep else self._prompt + growth <= self._free):
                break
            self._prefills.popleft()
            prompts += 1
            if task.keep:
                self._start(task.attempt)
            else:
                self._hold(task.attempt)
                self._events.append(m.Held(task.attempt, self._handoff))
        self._prefilled += prompts * self._prompt
        return prompts
