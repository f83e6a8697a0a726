"""Shares out decode attention's work, so that no program is left to run alone at the end.

Long contexts are cut into parts, and the longest parts start first.
"""

import numpy as np

from model_runtime.cache.pool import KvPool
from model_runtime.kernels.operands import FP8
from model_runtime.step.shared_prefixes import Ints

# No part is longer than an even share for so many programs, which is about what runs at once.
# Those for FP8 and narrow heads have a single warp.
_PROGRAMS, _SMALL_PROGRAMS = 512, 1024
_SHORTEST_PART = 128  # tokens: a shorter one would save less than merging it costs
_MOST_PARTS = 64
# A graph whose rows give more programs than run in so many waves splits nothing, since their order
# alone evens out the work. Only so many of a row's KV heads count.
_WAVES, _COUNTED_HEADS = 2, 8
ALWAYS_SPLIT_ROWS = _WAVES * _PROGRAMS // _COUNTED_HEADS  # on every rank, whatever its heads


def _programs(pool: KvPool) -> int:
    return _SMALL_PROGRAMS if pool.data.dtype == FP8 and pool.data.shape[-1] <= 128 else _PROGRAMS


def _shares(pool: KvPool) -> int:
    return max(_programs(pool) // max(len(pool.heads), 1), 1)


def count_parts(contexts: Ints, pool: KvPool) -> Ints:
    longest = max(-(-int(contexts.sum()) // _shares(pool)), _SHORTEST_PART)
    counts: Ints = (-(-contexts // longest)).clip(1, _MOST_PARTS)
    return counts


def list_parts(contexts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """The fields of `Splits`."""
    order = np.argsort(-(contexts // counts), kind="stable")
    counts = counts[order]
    firsts, split = counts.cumsum() - counts, counts > 1
    parts = np.repeat(np.stack([order, firsts, counts], 1), counts, 0)
    return parts, parts[firsts[split]]


def graph_parts(contexts: Ints, pool: KvPool) -> tuple[Ints, Ints]:
    """Like `list_parts`, but padded to the most that any batch of as many rows could have."""
    rows, shares = len(contexts), _shares(pool)
    is_crowded = rows * min(len(pool.heads), _COUNTED_HEADS) > _WAVES * _programs(pool)
    if is_crowded or (pool.window and pool.window <= _SHORTEST_PART):
        return list_parts(contexts, np.ones_like(contexts))
    parts, merges = list_parts(contexts, count_parts(contexts, pool))
    # Rounding a row's count up adds less than one part, and a row that is split has over a share.
    most_parts = min(rows + shares, rows * _MOST_PARTS)
    return _padded(parts, most_parts), _padded(merges, min(rows, shares))


def _padded(entries: Ints, room: int) -> Ints:
    padded = np.zeros((room, 3), entries.dtype)
    padded[: len(entries)] = entries
    return padded
