"""Finds decode rows that can read a prefix's KV once for all of them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_runtime.kernels.operands import TILE_ROWS

_LEAST_BLOCKS = 4  # a shorter prefix saves less than its partial results cost

Ints = NDArray[np.integer[Any]]


def find_tiles(blocks: Ints, starts: Ints, whole_blocks: Ints) -> tuple[Ints, Ints]:
    """Cuts runs of neighbours with common blocks into tiles; the plan put such rows together.

    Returns each tile's first row and row count, [tiles, 2], and for each row how many blocks its
    tile has in common. A block that two rows share stands for the same tokens before it, too.
    """
    common = np.zeros(len(starts), np.int64)
    pairs, shared = _sharing_pairs(blocks, starts, whole_blocks)
    if not len(pairs):
        return np.zeros((0, 2), np.int64), common
    # A pair's place in its run decides its tile. One that would join two tiles is left out.
    opens_run = np.concatenate([[True], pairs[1:] > pairs[:-1] + 1])
    places = (pairs - np.maximum.accumulate(pairs * opens_run)) % TILE_ROWS
    inside = places < TILE_ROWS - 1
    pairs, shared, firsts = pairs[inside], shared[inside], np.flatnonzero(places[inside] == 0)
    counts = np.concatenate([firsts[1:], [len(pairs)]]) - firsts
    common[pairs] = common[pairs + 1] = np.minimum.reduceat(shared, firsts).repeat(counts)
    return np.stack([pairs[firsts], counts + 1], axis=1), common


def _sharing_pairs(blocks: Ints, starts: Ints, whole_blocks: Ints) -> tuple[Ints, Ints]:
    """The rows that share enough blocks with the next one, and how many they share."""
    high = np.minimum(whole_blocks[1:], whole_blocks[:-1])
    pairs = np.flatnonzero(high >= _LEAST_BLOCKS)
    lasts = starts + (_LEAST_BLOCKS - 1)
    pairs = pairs[blocks[lasts[pairs]] == blocks[lasts[pairs + 1]]]
    # A binary search for the last block that they share.
    own, next_row, high = starts[pairs] - 1, starts[pairs + 1] - 1, high[pairs]
    low = np.full(len(pairs), _LEAST_BLOCKS)
    for bit in reversed(range(int(high.max(initial=0)).bit_length())):
        probe = np.minimum(low + (1 << bit), high)
        low = np.where(blocks[own + probe] == blocks[next_row + probe], probe, low)
    return pairs, low
