"""Predicts the pool's use, so that decode admits as much as will fit and seldom preempts.

Many rows set no `max_tokens`, so reserving the worst case would leave the pool nearly empty.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from decode_workers.running import Ints
from model_runtime.cache.manager import CacheManager
from tokenization.sequences import SequenceGroup

_FEWEST_LEFT = 16  # tokens


class LengthEstimator:
    """Learns from finished choices how long the others will run."""

    def __init__(self) -> None:
        self._typical = 256.0

    def learn(self, seq_group: SequenceGroup, generated: int) -> None:
        if not seq_group.request.sampling.ignore_eos:
            self._typical += (generated - self._typical) / 32

    def remaining(self, seq_group: SequenceGroup, generated: int) -> int:
        limit = seq_group.max_tokens - generated
        if seq_group.request.sampling.ignore_eos:
            return limit
        # A choice that has outlived the typical one is likely to go on for a good while.
        return min(limit, max(int(self._typical) - generated, generated // 2, _FEWEST_LEFT))

    def all_remaining(self, generated: Ints, limits: Ints, ignore_eos: NDArray[np.bool_]) -> Ints:
        """The same for many choices."""
        likely = np.maximum(int(self._typical) - generated, generated // 2).clip(min=_FEWEST_LEFT)
        return np.where(ignore_eos, limits, np.minimum(limits, likely))


class Forecast:
    """Free pages over time. A tick is as many steps as a block has tokens.

    In each tick a sequence takes one more block in every group of layers, until it has a whole
    window of its own there. When it ends, it gives back its state and all that it does
    not share.
    """

    def __init__(self, cache: CacheManager, ticks_left: ArrayLike, own_blocks: ArrayLike) -> None:
        self._groups, self._state_pages = cache.groups, cache.state_pages
        ticks, own = np.array(ticks_left, np.int64), np.array(own_blocks, np.int64)
        horizon = int(ticks.max(initial=0)) + 2
        change = np.bincount(ticks + 1, minlength=horizon) * float(cache.state_pages)
        for group in self._groups:
            held, every = np.minimum(own, group.span), group.per_page
            now, at_end = -(-held // every), -(-np.minimum(held + ticks, group.span) // every)
            # A sequence takes a page once its last is full, and then another in every so many
            # ticks. Each row of `marks` has that many, so its takes lie in one column.
            first, room = now * every - held + 1, (horizon // every + 2) * every
            marks = np.bincount(first, minlength=room)
            marks -= np.bincount(first + (at_end - now) * every, minlength=room)
            taken = marks.reshape(-1, every).cumsum(0).ravel()[:horizon]
            change += np.bincount(ticks + 1, at_end, horizon) - taken
        self._free = cache.free + change.cumsum()

    def growth(self, pages: int, ticks: int) -> NDArray[np.float64]:
        """The most pages that a sequence which starts with `pages` has added by each tick."""
        own = int(
            max(pages - self._state_pages, 0) / sum(1 / group.per_page for group in self._groups)
        )
        added = np.zeros(ticks + 1)
        for group in self._groups:
            # Even a whole window takes one more block, if it began at the start of one.
            blocks = np.minimum(np.arange(ticks + 1), max(group.span - own, 1))
            added += -(-blocks // group.per_page)
        return added

    def claim(self, pages: int, growth: NDArray[np.float64], force: bool = False) -> bool:
        """Books `pages` now and `growth` from then on, if that fits or is forced."""
        ticks = len(growth)
        if len(self._free) <= ticks:  # the last entry stands for all later ticks
            self._free = np.pad(self._free, (0, ticks + 1 - len(self._free)), "edge")
        left = self._free[:ticks] - pages - growth
        if not force and left.min() < 0:
            return False
        self._free[:ticks] = left
        return True
