"""A sequence's blocks in each group of layers, and the pages that they lie in."""

from array import array
from collections.abc import Sequence
from itertools import groupby

from model_runtime.cache.pages import PageAllocator
from model_runtime.cache.prefix_cache import MISSING
from model_specs.sizes.cache_layout import Paging


class BlockGroup:
    """The arithmetic of one group's blocks."""

    def __init__(self, paging: Paging, block_size: int) -> None:
        self.window, self.per_page = paging
        self._size = block_size
        # The most blocks that one query can see.
        self.span = 1 << 31 if self.window is None else -(-self.window // block_size) + 1

    def first_needed(self, position: int) -> int:
        """The first block that a query at `position`, or any later one, can see. The token before
        it is kept even by a window of one, so that no sequence is ever without a block."""
        if self.window is None:
            return 0
        return max(position - max(self.window - 1, 1), 0) // self._size

    def pages(self, blocks: Sequence[int]) -> Sequence[int]:
        """A page counts once for each run of neighbours in it."""
        if self.per_page == 1:
            return blocks
        return [page for page, _ in groupby(block // self.per_page for block in blocks)]

    def pages_for(self, blocks: int) -> int:
        return -(-blocks // self.per_page)


class BlockTable:
    """One sequence's blocks in one group, by position. It holds those from `first` on."""

    __slots__ = ("_spare", "blocks", "first", "group")

    def __init__(self, group: BlockGroup, first: int, shared: Sequence[int]) -> None:
        self.group, self.first = group, first
        self.blocks = array("i", [MISSING]) * first
        self.blocks.extend(shared)
        self._spare = 0  # blocks after its last, in a page that it has allocated

    @property
    def held(self) -> Sequence[int]:
        return self.blocks[self.first :]

    @property
    def pages(self) -> Sequence[int]:
        return self.group.pages(self.held)

    def cost(self, count: int) -> int:
        """The pages that `extend` would take."""
        return self.group.pages_for(max(count - len(self.blocks) - self._spare, 0))

    def extend(self, count: int, allocator: PageAllocator) -> None:
        """To `count` blocks."""
        blocks, per_page = self.blocks, self.group.per_page
        for _ in range(count - len(blocks)):
            if self._spare:
                blocks.append(blocks[-1] + 1)
                self._spare -= 1
            else:
                blocks.append(allocator.allocate() * per_page)
                self._spare = per_page - 1

    def slide(self, position: int) -> Sequence[int]:
        """Drops the blocks that no query from `position` on can see. Gives their pages."""
        first = self.group.first_needed(position)
        if first <= self.first:
            return ()
        passed = self.group.pages(self.blocks[self.first : first + 1])[:-1]
        self.blocks[self.first : first] = array("i", [MISSING]) * (first - self.first)
        self.first = first
        return passed


class SequenceKv:
    """A sequence's KV memory. Schedulers read `room` and `packed`, and pass the whole around."""

    __slots__ = ("packed", "room", "slots", "tables")

    def __init__(self, tables: list[BlockTable]) -> None:
        self.tables = tables
        self.room = 0  # the tokens that every group has blocks for
        self.slots = b""  # as int32: where its state is, in each recurrent layer
        self.packed = b""  # for a batch: the blocks as int32, group after group, and the slots

    def pack(self, block_size: int) -> None:
        count = min(len(table.blocks) for table in self.tables)
        self.room = count * block_size
        self.packed = b"".join([table.blocks[:count] for table in self.tables]) + self.slots
