"""The cache manager of a model that has recurrent layers beside its attention.

A sequence has a slot in each such layer, in the same pages as its KV, and no other sequence shares
it. State cannot be cut back to an earlier token, so a prefix is of use only where a snapshot of
it was kept. Those are taken where the prompts that wait will branch off.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from model_runtime.cache.keys import TOKEN_BYTES, key_of
from model_runtime.cache.manager import CacheManager, Match, pages_for
from model_runtime.cache.prefix_cache import MISSING, Node
from model_runtime.cache.snapshots import Snapshot, SnapshotCache
from model_runtime.cache.tables import SequenceKv
from model_runtime.cache.waiting import WaitingPrompts
from model_runtime.step.batch import Batch, Segment
from model_specs.sizes.cache_layout import Paging, StatePaging

# The tokens of prefill that a snapshot must be expected to save. Writing one and reading it back
# costs about two. Each wave has its own launches in each layer, so more than a few must save more.
_WORTH_TAKING, _WORTH_A_WAVE, _USUAL_WAVES = 3, 64, 4
# Those that waiting prompts will use are kept from eviction, in up to one part in so many of the
# pool. They take the place of rows, so this asks more of them.
_KEPT_PART, _WORTH_KEEPING = 16, 12


def pages_with_state(blocks: int, pagings: Sequence[Paging], state: StatePaging) -> int:
    """As `pages_for`, with the state of a row and of its source, and the kept snapshots' part."""
    pages = pages_for(blocks, pagings) + 2 * state.pages
    return pages + max(_kept_pages(pagings, state), -(-pages // (_KEPT_PART - 1)))


def _kept_pages(pagings: Sequence[Paging], state: StatePaging) -> int:
    """Of one kept snapshot: its slots, and the last two blocks of its prefix."""
    return state.pages + 2 * len(pagings)


@dataclass(slots=True)
class _Prefill:
    """A prompt with chunks left."""

    source: Snapshot | None  # where its state is, if not in its own slots. It shares the pages
    last_snapshot: int  # the position
    known: int  # as in its match


class HybridCacheManager(CacheManager):
    _prefix_cache_type = SnapshotCache
    _prefixes: SnapshotCache

    def __init__(
        self,
        pages: int,
        block_size: int,
        pagings: Sequence[Paging],
        state: StatePaging,
        sharing: bool = True,
    ) -> None:
        super().__init__(pages, block_size, pagings, sharing)
        self._state, self.state_pages = state, state.pages
        self._waiting = WaitingPrompts()
        self._prefills: dict[SequenceKv, _Prefill] = {}
        self._most_kept = max(pages // _KEPT_PART // _kept_pages(pagings, state), 1)
        self._kept: dict[Snapshot, list[int]] = {}  # with the pages that each holds
        self._in_step: dict[Snapshot, None] = {}  # read or written by the step being scheduled
        self._queue_changed = False
        if sharing:  # so no row ever waits for a kept snapshot to go
            self._room -= self._most_kept * _kept_pages(pagings, state)

    # The prefix cache

    def match(self, tokens: list[int], sparse: bool, final_length: int) -> Match:
        path, size = self._prefixes.path(tokens, sparse), self.block_size
        end = (len(path) - 1) * size
        known = end + self._prefixes.nearest(path[-1], tokens[end : end + size])[0]
        for count in range(self._resumable(path), -1, -1):
            start = count * size
            snapshot = self._prefixes.latest(path[count], tokens[start : start + size - 1])
            if snapshot and self._resumable(path[: count + 1]) == count:
                tables = self._cached(path[: count + 1], start)
                if self._too_scattered(tables, final_length):
                    break
                position = start + len(snapshot.tail)
                return Match(tables, position, snapshot.partial, snapshot=snapshot, known=known)
        return Match(self._cached(path[:1], 0), known=known)

    def enqueue(self, prompt: list[int]) -> None:
        if self._sharing:
            self._waiting.add(key_of(prompt[:-1]))

    def dequeue(self, prompt: list[int]) -> None:
        if self._sharing:
            self._waiting.remove(key_of(prompt[:-1]))
            self._queue_changed = True

    def forget_all(self, last_stale: int) -> None:
        self._keep([])
        super().forget_all(last_stale)

    # What things cost

    def cost(self, match: Match, length: int) -> int:
        return super().cost(match, length) + self.state_pages

    def prefill_cost(self, match: Match, length: int, chunk: int) -> int:
        """With room for one snapshot, or a pool that is always full would never get its first."""
        source = match.snapshot.pages if match.snapshot else ()
        idle = sum([not self._pages.users[page] for page in source])
        state = idle + (1 + self._sharing) * self.state_pages
        return min(super().prefill_cost(match, length, chunk) + state, self._room)

    def fork_cost(self) -> int:
        return super().fork_cost() + self.state_pages

    # A sequence's life

    def start_prefill(self, match: Match, length: int, batch: Batch) -> SequenceKv:
        if match.snapshot:
            self._pages.share(match.snapshot.pages)
        kv = self._with_slots(super().start_prefill(match, length, batch))
        self._prefills[kv] = _Prefill(match.snapshot, match.tokens, match.known)
        return kv

    def add_chunk(
        self, batch: Batch, kv: SequenceKv, tokens: list[int], sparse: bool, attempt: int
    ) -> None:
        """Cuts the chunk into segments, of which all but the last end in a snapshot."""
        super().add_chunk(batch, kv, tokens, sparse, attempt)
        prefill, end = self._prefills[kv], batch.lengths[-1]
        position, offset = end - batch.chunk_sizes[-1], len(batch.tokens) - batch.decodes - end
        slots, wave = kv.slots if position else b"", 0
        if source := prefill.source:
            slots, wave, prefill.source = source.slots, source.wave, None
            self._borrowed += source.pages
            self._in_step[source] = None
        if self._sharing and attempt > self._last_stale:
            for snapshot in self._take_snapshots(kv, tokens, position, end, wave):
                cut = len(snapshot.prefix) // TOKEN_BYTES
                segment = Segment(wave, offset + position, cut - position, slots, snapshot.slots)
                batch.segments.append(segment)
                position, slots, wave = cut, snapshot.slots, snapshot.wave
                if cut == end:
                    prefill.source = snapshot
                    self._pages.share(snapshot.pages)
        if position < end:
            batch.segments.append(Segment(wave, offset + position, end - position, slots, kv.slots))
        if end == len(tokens):
            del self._prefills[kv]

    def start_arrival(
        self, match: Match, length: int
    ) -> tuple[SequenceKv, list[tuple[int, list[int]]]]:
        kv, wanted = super().start_arrival(match, length)
        return self._with_slots(kv), [*wanted, (0, _ints(kv.slots))]

    def fork(self, kv: SequenceKv, length: int, batch: Batch) -> SequenceKv:
        """`kv` must have exactly `length` tokens in its state."""
        forked = self._with_slots(super().fork(kv, length, batch))
        batch.slot_copies.update(zip(_ints(forked.slots), _ints(kv.slots), strict=True))
        return forked

    def held_blocks(self, kv: SequenceKv) -> list[list[int]]:
        return [*super().held_blocks(kv), _ints(kv.slots)]

    def release(self, kv: SequenceKv) -> None:
        super().release(kv)
        self._pages.release(self._slot_pages(kv.slots))
        if (prefill := self._prefills.pop(kv, None)) and prefill.source:
            self._pages.release(prefill.source.pages)

    def step_queued(self) -> None:
        if self._in_step or self._queue_changed:
            for snapshot in self._in_step:
                snapshot.wave = 0
            # A source that was held from an earlier step may have been forgotten since.
            find = self._prefixes.find
            used = (each for each in self._in_step if find(each.node, each.tail) is each)
            worths = {each: self._worth(each) for each in (*self._kept, *used)}
            worthy = [each for each, worth in worths.items() if worth >= _WORTH_KEEPING]
            self._keep(sorted(worthy, key=lambda each: -worths[each])[: self._most_kept])
            self._in_step, self._queue_changed = {}, False
        super().step_queued()

    def _footprint(self, length: int) -> int:
        """A row's state comes from a snapshot, or from the row that it is forked from."""
        return super()._footprint(length) + 2 * self.state_pages

    # Slots

    def _new_slots(self) -> bytes:
        layers, per_page = self._state
        pages = [self._pages.allocate() for _ in range(self.state_pages)]
        return key_of([page * per_page + n for page in pages for n in range(per_page)][:layers])

    def _with_slots(self, kv: SequenceKv) -> SequenceKv:
        kv.slots = self._new_slots()
        kv.pack(self.block_size)
        return kv

    def _slot_pages(self, slots: bytes) -> list[int]:
        per_page = self._state.slots_per_page
        return [slot // per_page for slot in _ints(slots)[::per_page]]

    # Snapshots

    def _take_snapshots(
        self, kv: SequenceKv, tokens: list[int], start: int, end: int, wave: int
    ) -> list[Snapshot]:
        """Of the chunk from `start` to `end`, in order. Its first segment is in `wave`."""
        prefill, key, size = self._prefills[kv], key_of(tokens[:-1]), self.block_size
        if not (wanted := self._branch_points(key, prefill, start, end)):
            return []
        path = self._prefixes.path(tokens[:end], False)
        chosen: dict[int, tuple[Node, tuple[int, ...], bytes]] = {}
        for worth, position in sorted(wanted, reverse=True):
            crowded = wave + len(chosen) + 1 >= _USUAL_WAVES
            if self.state_pages > self.free or (crowded and worth < _WORTH_A_WAVE):
                break
            node, tail = path[position // size], tuple(tokens[position // size * size : position])
            if not self._prefixes.find(node, tail):
                chosen[position] = node, tail, self._new_slots()
        taken: list[Snapshot] = []
        for position, (node, tail, slots) in sorted(chosen.items()):
            partial = tuple(table.blocks[position // size] for table in kv.tables if tail)
            tail_pages, slot_pages = self._block_pages(partial), self._slot_pages(slots)
            self._borrowed += slot_pages
            self._borrow(tail_pages)
            snapshot = Snapshot(
                prefix=key[: position * TOKEN_BYTES],
                node=node,
                tail=tail,
                partial=partial,
                slots=slots,
                pages=tail_pages + slot_pages,
                saves=position - prefill.last_snapshot,
                wave=wave + len(taken) + 1,
            )
            self._prefixes.add(snapshot)
            self._in_step[snapshot], prefill.last_snapshot = None, position
            taken.append(snapshot)
        return taken

    def _branch_points(
        self, key: bytes, prefill: _Prefill, start: int, end: int
    ) -> list[tuple[int, int]]:
        """The tokens that a snapshot would save, and its position, for those worth taking."""
        leaving = dict(self._waiting.branches(key, start))
        if prefill.known > start:  # where an earlier prompt has branched off, a later one may
            leaving[prefill.known] = leaving.get(prefill.known, 0) + 1
        points, users = [], 0
        for position, before in pairwise([*sorted(leaving, reverse=True), prefill.last_snapshot]):
            users += leaving[position]  # with those that got no snapshot further on
            if (worth := users * (position - before)) >= _WORTH_TAKING:
                points.append((worth, position))
                users = 0
        return [(worth, position) for worth, position in points if position <= end]

    def _worth(self, snapshot: Snapshot) -> int:
        return snapshot.saves * len(self._waiting.sharing(snapshot.prefix))

    def _keep(self, snapshots: list[Snapshot]) -> None:
        before, self._kept = self._kept, {}
        for snapshot in snapshots:
            if (pages := before.pop(snapshot, None)) is None:
                # The blocks before these are common to more rows, and so are seldom idle.
                blocks = snapshot.node.blocks
                pages = snapshot.pages + self._block_pages(() if MISSING in blocks else blocks)
                self._pages.share(pages)
            self._kept[snapshot] = pages
        for pages in before.values():
            self._pages.release(pages)


def _ints(packed: bytes) -> list[int]:
    return array("i", packed).tolist()
