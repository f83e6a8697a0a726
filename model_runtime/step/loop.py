"""The one step loop. The CPU stays a step ahead of the device:

    CPU     schedule n+1, queue its forward | read n's tokens | queue n+1's sampling
    device  ... forward n, sample n         | forward n+1 ...

So a step is scheduled before the tokens that it starts from are known, and they reach it on the
device; but it is sampled after they are known, as penalties and grammars need.

With `decode_steps` over 1, steps come in rounds. Only a round's first step admits work or runs
prefill; the others repeat its decode rows, whose inputs advance on the device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from model_runtime.cache.manager import CacheManager
from model_runtime.sampling.draws import Draw, Settings, settings_of
from model_runtime.sampling.sampler import Sampler
from model_runtime.step.batch import Batch
from model_runtime.step.runner import Forward, Runner
from model_runtime.vision.encoder import ImagePart
from protocol.requests import Score


class Output(NamedTuple):
    tokens: list[int]  # for each draw
    scores: dict[int, Score]  # by draw, for those that want logprobs
    prompt_scores: list[list[Score]]  # for each scoring
    pooled: NDArray[np.float32] | None = None  # for each sequence


Take = Callable[[Output], None]


@dataclass
class Step:
    opens_round: bool
    steps_left: int  # in the round, with this one
    repeats: bool  # the last batch may be advanced: it is of this round, and only decodes
    batch: Batch = field(default_factory=Batch)
    draws: list[Draw] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # for each draw, its sequence in the batch
    settings: Settings = field(default_factory=lambda: settings_of([]))  # of decode's draws
    images: list[ImagePart] = field(default_factory=list)  # for each of the batch's image runs


class Stage(Protocol):
    def offer(self, step: Step) -> Take | None:
        """Adds its share to the step, if it has any, and says what to do with the output."""


class StepLoop:
    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        cache: CacheManager,
        stages: list[Stage],
        announce: Callable[[Batch], None],
    ) -> None:
        """Decode comes first in `stages`. `announce` hands a batch to the other ranks."""
        self._runner, self._sampler, self._cache = runner, sampler, cache
        self._stages, self._announce = stages, announce
        self._finish: Callable[[], None] | None = None
        self._steps_left, self._repeatable = 0, False
        self.steps = 0
        self.busy = False

    def step(self) -> bool:
        """Runs one turn. False if there was nothing to run and nothing to read."""
        left, whole = self._steps_left, self._runner.config.decode_steps
        step = Step(not left, left or whole, left > 0 and self._repeatable)
        takes = [take for stage in self._stages if (take := stage.offer(step))]
        self._steps_left = step.steps_left - 1 if takes else 0
        self._repeatable = not (step.batch.chunk_sizes or step.batch.copies)
        self.busy = bool(takes) or self._finish is not None
        if takes:
            self._announce(step.batch)
            forward = self._runner.forward(step.batch, step.images)
        self._cache.step_queued()
        if self._finish:
            self._finish()
            self.steps += 1
        self._finish = self._sample(step, forward, takes) if takes else None
        return self.busy

    def _sample(self, step: Step, forward: Forward, takes: list[Take]) -> Callable[[], None]:
        drawn = self._sampler.sample(forward.logits, step.rows, step.draws, step.settings)
        self._runner.feed_back(drawn)
        tokens, scored = drawn.tokens.to("cpu", non_blocking=True), drawn.scores
        pooled = None if forward.pooled is None else forward.pooled.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream().record_event() if forward.logits.is_cuda else None
        prompt_scores = forward.prompt_scores  # and not the logits, which are large

        def finish() -> None:
            if done is not None:
                done.synchronize()
            output = Output(
                tokens.tolist(),
                {i: s for draws, part in scored for i, s in zip(draws, part.read(), strict=True)},
                [[s for piece in pieces for s in piece.read()] for pieces in prompt_scores],
                None if pooled is None else pooled.numpy(),
            )
            for take in takes:
                take(output)

        return finish
