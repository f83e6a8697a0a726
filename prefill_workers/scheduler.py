"""The prefill stage's scheduler: prompts in chunks, first tokens, and KV held for decode."""

import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from model_runtime.cache.manager import CacheManager
from model_runtime.cache.tables import SequenceKv
from model_runtime.step.batch import Scoring
from model_runtime.step.loop import Output, Step, Take
from prefill_workers.held import HeldKv
from prefill_workers.images import PromptImages
from protocol.messages import Failed, Handoff, Held, Preempted
from tokenization.sequences import ChoiceState, Report, SequenceGroup

_TILE = 256  # matrix products are fastest when a step's tokens are a multiple of this
# A sparse prompt's last tokens get dense attention. They tend to be the question, which looks at
# the text in ways that a search on other text has not seen.
DENSE_TAIL = 32


class LocalDecode(Protocol):
    """The decode stage of the same worker."""

    @property
    def starved(self) -> bool: ...

    def admission(self, promised: list[SequenceGroup]) -> Callable[[SequenceGroup, int], bool]:
        """Tests, for one step only, whether a sequence group with so many new pages will fit."""

    def ask_for_pages(self, count: int) -> None:
        """For an urgent sequence group. The next round preempts others, if it may."""

    def accept(self, seq_group: SequenceGroup, kv: SequenceKv) -> None: ...

    def adopt(self, step: Step, choice: ChoiceState, kv: SequenceKv) -> Take | None:
        """Takes over the choice of the step's last chunk, if it has a seat."""


@dataclass(eq=False, slots=True)
class Prompt:
    seq_group: SequenceGroup
    keep: bool
    tokens: list[int]  # with those of a resumed choice
    kv: SequenceKv
    scheduled: int  # tokens that are cached or in a step
    sparse: bool
    choices: list[ChoiceState] = field(default_factory=list)
    ticket: bytes = b""
    stalled: bool = False  # its windows found no memory to slide into

    @property
    def sparse_left(self) -> int:
        """The prompt's tail is dense, and so are a resumed choice's tokens, as in decode."""
        end = len(self.seq_group.prompt_ids) - DENSE_TAIL if self.sparse else 0
        return max(end - self.scheduled, 0)


@dataclass(slots=True)
class ChunkInFlight:
    prompt: Prompt
    first_draw: int | None = None  # set on a prompt's last chunk
    scoring: int | None = None
    adopted: Take | None = None  # decode has taken the prompt over


class PrefillScheduler:
    def __init__(
        self,
        cache: CacheManager,
        held: HeldKv,
        images: PromptImages,
        decode: LocalDecode,
        report: Report,
        chunk_size: int,
        max_sequences: int,
        ends_round: bool,
    ) -> None:
        """With `ends_round`, a step that has a chunk is its round's only one."""
        self._ends_round, self._images = ends_round, images
        self._cache, self._held, self._decode, self._report = cache, held, decode, report
        self._chunk_size, self._max_sequences = chunk_size, max_sequences
        self._waiting: deque[tuple[SequenceGroup, bool]] = deque()
        self._started: dict[int, Prompt] = {}
        self._unfinished: Prompt | None = None  # its next chunk opens the next step
        self._admits: Callable[[SequenceGroup, int], bool] | None = None
        self._typical_tokens = 256.0  # computed for one prompt
        self.computed_tokens = 0
        self.generated_tokens = 0

    @property
    def window(self) -> int:
        """Sequence groups for four steps: two under way, one waiting, and one on the wire."""
        return min(max(int(4 * self._chunk_size / self._typical_tokens), 4), 4096)

    def add(self, seq_group: SequenceGroup, keep: bool) -> None:
        if seq_group.images and (failure := self._images.add(seq_group)):
            self._report(Failed(seq_group.attempt, failure))
        else:
            self._enqueue(seq_group, keep, first=seq_group.urgent)

    def abort(self, is_aborted: Callable[[int], bool]) -> None:
        for seq_group, _ in self._waiting:
            if is_aborted(seq_group.attempt):
                self._dequeued(seq_group)
        self._waiting = deque(each for each in self._waiting if not is_aborted(each[0].attempt))
        for attempt in list(filter(is_aborted, self._started)):
            self._discard(self._started.pop(attempt))
        if self._unfinished and is_aborted(self._unfinished.seq_group.attempt):
            self._unfinished = None
        for attempt in list(filter(is_aborted, self._images.prompts)):
            self._images.forget(attempt)

    def evict(self) -> bool:
        """Gives up the youngest held KV, or else a prompt that waits for memory itself, so that
        decode can go on. False if there is neither."""
        if seq_group := self._held.youngest():
            self._held.release(seq_group.attempt)
            self._report(Preempted(seq_group.attempt, list(seq_group.choices)))
        elif (prompt := self._unfinished) and prompt.stalled:
            self._discard(self._started.pop(prompt.seq_group.attempt))
            self._enqueue(prompt.seq_group, prompt.keep, first=True)
            self._unfinished = None
        else:
            return False
        return True

    def offer(self, step: Step) -> Take | None:
        if not step.opens_round:
            return None
        budget = self._chunk_size
        if budget >= 4 * _TILE:
            budget -= len(step.batch.tokens) % _TILE
        self._admits = None
        if self._images.prompts and (failures := self._images.failures()):
            self.abort({each.attempt for each in failures}.__contains__)
            for failed in failures:
                self._report(failed)
        self._cache.expect(seq_group.keyed_ids for seq_group, _ in self._waiting)
        chunks: list[ChunkInFlight] = []
        while budget and len(chunks) < self._max_sequences:
            prompt = self._unfinished or self._start(step)
            if prompt is None:
                break
            start = prompt.scheduled
            wanted = min(budget, prompt.sparse_left or len(prompt.tokens) - start)
            if prompt.seq_group.images:
                size = self._images.grow(prompt.seq_group, prompt.kv, start, start + wanted) - start
            else:
                self._cache.grow(prompt.kv, start, start + wanted)
                size = min(wanted, prompt.kv.room - start)
            prompt.stalled = not size
            if size:
                chunks.append(self._schedule(step, prompt, size))
            budget = budget - size if size == wanted else 0
        if self._images.prompts:
            self._images.load_ahead(seq_group for seq_group, _ in self._waiting)
        decoding = step.batch.decodes or any(chunk.adopted for chunk in chunks)
        if chunks and (self._ends_round or not decoding):
            step.steps_left = 1
        return partial(self._take, chunks) if chunks else None

    def _enqueue(self, seq_group: SequenceGroup, keep: bool, first: bool) -> None:
        (self._waiting.appendleft if first else self._waiting.append)((seq_group, keep))
        if not _is_scored(seq_group):
            self._cache.enqueue(seq_group.keyed_ids)

    def _dequeued(self, seq_group: SequenceGroup) -> None:
        if not _is_scored(seq_group):
            self._cache.dequeue(seq_group.keyed_ids)

    def _start(self, step: Step) -> Prompt | None:
        """Starts the next prompt, if there is room for all of it."""
        if not self._waiting or self._decode.starved:
            return None
        cache, (seq_group, keep) = self._cache, self._waiting[0]
        tokens, sparse = seq_group.tokens_so_far(), cache.is_sparse(seq_group.prompt_ids)
        scored = _is_scored(seq_group)
        # A cached token has no logits, and the last one's are always needed.
        known = [] if scored else tokens[:-1]
        if not seq_group.images:
            match = cache.match(known, sparse, seq_group.final_length)
        elif (ready := self._images.match(seq_group, known, sparse)) is None:
            return None
        else:
            match = ready
        if (needed := cache.prefill_cost(match, len(tokens), self._chunk_size)) > cache.free:
            if seq_group.urgent:
                self._make_way(needed)
            return None
        if keep and not self._will_fit(seq_group, cache.cost(match, len(tokens))):
            return None

        self._waiting.popleft()
        self._dequeued(seq_group)
        kv, cached = cache.start_prefill(match, len(tokens), step.batch), match.tokens
        seq_group.cached_tokens = min(cached, len(seq_group.prompt_ids))
        seq_group.prompt_scores = [] if scored else None
        self._typical_tokens += (len(tokens) - cached - self._typical_tokens) / 16
        prompt = self._started[seq_group.attempt] = Prompt(
            seq_group, keep, tokens, kv, cached, sparse
        )
        return prompt

    def _make_way(self, needed: int) -> None:
        """Frees pages for an urgent prompt, which takes them in the next round."""
        while (held := self._held.youngest()) and not held.urgent and needed > self._cache.free:
            self.evict()
        if needed > self._cache.free:
            self._decode.ask_for_pages(needed)

    def _will_fit(self, seq_group: SequenceGroup, cost: int) -> bool:
        if seq_group.max_tokens <= 1:
            return True
        if self._admits is None:
            promised = [prompt.seq_group for prompt in self._started.values() if prompt.keep]
            self._admits = self._decode.admission(promised)
        return self._admits(seq_group, cost)

    def _schedule(self, step: Step, prompt: Prompt, size: int) -> ChunkInFlight:
        batch, seq_group, chunk = step.batch, prompt.seq_group, ChunkInFlight(prompt)
        start, end = prompt.scheduled, prompt.scheduled + size
        if seq_group.prompt_scores is not None and (
            targets := seq_group.prompt_ids[start + 1 : end + 1]
        ):
            chunk.scoring = len(batch.scorings)
            alternatives = seq_group.request.sampling.logprobs or 0
            batch.scorings.append(Scoring(len(batch.tokens), targets, alternatives))
        batch.tokens += prompt.tokens[start:end]
        batch.lengths.append(end)
        batch.tables.append(prompt.kv.packed)
        if prompt.sparse_left:
            batch.sparse_chunks.append(len(batch.chunk_sizes))
        batch.chunk_sizes.append(size)
        if seq_group.images:
            self._images.add_chunk(step, seq_group, start, end)
            if end == len(prompt.tokens):
                self._images.forget(seq_group.attempt)
        prompt.scheduled = end
        self.computed_tokens += size

        self._unfinished = prompt if end < len(prompt.tokens) else None
        self._cache.add_chunk(batch, prompt.kv, prompt.tokens, prompt.sparse, seq_group.attempt)
        self._cache.slide(prompt.kv, end)
        if self._unfinished is None:
            # The sequence group keeps its choices: decode rebuilds their state from their tokens.
            choices = dict(seq_group.choices)
            prompt.choices = [ChoiceState(seq_group, index) for index in choices]
            chunk.adopted = self._offer_to_decode(step, prompt)
            if chunk.adopted:
                del self._started[seq_group.attempt]
                return chunk
            seq_group.choices = choices
            chunk.first_draw = len(step.draws)
            if seq_group.max_tokens > 0:
                step.draws += prompt.choices
                step.rows += [len(batch.lengths) - 1] * len(choices)
            if not prompt.keep:
                # Offered now, ahead of the step, so every rank knows the ticket before any puller.
                prompt.ticket = secrets.token_bytes(16)
                self._held.hold(seq_group, prompt.ticket, prompt.kv)
        return chunk

    def _offer_to_decode(self, step: Step, prompt: Prompt) -> Take | None:
        """A lone choice need not wait for its first token to be read, and so miss a round."""
        seq_group, round_goes_on = prompt.seq_group, step.steps_left > 1 and not self._ends_round
        simple = (
            len(prompt.choices) == 1
            and seq_group.max_tokens > 1
            and seq_group.prompt_scores is None
        )
        if prompt.keep and round_goes_on and simple:
            return self._decode.adopt(step, prompt.choices[0], prompt.kv)
        return None

    def _take(self, chunks: list[ChunkInFlight], output: Output) -> None:
        for chunk in chunks:
            seq_group = chunk.prompt.seq_group
            if chunk.adopted:
                chunk.adopted(output)
                continue
            if self._started.get(seq_group.attempt) is not chunk.prompt:
                continue
            if chunk.scoring is not None and seq_group.prompt_scores is not None:
                seq_group.prompt_scores += output.prompt_scores[chunk.scoring]
            if chunk.first_draw is None:
                continue
            for draw, choice in enumerate(chunk.prompt.choices, chunk.first_draw):
                self.generated_tokens += seq_group.max_tokens > 0
                if seq_group.max_tokens == 0 or choice.push(
                    output.tokens[draw], output.scores.get(draw)
                ):
                    del seq_group.choices[choice.index]
                    self._report(choice)
            self._hand_over(self._started.pop(seq_group.attempt))

    def _hand_over(self, prompt: Prompt) -> None:
        seq_group = prompt.seq_group
        if not seq_group.choices:
            self._discard(prompt)
        elif prompt.keep:
            self._decode.accept(seq_group, prompt.kv)
        else:
            self._held.publish(seq_group.attempt)
            handoff = Handoff(
                ticket=prompt.ticket,
                prompt_ids=seq_group.prompt_ids,
                choices=seq_group.choices,
                max_tokens=seq_group.max_tokens,
                cached_tokens=seq_group.cached_tokens,
                prompt_scores=seq_group.prompt_scores,
            )
            self._report(Held(seq_group.attempt, handoff))

    def _discard(self, prompt: Prompt) -> None:
        if prompt.ticket:
            self._held.release(prompt.seq_group.attempt)
        else:
            self._cache.release(prompt.kv)


def _is_scored(seq_group: SequenceGroup) -> bool:
    sampling = seq_group.request.sampling
    return sampling.echo and sampling.logprobs is not None
