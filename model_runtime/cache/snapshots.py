"""A prefix cache that also knows after which prefixes the recurrent state was kept."""

from collections.abc import Sequence
from dataclasses import dataclass

from model_runtime.cache.prefix_cache import Node, PrefixCache


@dataclass(eq=False, slots=True)
class Snapshot:
    """The state after a prefix of any length. It is written once, by the step that makes it."""

    prefix: bytes  # as `key_of` gives it
    node: Node  # of the prefix's whole blocks
    tail: tuple[int, ...]  # its other tokens
    partial: tuple[int, ...]  # blocks that begin with the tail, in each group
    slots: bytes
    pages: list[int]  # of the slots and of those blocks
    saves: int  # tokens since the snapshot before it
    wave: int  # the first that may read it


class SnapshotCache(PrefixCache):
    def __init__(self, block_size: int, blocks_per_page: Sequence[int]) -> None:
        super().__init__(block_size, blocks_per_page)
        self._at_node: dict[Node, dict[tuple[int, ...], Snapshot]] = {}
        self._in_page: dict[int, list[Snapshot]] = {}

    def add(self, snapshot: Snapshot) -> None:
        self._at_node.setdefault(snapshot.node, {})[snapshot.tail] = snapshot
        for page in snapshot.pages:
            self.pages.setdefault(page, [])
            self._in_page.setdefault(page, []).append(snapshot)

    def find(self, node: Node, tail: Sequence[int]) -> Snapshot | None:
        return self._at_node.get(node, {}).get(tuple(tail))

    def latest(self, node: Node, tokens: list[int]) -> Snapshot | None:
        """The one after the most of `tokens`, which follow the node."""
        if node not in self._at_node:
            return None
        found = (self.find(node, tokens[:count]) for count in range(len(tokens), -1, -1))
        return next(filter(None, found), None)

    def forget(self, page: int) -> None:
        super().forget(page)
        for snapshot in self._in_page.pop(page, ()):
            if self.find(snapshot.node, snapshot.tail) is snapshot:
                del self._at_node[snapshot.node][snapshot.tail]
                if not self._at_node[snapshot.node]:
                    del self._at_node[snapshot.node]
