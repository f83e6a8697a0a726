"""The schedulers' one door to KV memory: what a row costs, and how it starts, grows and ends.

Costs are in pages. Behind the door, each group of layers has blocks of its own, and a group with
a sliding window gives back those that the window has passed.
"""

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from model_runtime.cache.pages import PageAllocator
from model_runtime.cache.prefix_cache import MISSING, Node, PrefixCache
from model_runtime.cache.snapshots import Snapshot
from model_runtime.cache.tables import BlockGroup, BlockTable, SequenceKv
from model_runtime.step.batch import Batch
from model_specs.sizes.cache_layout import Paging

_SHORTEST_MATCH = 2  # unrelated prompts share a first token, which costs less to compute than copy
_LOOKAHEAD = 4  # waiting prompts
# A prefix that several rows have computed lies in more pages than it fills. This many are always
# allowed for, in a group with several blocks to a page.
_SCATTER = 3


def pages_for(blocks: int, pagings: Sequence[Paging]) -> int:
    """For so many blocks in each group, such that a row which is one block shorter always fits."""
    counts = (paging.blocks_per_page for paging in pagings)
    return sum(-(-blocks // count) + (_SCATTER + 1) * (count > 1) for count in counts)


class Match(NamedTuple):
    """What the prefix cache has of some tokens, in each group."""

    tables: list[BlockTable]  # of whole blocks
    tokens: int = 0  # that need no computing
    partial: Sequence[int] = ()  # blocks that begin with the tokens after the whole blocks
    frontier: Hashable = None  # equal for tokens whose first unknown whole block is the same
    # With recurrent layers: their state after `tokens`, and how far earlier prompts went alike.
    snapshot: Snapshot | None = None
    known: int = 0


class CacheManager:
    state_pages = 0  # that each sequence holds, whatever its length
    _prefix_cache_type = PrefixCache

    def __init__(
        self,
        pages: int,
        block_size: int,
        pagings: Sequence[Paging],
        sharing: bool = True,
        longest_dense: int | None = None,
    ) -> None:
        self.total, self.block_size = pages, block_size
        self._room = pages  # that a row can count on when it is alone
        self.groups = [BlockGroup(paging, block_size) for paging in pagings]
        self._sharing, self._longest_dense = sharing, longest_dense
        self._slides = any(group.window for group in self.groups)
        self._prefixes = self._prefix_cache_type(
            block_size, [group.per_page for group in self.groups]
        )
        self._pages = PageAllocator(pages, self._prefixes)
        self._borrowed: list[int] = []  # pages that the step being scheduled is the last to read
        self._last_stale = -1  # attempts up to this one may have KV from before the model changed

    @property
    def free(self) -> int:
        return self._pages.free

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def longest(self, context: int) -> int:
        """The longest sequence that is sure to fit when it is alone."""
        room = self._room - sum(_SCATTER for group in self.groups if group.per_page > 1)
        return bisect_right(range(1, context + 1), room, key=self._footprint)

    def is_sparse(self, prompt: list[int]) -> bool:
        """Whether the prompt's KV comes from sparse prefill. Every group judges alike."""
        return self._longest_dense is not None and len(prompt) > self._longest_dense

    # The prefix cache

    def match(self, tokens: list[int], sparse: bool, final_length: int) -> Match:
        """The longest prefix that prefill can go on from, for a row that may grow so long."""
        path, size = self._prefixes.path(tokens, sparse), self.block_size
        count = self._resumable(path)
        end = count * size
        tables = self._cached(path[: count + 1], end)
        if self._too_scattered(tables, final_length):
            return Match(self._cached(path[:1], 0))
        same, partial = self._prefixes.nearest(path[count], tokens[end : end + size])
        if not same or end + same < _SHORTEST_MATCH:
            return Match(tables, end)
        return Match(tables, end + same, tuple(partial))

    def match_arrival(self, tokens: list[int], sparse: bool, final_length: int) -> Match:
        """What need not be pulled of the KV that decoding after `tokens` will read."""
        path, size = self._prefixes.path(tokens, sparse), self.block_size
        tables = self._cached(path, len(tokens))
        if self._too_scattered(tables, final_length):
            tables = self._cached(path[:1], len(tokens))
        unknown = tuple(tokens[(len(path) - 1) * size : len(path) * size])
        shareable = self._sharing and len(unknown) == size
        return Match(tables, frontier=(path[-1], unknown) if shareable else None)

    def enqueue(self, prompt: list[int]) -> None:
        """The prompt waits for prefill, and will ask for a match. KV needs no such notice."""

    def dequeue(self, prompt: list[int]) -> None:
        """It has started, or never will."""

    def expect(self, prompts: Iterable[list[int]]) -> None:
        """Keeps the windows at which the next prompts will branch off.

        A long prefill gives back many more blocks, which would otherwise push these out. The plan
        puts rows with a common prefix side by side, so a few prompts are enough to look at.
        """
        if self._slides and self._sharing:
            for prompt in reversed(list(islice(prompts, _LOOKAHEAD))):
                match = self.match(prompt[:-1], self.is_sparse(prompt), len(prompt))
                self._pages.touch(
                    [*self._pages_of(match.tables), *self._block_pages(match.partial)]
                )

    def remember(self, kv: SequenceKv, tokens: list[int], sparse: bool, attempt: int) -> None:
        """Offers the KV of `tokens`, once it is written or queued ahead of any step to read it."""
        if self._sharing and attempt > self._last_stale:
            self._prefixes.insert(tokens, sparse, [table.blocks for table in kv.tables])

    def forget_all(self, last_stale: int) -> None:
        self._last_stale = last_stale
        self._pages.empty_cache()

    # What things cost

    def cost(self, match: Match, length: int) -> int:
        """The free pages that a sequence takes once it has `length` tokens."""
        count = self.blocks_for(length)
        return sum(self._cost(x, x.group.first_needed(length), count) for x in match.tables)

    def prefill_cost(self, match: Match, length: int, chunk: int) -> int:
        """The same at the most during its prefill, which gets slow with less."""
        count, ahead = self.blocks_for(length), min(self.blocks_for(chunk), self.total // 4)
        peaks = (
            self._cost(x, x.first, min(count, len(x.blocks) + x.group.span + ahead))
            for x in match.tables
        )
        return min(sum(peaks) + len(match.partial), self.total)

    def growth_cost(self, kv: SequenceKv, length: int) -> int:
        return sum(table.cost(self.blocks_for(length)) for table in kv.tables)

    def fork_cost(self) -> int:
        return len(self.groups)

    def shared_tokens(self, kv: SequenceKv) -> int:
        """How many of the first tokens take no memory that its end would free."""
        table, users = kv.tables[0], self._pages.users
        count, per_page = table.first, table.group.per_page
        for block in table.held:
            if users[block // per_page] <= 1:
                break
            count += 1
        return count * self.block_size

    # A sequence's life

    def start_prefill(self, match: Match, length: int, batch: Batch) -> SequenceKv:
        """Groups with no window get all their blocks now, so that the prompt is sure of them."""
        self._borrow(self._block_pages(match.partial))
        self._pages.share(self._pages_of(match.tables))
        kv, whole = SequenceKv(match.tables), len(match.tables[0].blocks)
        for table in kv.tables:
            count = whole + 1 if table.group.window else self.blocks_for(length)
            table.extend(count, self._pages)
        self._copy(batch, match.partial, kv, whole, match.tokens - whole * self.block_size)
        kv.pack(self.block_size)
        return kv

    def add_chunk(
        self, batch: Batch, kv: SequenceKv, tokens: list[int], sparse: bool, attempt: int
    ) -> None:
        """The batch's last chunk is of these tokens.

        Each layer writes all of a step's KV before it reads any, so even the next prompt in this
        step may use its blocks.
        """
        end = batch.lengths[-1]
        done = end if end == len(tokens) else end - end % self.block_size
        self.remember(kv, tokens[:done], sparse, attempt)

    def start_arrival(
        self, match: Match, length: int
    ) -> tuple[SequenceKv, list[tuple[int, list[int]]]]:
        """Also gives each group's blocks that are to be pulled, and how many come before them."""
        self._pages.share(self._pages_of(match.tables))
        kv, wanted = SequenceKv(match.tables), []
        for table in kv.tables:
            here = len(table.blocks)
            table.extend(self.blocks_for(length), self._pages)
            wanted.append((here - table.first, table.blocks[here:].tolist()))
        kv.pack(self.block_size)
        return kv, wanted

    def grow(self, kv: SequenceKv, position: int, length: int) -> None:
        """Raises `kv.room` to `length`, or as far as the free pages go.

        Every token before `position` is in a step that has been queued.
        """
        for table in kv.tables:
            self._pages.release(table.slide(position))
        for count in range(kv.room // self.block_size + 1, self.blocks_for(length) + 1):
            if sum([table.cost(count) for table in kv.tables]) > self._pages.free:
                break
            for table in kv.tables:
                table.extend(count, self._pages)
        kv.pack(self.block_size)

    def slide(self, kv: SequenceKv, position: int) -> None:
        """The step being scheduled takes the sequence to `position`. What its windows have passed
        by then is free once the step is queued."""
        for table in kv.tables:
            self._borrowed += table.slide(position)

    def fork(self, kv: SequenceKv, length: int, batch: Batch) -> SequenceKv:
        """Another sequence with the first `length` tokens of `kv`, and room for the next."""
        whole, rest = divmod(length, self.block_size)
        forked = SequenceKv(
            [BlockTable(x.group, x.first, x.blocks[x.first : whole]) for x in kv.tables]
        )
        self._pages.share(self._pages_of(forked.tables))
        for table in forked.tables:
            table.extend(whole + 1, self._pages)
        if rest:
            self._copy(batch, [table.blocks[whole] for table in kv.tables], forked, whole, rest)
        forked.pack(self.block_size)
        return forked

    def held_blocks(self, kv: SequenceKv) -> list[list[int]]:
        """Each group's blocks, from the first that is still needed."""
        return [list(table.held) for table in kv.tables]

    def release(self, kv: SequenceKv) -> None:
        for table in reversed(kv.tables):
            self._pages.release(table.pages)

    def step_queued(self) -> None:
        self._pages.release(self._borrowed)
        self._borrowed.clear()

    def _footprint(self, length: int) -> int:
        """The most pages that a decoding row holds, with one in each group for a copied block."""
        count = self.blocks_for(length)
        return sum(
            # A window can begin in the middle of a page.
            1 + group.pages_for(min(count, group.span + group.per_page - 1))
            for group in self.groups
        )

    def _resumable(self, path: list[Node]) -> int:
        """The most blocks after which every group has all that the next token sees."""
        if all(MISSING not in node.blocks for node in islice(path, 1, None)):
            return len(path) - 1
        best, whole_since = 0, [0] * len(self.groups)
        for count, node in enumerate(islice(path, 1, None), 1):
            pairs = zip(node.blocks, whole_since, strict=True)
            whole_since = [count if block == MISSING else since for block, since in pairs]
            needed = (group.first_needed(count * self.block_size) for group in self.groups)
            if all(since <= first for since, first in zip(whole_since, needed, strict=True)):
                best = count
        return best

    def _cached(self, path: list[Node], position: int) -> list[BlockTable]:
        """Each group's cached blocks in a row, from the first that is seen at `position`."""
        tables = []
        for number, group in enumerate(self.groups):
            first = group.first_needed(position)
            blocks = [node.blocks[number] for node in path[first + 1 :]]
            tables.append(BlockTable(group, first, blocks[: [*blocks, MISSING].index(MISSING)]))
        return tables

    def _too_scattered(self, tables: list[BlockTable], final_length: int) -> bool:
        """Whether the unused blocks of their pages could keep the row from its end."""
        packed = (x for x in tables if x.group.per_page > 1)
        waste = sum(len(x.pages) - len(x.held) // x.group.per_page for x in packed)
        return waste > 0 and waste + self._footprint(final_length) > self._room

    def _cost(self, table: BlockTable, first: int, count: int) -> int:
        """Of holding the blocks from `first` to `count`, given those of a match."""
        users, group = self._pages.users, table.group
        idle = sum([not users[page] for page in group.pages(table.blocks[first:])])
        return idle + group.pages_for(count - max(first, len(table.blocks)))

    def _pages_of(self, tables: list[BlockTable]) -> list[int]:
        return [page for table in tables for page in table.pages]

    def _block_pages(self, blocks: Sequence[int]) -> list[int]:
        """Of one block in each group, or of none."""
        pairs = zip(blocks, self.groups, strict=False)
        return [block // group.per_page for block, group in pairs]

    def _borrow(self, pages: list[int]) -> None:
        self._pages.share(pages)
        self._borrowed += pages

    def _copy(
        self, batch: Batch, sources: Sequence[int], kv: SequenceKv, index: int, tokens: int
    ) -> None:
        """Copies the first tokens of blocks that are borrowed, or in use for the whole step."""
        size = self.block_size
        for group, source in enumerate(sources):
            copies, target = batch.copies.setdefault(group, {}), kv.tables[group].blocks[index]
            for token in range(tokens):
                slot = source * size + token
                copies[target * size + token] = copies.get(slot, slot)
