"""What the sampler needs to know about a choice."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from protocol.requests import Generation, Sampling

# Writes each grammar matcher's allowed tokens into its row of int32 bit masks.
FillMasks = Callable[[list[Any], NDArray[np.int32]], None]

# What a step reads of every draw. Only the position changes during a choice.
SETTINGS = np.dtype(
    [
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("seed", np.int64),
        ("index", np.int32),
        ("position", np.int32),
        ("plain", bool),
        ("masked", bool),
        ("scored", bool),
    ],
    align=True,
)
Settings = NDArray[np.void]


class Draw(Protocol):
    """A choice that wants its next token."""

    sampling: Sampling
    index: int
    generation: Generation
    plain: bool  # it needs no copy of its logits: only a mask, temperature and top-p shape them

    @property
    def distinct_prompt_ids(self) -> list[int]: ...

    @property
    def matcher(self) -> object | None: ...

    @property
    def banned(self) -> Callable[[], Collection[int]]: ...


def settings_of(draws: Iterable[Draw]) -> Settings:
    return np.array(list(map(settings_record, draws)), SETTINGS)


def settings_record(draw: Draw) -> tuple[float, ...]:
    x, position = draw.sampling, len(draw.generation.tokens)
    masked, scored = draw.matcher is not None, x.logprobs is not None
    return x.temperature, x.top_p, x.seed, draw.index, position, draw.plain, masked, scored


def noise_keys(settings: Settings) -> NDArray[np.int32]:
    """[draws, 2]: a hash of (seed, choice, position), and so of nothing about the batch."""
    key = np.zeros(len(settings), np.uint64)
    for name in ("seed", "index", "position"):
        # One round of SplitMix64 for each.
        key += settings[name].astype(np.int64).view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        key = (key ^ key >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        key = (key ^ key >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        key ^= key >> np.uint64(31)
    return key.view(np.int32).reshape(-1, 2)
