"""The decode stage's scheduler: admit, batch continuously, preempt, finish."""

import time
from bisect import insort
from collections import deque
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import takewhile

from decode_workers.forecast import Forecast, LengthEstimator
from decode_workers.incoming import IncomingKv
from decode_workers.pacer import Pacer
from decode_workers.sequence import Sequence
from kv_transfer.puller import Pulled
from model_runtime.cache.manager import CacheManager
from model_runtime.cache.tables import SequenceKv
from model_runtime.step.loop import Output, Step, Take
from protocol.messages import Decoding, Preempted
from tokenization.sequences import ChoiceState, Report, SequenceGroup

_CHECKPOINT_SECONDS = 2.0


class DecodeScheduler:
    def __init__(
        self,
        cache: CacheManager,
        incoming: IncomingKv,
        pacer: Pacer,
        report: Report,
        max_sequences: int,
        evict_held: Callable[[], bool],
        refill: float = 0.0,
    ) -> None:
        """`evict_held` frees KV that this worker's prefill stage holds, if it holds any.

        Once the batch is full, the share `refill` of it must end before more is admitted. Prompts
        then start together, and the steps between them only decode.
        """
        self._refill, self._refill_at = refill, max_sequences
        self._cache, self._incoming, self._report = cache, incoming, report
        self._max_sequences, self._evict_held = max_sequences, evict_held
        # Their KV is here, but some of their choices have not begun.
        self._ready: deque[tuple[SequenceGroup, SequenceKv]] = deque()
        self._running: list[Sequence] = []  # the oldest first
        self._batched: list[Sequence] = []  # the rows of the last batch
        self._lengths = LengthEstimator()
        self._pacer = pacer
        self._checkpoint_at = 0.0
        self._booked_out = False  # the free pages are all needed by what runs already
        self._pages_wanted = 0  # by an urgent sequence group that the last round could not start
        self._has_shifts = False  # some sequence has had images that shift its positions
        self.generated_tokens = 0

    @property
    def window(self) -> int:
        """What could start soon. The rest waits in the coordinator, for whichever group is free."""
        room = 0 if self._booked_out else int(self._cache.free / self._incoming.typical_pages)
        return max(min(room, self._max_sequences - len(self._running), 256), 4)

    @property
    def starved(self) -> bool:
        """It has sequence groups, but memory to run none of them."""
        return not self._running and bool(self._incoming.waiting)

    def accept(self, seq_group: SequenceGroup, kv: SequenceKv, kv_bytes: int = 0) -> None:
        (self._ready.appendleft if seq_group.urgent else self._ready.append)((seq_group, kv))
        self._report(Decoding(seq_group.attempt, kv_bytes))

    def adopt(self, step: Step, choice: ChoiceState, kv: SequenceKv) -> Take | None:
        """Takes over the choice of the step's last chunk, to decode in the rest of the round."""
        if len(self._running) >= self._max_sequences:
            return None
        row = len(step.batch.lengths) - 1
        sequence = Sequence(choice, kv, self._cache.shared_tokens(kv), row)
        self._seat(sequence)
        self._report(Decoding(choice.seq_group.attempt, 0))
        return self._draw(step, [sequence])

    def pulled(self, pulled: Pulled) -> None:
        if arrived := self._incoming.finish(pulled):
            self.accept(*arrived, pulled.kv_bytes)

    def abort(self, is_aborted: Callable[[int], bool]) -> None:
        self._incoming.abort(is_aborted)
        for seq_group, kv in self._ready:
            if is_aborted(seq_group.attempt):
                self._cache.release(kv)
        self._ready = deque(each for each in self._ready if not is_aborted(each[0].attempt))
        for sequence in self._running:
            if is_aborted(sequence.choice.seq_group.attempt):
                self._end(sequence)
        self._running = [sequence for sequence in self._running if sequence.live]

    def ask_for_pages(self, count: int) -> None:
        """For an urgent sequence group. The next round preempts others, if it may."""
        if self._may_displace():
            self._pages_wanted = count

    def admission(self, promised: list[SequenceGroup]) -> Callable[[SequenceGroup, int], bool]:
        """Tests, for one step only, whether a sequence group with so many new pages will fit."""
        coming = [*promised, *self._incoming.pulling, *(seq_group for seq_group, _ in self._ready)]
        taken = len(self._running) + sum(len(g.choices) for g in coming)
        if (seats := self._max_sequences - taken) <= 0:
            self._filled_up(self._max_sequences)
        if seats <= 0 or taken > self._refill_at:
            return lambda seq_group, cost: seq_group.urgent and self._has_pages_for_urgent(cost)
        self._refill_at = self._max_sequences
        forecast = self._forecast()
        growth_of = lru_cache(None)(forecast.growth)  # a step can start hundreds of like rows
        for seq_group in coming:
            growth = growth_of(0, self._ticks(seq_group))
            forecast.claim(0, len(seq_group.choices) * growth, force=True)
        alone = not coming and not self._running

        def admits(seq_group: SequenceGroup, cost: int) -> bool:
            nonlocal seats, alone
            while alone and cost > self._cache.free and self._evict_held():
                pass
            if seq_group.urgent and self._may_displace():
                return self._has_pages_for_urgent(cost)
            if (seats <= 0 and not seq_group.urgent) or cost > self._cache.free:
                self._filled_up(self._max_sequences - max(seats, 0))
                return False
            ticks = self._ticks(seq_group)
            growth, steps = growth_of(cost, ticks), ticks * self._cache.block_size
            # Rows that end by themselves mix their ages unaided.
            alike = steps >= seq_group.max_tokens - 1 and not alone
            running = self._max_sequences - seats
            early = alike and self._pacer.holds_back(seq_group.backlog, running, cost, growth[-1])
            # One choice must fit; a sequence group's others start as room appears.
            self._booked_out = early or not forecast.claim(cost, growth, force=alone)
            if self._booked_out:
                if not early:
                    self._filled_up(running)
                return False
            if others := len(seq_group.choices) - 1:
                forecast.claim(
                    others * self._cache.fork_cost(), others * growth_of(0, ticks), force=True
                )
            if ticks == 1:  # charging a short answer for a whole tick would idle the pool
                steps = min(steps, seq_group.max_tokens + 1)
            self._pacer.spend(cost, growth[-1] * len(seq_group.choices), steps)
            seats, alone = seats - len(seq_group.choices), False
            return True

        return admits

    def offer(self, step: Step) -> Take | None:
        self._pacer.step()
        if step.repeats and (going_on := self._advance()):
            step.batch.advance = True
            return self._draw(step, going_on)
        self._grow()
        if step.opens_round:
            wanted, self._pages_wanted = self._pages_wanted, 0
            if wanted or (self._ready and self._ready[0][0].urgent):
                self._make_way(wanted)
            self._begin_choices(step, only_urgent=wanted > 0)
        if step.steps_left > 1:
            self._grow_ahead(step.steps_left)
        if step.opens_round and self._incoming.waiting:
            self._incoming.start(self.admission([]))

        batch = step.batch
        scheduled: list[Sequence] = []
        for sequence in self._running:
            if sequence.fed == sequence.end or sequence.length == sequence.kv.room:
                continue  # its last token is on the way, or it waits for a block
            tokens = sequence.choice.generation.tokens
            known = sequence.fed < len(tokens)
            batch.tokens.append(tokens[sequence.fed] if known else -1 - sequence.row)
            sequence.row = len(scheduled)
            sequence.fed += 1
            sequence.length += 1
            scheduled.append(sequence)
        batch.lengths += [sequence.length for sequence in scheduled]
        batch.tables += [sequence.kv.packed for sequence in scheduled]
        if self._has_shifts:
            images = (sequence.choice.seq_group.images for sequence in scheduled)
            batch.shifts = {row: each.shift for row, each in enumerate(images) if each}
        self._batched = scheduled
        return self._draw(step, scheduled) if scheduled else None

    def _filled_up(self, rows: int) -> None:
        if wait_for := int(rows * self._refill):
            self._refill_at = rows - wait_for

    def _advance(self) -> list[Sequence]:
        """The last step's rows that go on, each a token further; none if one lacks a block.

        Rows that have ended stay in the batch, and write to blocks that they have given back. So
        nothing may be allocated for such a step.
        """
        going_on = [s for s in self._batched if s.live and s.fed < s.end]
        if any(s.length == s.kv.room for s in going_on):
            return []
        for sequence in going_on:
            sequence.fed += 1
            sequence.length += 1
        return going_on

    def _draw(self, step: Step, sequences: list[Sequence]) -> Take:
        take = partial(self._take, sequences, len(step.draws))
        step.draws += [sequence.choice for sequence in sequences]
        step.rows += [sequence.row for sequence in sequences]
        return take

    def _grow(self) -> None:
        """Gives a block to each sequence that has filled its last, at the youngest's expense."""
        for s in [s for s in self._running if s.length == s.kv.room and s.fed < s.end]:
            while s.live:
                self._cache.grow(s.kv, s.length, s.length + 1)
                if s.length < s.kv.room or not self._make_room():
                    break

    def _grow_ahead(self, steps: int) -> None:
        """Gives out the blocks for a round's steps, as far as they are free."""
        for s in self._running:
            if (last := s.length + min(steps, s.end - s.fed)) > s.kv.room:
                self._cache.grow(s.kv, s.length, last)

    def _make_room(self) -> bool:
        """Sends something back through prefill. The oldest sequence stays, so work advances."""
        if len(self._running) > 1:
            self._preempt_youngest()
        elif len(self._ready) > (not self._running):
            seq_group, kv = self._ready.pop()
            self._report(Preempted(seq_group.attempt, list(seq_group.choices)))
            self._cache.release(kv)
        else:
            return self._evict_held()
        return True

    def _preempt_youngest(self) -> None:
        youngest = self._running.pop()
        if checkpoint := youngest.checkpoint():
            self._report(checkpoint)
        self._report(Preempted(youngest.choice.seq_group.attempt, [youngest.choice.index]))
        self._end(youngest)

    def _seat(self, sequence: Sequence) -> None:
        """Urgent sequences count as older than all others, and so are preempted last."""
        if (images := sequence.choice.seq_group.images) and images.shift:
            self._has_shifts = True
        if sequence.urgent:
            insort(self._running, sequence, key=lambda each: not each.urgent)
        else:
            self._running.append(sequence)

    def _may_displace(self) -> bool:
        """Urgent sequences push others out only while they are at most half of those that run."""
        return bool(self._running) and not self._running[len(self._running) // 2].urgent

    def _has_pages_for_urgent(self, cost: int) -> bool:
        if cost > self._cache.free:
            self.ask_for_pages(cost)
        return cost <= self._cache.free

    def _make_way(self, pages: int) -> None:
        """Frees `pages`, and a seat and a block for each urgent choice that is ready."""
        ready = takewhile(lambda each: each[0].urgent, self._ready)
        seated = sum(sequence.urgent for sequence in self._running)
        allowed = max(len(self._running) // 2 + 1 - seated, 0)
        seats = min(sum(len(seq_group.choices) for seq_group, _ in ready), allowed)
        pages += seats * self._cache.fork_cost()
        while self._may_displace() and (
            len(self._running) + seats > self._max_sequences or self._cache.free < pages
        ):
            self._preempt_youngest()

    def _begin_choices(self, step: Step, only_urgent: bool) -> None:
        cache, forecast = self._cache, None
        while self._ready and len(self._running) < self._max_sequences:
            seq_group, kv = self._ready[0]
            if only_urgent and not seq_group.urgent:
                return
            index, generation = next(iter(seq_group.choices.items()))
            length = len(seq_group.prompt_ids) + len(generation.tokens) - 1
            last = len(seq_group.choices) == 1  # it takes over the sequence group's own KV
            cost = cache.growth_cost(kv, length + 1) if last else cache.fork_cost()
            while cost > cache.free and not self._running and self._make_room():
                pass
            if cost > cache.free:
                return
            if last:
                self._ready.popleft()
                cache.grow(kv, length, length + 1)
            else:
                forecast = forecast or self._forecast()
                force = not self._running or (seq_group.urgent and self._may_displace())
                if not forecast.claim(cost, forecast.growth(0, self._ticks(seq_group)), force):
                    return
                kv = cache.fork(kv, length, step.batch)
            self._seat(Sequence(ChoiceState(seq_group, index), kv, cache.shared_tokens(kv)))

    def _take(self, scheduled: list[Sequence], first_draw: int, output: Output) -> None:
        tokens, scores, ended = output.tokens, output.scores, False
        for draw, sequence in enumerate(scheduled, first_draw):
            if sequence.live:
                self.generated_tokens += 1
                if sequence.choice.push(tokens[draw], scores.get(draw)):
                    self._lengths.learn(sequence.choice.seq_group, sequence.fed)
                    self._report(sequence.choice)
                    self._end(sequence)
                    ended = True
        if ended:
            self._running = [sequence for sequence in self._running if sequence.live]
        if time.monotonic() >= self._checkpoint_at:
            self._checkpoint_at = time.monotonic() + _CHECKPOINT_SECONDS
            for checkpoint in filter(None, map(Sequence.checkpoint, self._running)):
                self._report(checkpoint)

    def _end(self, sequence: Sequence) -> None:
        # A step in flight may still write to these blocks, but their next user comes after it.
        sequence.live = False
        self._cache.release(sequence.kv)

    def _forecast(self) -> Forecast:
        cache, remaining = self._cache, self._lengths.remaining
        return Forecast(
            cache,
            [cache.blocks_for(remaining(s.choice.seq_group, s.fed + 1)) for s in self._running],
            [(s.kv.room - s.shared) // cache.block_size for s in self._running],
        )

    def _ticks(self, seq_group: SequenceGroup) -> int:
        generated = len(next(iter(seq_group.choices.values())).tokens)
        return self._cache.blocks_for(self._lengths.remaining(seq_group, generated))
