"""The prompts that wait for prefill, sorted, to tell where they will branch off another.

The plan puts rows with a common prefix side by side, so they wait here together.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator

from model_runtime.cache.keys import TOKEN_BYTES, common_tokens

_AFTER_ANY_TOKEN = b"\xff" * TOKEN_BYTES


class WaitingPrompts:
    def __init__(self) -> None:
        self._keys: list[bytes] = []

    def add(self, key: bytes) -> None:
        insort(self._keys, key)

    def remove(self, key: bytes) -> None:
        del self._keys[bisect_left(self._keys, key)]

    def sharing(self, prefix: bytes) -> range:
        """The places of those that begin with `prefix`."""
        first = bisect_left(self._keys, prefix)
        return range(first, bisect_left(self._keys, prefix + _AFTER_ANY_TOKEN, first))

    def branches(self, key: bytes, after: int) -> Iterator[tuple[int, int]]:
        """Each position past `after` at which some part ways with `key`, and how many do."""
        at = bisect_left(self._keys, key)
        within = range(at, at)
        while True:
            beside = (i for i in (within.start - 1, within.stop) if 0 <= i < len(self._keys))
            position = max((common_tokens(key, self._keys[i]) for i in beside), default=0)
            if position <= after:
                return
            deeper, within = len(within), self.sharing(key[: position * TOKEN_BYTES])
            yield position, len(within) - deeper
