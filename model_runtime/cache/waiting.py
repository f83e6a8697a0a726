"""The prompts that wait for prefill, sorted, to tell where they will branch off another.

The plan puts rows with a common prefix side by side, so they wait here together.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Iterator

TOKEN_BYTES = 4
_AFTER_ANY_TOKEN = b"\xff" * TOKEN_BYTES


def key_of(tokens: list[int]) -> bytes:
    """Bytes compare far faster than lists, and those that begin alike still sort together."""
    return array("i", tokens).tobytes()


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
            position = max((_common_tokens(key, self._keys[i]) for i in beside), default=0)
            if position <= after:
                return
            deeper, within = len(within), self.sharing(key[: position * TOKEN_BYTES])
            yield position, len(within) - deeper


def _common_tokens(a: bytes, b: bytes) -> int:
    size = min(len(a), len(b))
    different_bits = (int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])).bit_length()
    return (8 * size - different_bits) // (8 * TOKEN_BYTES)
