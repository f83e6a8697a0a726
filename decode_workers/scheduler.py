"""The decode stage's scheduler: admit, batch continuously, preempt, finish."""

import logging
import time
from collections import deque
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import takewhile

from decode_workers.forecast import Forecast, LengthEstimator
from decode_workers.incoming import IncomingKv
from decode_workers.pacer import Pacer
from decode_workers.running import Running, Scheduled
from decode_workers.sequence import Sequence
from kv_transfer.puller import Pulled
from model_runtime.cache.manager import CacheManager
from model_runtime.cache.tables import SequenceKv
from model_runtime.step.loop import Output, Step, Take
from protocol.messages import Decoding, Preempted
from tokenization.sequences import ChoiceState, Report, SequenceGroup

log = logging.getLogger(__name__)

_CHECKPOINT_SECONDS = 2.0
# A batch that was full admits more once a share of it has ended, or else after so many steps.
_REFILL_SHARE, _BRIEF_REFILL_SHARE, _REFILL_STEPS = 1 / 64, 1 / 8, 64
# A brief step starts so many times the choices that would keep the batch full, or else this many.
_FORK_PACE, _FEWEST_FORKS = 1.25, 16


class DecodeScheduler:
    def __init__(
        self,
        cache: CacheManager,
        incoming: IncomingKv,
        pacer: Pacer,
        report: Report,
        max_sequences: int,
        evict_held: Callable[[], bool],
        brief_steps: bool = False,
    ) -> None:
        """`evict_held` frees KV that this worker's prefill stage holds, if it holds any.

        `brief_steps` hide little of the host's work. More prompts then start together, and the
        choices of one prompt start a few in each step.
        """
        self._brief_steps = brief_steps
        self._refill_share = _BRIEF_REFILL_SHARE if brief_steps else _REFILL_SHARE
        # For so many more steps, nothing is admitted while there are more rows than this.
        self._refill_steps, self._refill_rows = 0, 0
        # The last sequence group had so many choices that it was a refill by itself. The next is
        # then admitted that much early, or seats would stand empty during its prefill.
        self._admits_early = False
        self._cache, self._incoming, self._report = cache, incoming, report
        self._max_sequences, self._evict_held = max_sequences, evict_held
        # Their KV is here, but some of their choices have not begun.
        self._ready: deque[tuple[SequenceGroup, SequenceKv]] = deque()
        self._running = Running(max_sequences)
        self._batched: Scheduled | None = None  # the rows of the last batch
        self._lengths = LengthEstimator()
        self._pacer = pacer
        self._checkpoint_at = 0.0
        self._booked_out = False  # the free pages are all needed by what runs already
        self._pages_wanted = 0  # by an urgent sequence group that the last round could not start
        self._has_shifts = False  # some sequence has had images that shift its positions
        self._preemptions = 0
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
        take = partial(self._push, self._seat(choice, kv, row), len(step.draws))
        step.draws.append(choice)
        step.rows.append(row)
        self._report(Decoding(choice.seq_group.attempt, 0))
        return take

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

    def ask_for_pages(self, count: int) -> None:
        """For an urgent sequence group. The next round preempts others, if it may."""
        if self._may_displace():
            self._pages_wanted = count

    def admission(self, promised: list[SequenceGroup]) -> Callable[[SequenceGroup, int], bool]:
        """Tests, for one step only, whether a sequence group with so many new pages will fit."""
        coming = [*promised, *self._incoming.pulling, *(seq_group for seq_group, _ in self._ready)]
        taken = len(self._running) + sum(len(g.choices) for g in coming)
        refill = int(self._max_sequences * self._refill_share)
        most = self._max_sequences + (refill if self._admits_early else 0)
        if (seats := most - taken) <= 0:
            self._filled_up(most)
        if seats <= 0 or (self._refill_steps > 0 and taken > self._refill_rows):
            return lambda seq_group, cost: seq_group.urgent and self._has_pages_for_urgent(cost)
        self._refill_steps = 0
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
                self._filled_up(most - max(seats, 0))
                return False
            ticks = self._ticks(seq_group)
            growth, steps = growth_of(cost, ticks), ticks * self._cache.block_size
            # Rows that end by themselves mix their ages unaided.
            alike = steps >= seq_group.max_tokens - 1 and not alone
            running, added = most - seats, float(growth[-1])  # NumPy's scalars are slow
            early = alike and self._pacer.holds_back(seq_group.backlog, running, cost, added)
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
            self._pacer.spend(cost, added * len(seq_group.choices), steps)
            self._admits_early = self._brief_steps and others >= max(refill, 1)
            seats, alone = seats - len(seq_group.choices), False
            return True

        return admits

    def offer(self, step: Step) -> Take | None:
        self._pacer.step()
        self._refill_steps -= 1
        # Rows that have ended stay in a batch that advances, and write to blocks that they have
        # given back. So nothing may be allocated for such a step.
        if step.repeats and self._batched and (going_on := self._running.advance(self._batched)):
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

        self._batched = scheduled = self._running.schedule(step.batch)
        if self._has_shifts:
            images = (choice.seq_group.images for choice in self._running.choices(scheduled))
            step.batch.shifts = {row: each.shift for row, each in enumerate(images) if each}
        return self._draw(step, scheduled) if len(scheduled.seats) else None

    def _filled_up(self, rows: int) -> None:
        """Prompts will start together, so that the steps between them replay graphs.

        Unless steps are brief, they do not wait for memory, since each row then counts.
        """
        if (self._brief_steps or rows >= self._max_sequences) and not self._admits_early:
            self._refill_steps = _REFILL_STEPS
            self._refill_rows = rows - int(rows * self._refill_share)

    def _draw(self, step: Step, scheduled: Scheduled) -> Take:
        self._running.draw(step, scheduled)
        return partial(self._take, scheduled)

    def _grow(self) -> None:
        """Gives a block to each sequence that has filled its last, at the youngest's expense."""
        for sequence, length, wanted in self._running.short_of_blocks(1):
            while sequence.live:
                self._cache.grow(sequence.kv, length, wanted)
                self._running.note_blocks(sequence)
                if length < sequence.kv.room or not self._make_room():
                    break

    def _grow_ahead(self, steps: int) -> None:
        """Gives out the blocks for a round's steps, as far as they are free."""
        for sequence, length, wanted in self._running.short_of_blocks(steps):
            self._cache.grow(sequence.kv, length, wanted)
            self._running.note_blocks(sequence)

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
        youngest = self._running[-1]
        self._end(youngest)
        self._preemptions += 1
        if self._preemptions.bit_count() == 1:
            log.info(
                "preemption number %d: a sequence goes back through prefill", self._preemptions
            )
        if checkpoint := youngest.checkpoint():
            self._report(checkpoint)
        self._report(Preempted(youngest.choice.seq_group.attempt, [youngest.choice.index]))

    def _seat(self, choice: ChoiceState, kv: SequenceKv, row: int = -1) -> Sequence:
        if (images := choice.seq_group.images) and images.shift:
            self._has_shifts = True
        return self._running.add(choice, kv, self._cache.shared_tokens(kv), row)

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
        cache, forecast, forks = self._cache, None, 0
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
                if (forks := forks + 1) > self._most_forks(seq_group) * step.steps_left:
                    return
                if forecast is None:
                    forecast = self._forecast()
                    growth_of = lru_cache(None)(forecast.growth)
                force = not self._running or (seq_group.urgent and self._may_displace())
                if not forecast.claim(cost, growth_of(0, self._ticks(seq_group)), force):
                    return
                kv = cache.fork(kv, length, step.batch)
            self._seat(ChoiceState(seq_group, index), kv)

    def _most_forks(self, seq_group: SequenceGroup) -> int:
        """For one step. Choices end as gradually as they start, which evens out the host's work."""
        if seq_group.urgent or not self._brief_steps:
            return self._max_sequences
        steps = max(self._lengths.remaining(seq_group, 1), 1)
        return max(int(_FORK_PACE * self._max_sequences / steps), _FEWEST_FORKS)

    def _take(self, scheduled: Scheduled, output: Output) -> None:
        kept, others = self._running.take(scheduled, output.tokens)
        self.generated_tokens += kept
        for draw, sequence in others:
            self._push(sequence, draw, output)
        if time.monotonic() >= self._checkpoint_at:
            self._checkpoint_at = time.monotonic() + _CHECKPOINT_SECONDS
            for sequence in self._running:
                self._running.catch_up(sequence)
                if checkpoint := sequence.checkpoint():
                    self._report(checkpoint)

    def _push(self, sequence: Sequence, draw: int, output: Output) -> None:
        if sequence.live:
            choice = sequence.choice
            self.generated_tokens += 1
            if choice.push(output.tokens[draw], output.scores.get(draw)):
                self._lengths.learn(choice.seq_group, len(choice.generation.tokens))
                self._report(choice)
                self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        # A step in flight may still write to these blocks, but their next user comes after it.
        self._running.remove(sequence)
        self._cache.release(sequence.kv)

    def _forecast(self) -> Forecast:
        size, running = self._cache.block_size, self._running
        remaining = self._lengths.all_remaining(*running.progress())
        return Forecast(self._cache, -(-remaining // size), running.own_room() // size)

    def _ticks(self, seq_group: SequenceGroup) -> int:
        generated = len(next(iter(seq_group.choices.values())).tokens)
        return self._cache.blocks_for(self._lengths.remaining(seq_group, generated))
