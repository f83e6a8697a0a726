"""Which blocks still hold the KV of a prefix that may be used again: a trie of blocks' tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter

from model_runtime.cache.keys import TOKEN_BYTES, common_tokens, key_of

MISSING = -1
_key = attrgetter("key")


class Node:
    """One block's worth of tokens after those of its ancestors. A leaf may have fewer."""

    __slots__ = ("blocks", "children", "key", "parent")

    def __init__(self, parent: "Node | None", key: bytes, groups: int) -> None:
        self.parent, self.key = parent, key
        self.blocks = [MISSING] * groups  # with their KV, in each group of layers
        self.children: list[Node] = []  # sorted, so those that begin alike are neighbours


class PrefixCache:
    """A node lasts while it has a block or a child: a window needs the blocks of a prefix's end,
    but those before it only to tell which prefix it is."""

    def __init__(self, block_size: int, blocks_per_page: Sequence[int]) -> None:
        self._size, self._blocks_per_page = block_size, blocks_per_page
        # Sparse prefill gives other KV, so it starts from a root of its own.
        self._roots = [Node(None, b"", len(blocks_per_page)) for _ in range(2)]
        self.pages: dict[int, list[tuple[Node, int]]] = {}  # the nodes and groups of its blocks

    def path(self, tokens: list[int], sparse: bool) -> list[Node]:
        """The root, and the nodes of as many whole blocks of `tokens` as are known."""
        path, size = [self._roots[sparse]], self._size
        for start in range(0, len(tokens) - size + 1, size):
            wanted, children = key_of(tokens[start : start + size]), path[-1].children
            at = bisect_left(children, wanted, key=_key)
            if at == len(children) or children[at].key != wanted:
                break
            path.append(children[at])
        return path

    def nearest(self, parent: Node, tokens: list[int]) -> tuple[int, list[int]]:
        """How many tokens the child that begins most like `tokens` shares, and its blocks."""
        key = key_of(tokens)
        at = bisect_left(parent.children, key, key=_key)
        neighbours = parent.children[max(at - 1, 0) : at + 1]
        found = [
            (common_tokens(key, x.key), x.blocks) for x in neighbours if MISSING not in x.blocks
        ]
        return max(found, default=(0, []))

    def insert(self, tokens: list[int], sparse: bool, tables: Sequence[Sequence[int]]) -> None:
        """`tables` has each group's blocks, of which some before the last may be MISSING."""
        node, key, size = self._roots[sparse], key_of(tokens), self._size * TOKEN_BYTES
        for index, start in enumerate(range(0, len(key), size)):
            wanted, children = key[start : start + size], node.children
            at = bisect_left(children, wanted, key=_key)
            if at == len(children) or children[at].key != wanted:
                children.insert(at, Node(node, wanted, len(tables)))
            node = children[at]
            for group, table in enumerate(tables):
                if node.blocks[group] == MISSING != (block := table[index]):
                    node.blocks[group] = block
                    page = block // self._blocks_per_page[group]
                    self.pages.setdefault(page, []).append((node, group))

    def forget(self, page: int) -> None:
        for node, group in self.pages.pop(page):
            node.blocks[group] = MISSING
            while (parent := node.parent) and not node.children and max(node.blocks) == MISSING:
                del parent.children[bisect_left(parent.children, node.key, key=_key)]
                node = parent
