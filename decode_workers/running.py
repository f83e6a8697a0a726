"""The sequences that decode, with all that a step needs of them in arrays.

The objects of a few thousand sequences do not fit in a core's cache, and visiting them takes longer
than a small model's step. So a step visits only those that begin, need a block or may end, and
those whose rules look at every token.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decode_workers.sequence import Sequence
from model_runtime.cache.tables import SequenceKv
from model_runtime.sampling.draws import SETTINGS, settings_record
from model_runtime.step.batch import Batch
from model_runtime.step.loop import Step
from protocol.requests import NO_TOKEN
from tokenization.sequences import ChoiceState

Ints = NDArray[np.int64]

_MOST_UNREAD = 128  # tokens of one sequence
_URGENT = 1 << 62


class Scheduled(NamedTuple):
    """The sequences of one step. A seat may change hands before the step's tokens are read."""

    seats: Ints
    tickets: Ints
    final: NDArray[np.bool_]  # it draws the last token that it may have


class Running:
    """In order of age. Urgent sequences count as older than all others."""

    def __init__(self, seats: int) -> None:
        self._free = list(reversed(range(seats)))
        self._last_ticket = 0
        self._order: Ints | None = None
        self._end_ids = {NO_TOKEN}  # of all the sequences since the seats were last empty

        # The rest is by seat.
        self._sequences, self._choices, self._tables = np.empty((3, seats), object)
        self._settings = np.zeros(seats, SETTINGS)
        self._ticket = np.zeros(seats, np.int64)  # lower for the older; 0 for an empty seat
        # In tokens: the prompt, the leading part whose memory its end will not free, those with KV
        # or in a step, the most that there will be of those, and how many there are blocks for.
        self._prompt, self._shared, self._length, self._last, self._room = np.zeros(
            (5, seats), np.int64
        )
        # Scheduling runs a step ahead, so the next input may not be known yet. It is then what this
        # row draws in the step that is under way. -1 if it is known.
        self._row = np.zeros(seats, np.int64)
        self._quiet, self._ignores_eos = np.zeros((2, seats), bool)
        # Tokens that the choice has not been given yet.
        self._unread = np.zeros((seats, _MOST_UNREAD), np.int32)
        self._unread_count = np.zeros(seats, np.int64)

    def __len__(self) -> int:
        return len(self._ticket) - len(self._free)

    def __iter__(self) -> Iterator[Sequence]:
        sequences: list[Sequence] = self._sequences[self._seats].tolist()
        return iter(sequences)

    def __getitem__(self, place: int) -> Sequence:
        sequence: Sequence = self._sequences[self._seats[place]]
        return sequence

    def add(self, choice: ChoiceState, kv: SequenceKv, shared: int, row: int = -1) -> Sequence:
        """With `row`, the step that draws its first token is still under way."""
        seq_group, seat = choice.seq_group, self._free.pop()
        fed = len(choice.generation.tokens) - (row < 0)
        sequence = self._sequences[seat] = Sequence(choice, kv, seat, saved=fed)
        self._last_ticket += 1
        self._ticket[seat], self._order = self._last_ticket - _URGENT * seq_group.urgent, None
        self._choices[seat], self._settings[seat] = choice, settings_record(choice)
        self._prompt[seat], self._shared[seat] = len(choice.prompt_ids), shared
        self._length[seat], self._row[seat] = len(choice.prompt_ids) + fed, row
        self._last[seat] = seq_group.final_length - 1  # the last token is never fed
        self._quiet[seat], self._ignores_eos[seat] = choice.quiet, choice.sampling.ignore_eos
        if choice.quiet:
            self._end_ids |= choice.end_ids
        self.note_blocks(sequence)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        """Its choice then has all its tokens."""
        self.catch_up(sequence)
        seat, sequence.live = sequence.seat, False
        self._ticket[seat], self._order = 0, None
        self._sequences[seat] = self._choices[seat] = None
        self._free.append(seat)
        if not self:
            self._end_ids = {NO_TOKEN}

    def catch_up(self, sequence: Sequence) -> None:
        """Gives its choice the tokens that have been read from the device."""
        if count := self._unread_count[sequence.seat]:
            sequence.choice.generation.tokens += self._unread[sequence.seat, :count].tolist()
            self._unread_count[sequence.seat] = 0

    # Memory

    def short_of_blocks(self, steps: int) -> Iterator[tuple[Sequence, int, int]]:
        """Those that cannot run so many steps, each with its length now and after them."""
        seats = self._seats
        wanted = np.minimum(self._length[seats] + steps, self._last[seats])
        short = wanted > self._room[seats]
        columns = self._sequences[seats[short]], self._length[seats[short]], wanted[short]
        return zip(*(column.tolist() for column in columns), strict=True)

    def note_blocks(self, sequence: Sequence) -> None:
        self._room[sequence.seat] = sequence.kv.room
        self._tables[sequence.seat] = sequence.kv.packed

    def own_room(self) -> Ints:
        """The tokens' worth of memory that each would free."""
        return (self._room - self._shared)[self._seats]

    def progress(self) -> tuple[Ints, Ints, NDArray[np.bool_]]:
        """How many tokens each has generated, how many more it may, and whether it ignores EOS."""
        seats = self._seats
        generated, left = self._length - self._prompt + 1, self._last - self._length
        return generated[seats], left[seats], self._ignores_eos[seats]

    # Steps

    def schedule(self, batch: Batch) -> Scheduled:
        """Fills an empty batch with all but those that wait for a block or for their last token."""
        seats = self._seats
        seats = seats[(self._length < np.minimum(self._room, self._last))[seats]]
        tokens, known = -1 - self._row[seats], self._row[seats] < 0
        self._catch_up_all(seats[known])
        tokens[known] = [choice.generation.tokens[-1] for choice in self._choices[seats[known]]]
        self._row.fill(-1)
        self._row[seats] = np.arange(len(seats))
        self._length[seats] += 1
        batch.tokens += tokens.tolist()
        batch.lengths += self._length[seats].tolist()
        batch.tables += self._tables[seats].tolist()
        return self._scheduled(seats)

    def advance(self, before: Scheduled) -> Scheduled | None:
        """Those of the last batch that go on, each a token further; None if one lacks a block."""
        seats = before.seats[self._ticket[before.seats] == before.tickets]
        seats = seats[self._length[seats] < self._last[seats]]
        if not len(seats) or (self._length[seats] == self._room[seats]).any():
            return None
        self._length[seats] += 1
        return self._scheduled(seats)

    def choices(self, scheduled: Scheduled) -> list[ChoiceState]:
        choices: list[ChoiceState] = self._choices[scheduled.seats].tolist()
        return choices

    def draw(self, step: Step, scheduled: Scheduled) -> None:
        """These are the step's first draws."""
        seats = scheduled.seats
        step.draws += self.choices(scheduled)
        step.rows += self._row[seats].tolist()
        step.settings = self._settings.take(seats)
        step.settings["position"] = self._length[seats] - self._prompt[seats]

    def take(
        self, scheduled: Scheduled, drawn: list[int]
    ) -> tuple[int, list[tuple[int, Sequence]]]:
        """Keeps the tokens that cannot end their choices, and counts them. For each of the others,
        which the caller must push, it gives the number of the draw and the sequence."""
        draws = np.flatnonzero(self._ticket[scheduled.seats] == scheduled.tickets)
        seats, tokens = scheduled.seats[draws], np.fromiter(drawn, np.int32, len(drawn))[draws]
        end_ids = np.fromiter(self._end_ids, np.int64, len(self._end_ids))
        keeps = self._quiet[seats] & ~scheduled.final[draws] & ~np.isin(tokens, end_ids)
        kept, others = seats[keeps], seats[~keeps]
        counts = self._unread_count[kept]
        self._unread[kept, counts] = tokens[keeps]
        self._unread_count[kept] = counts + 1
        self._catch_up_all(kept[counts + 1 == _MOST_UNREAD])
        self._catch_up_all(others)
        sequences = self._sequences[others].tolist()
        return len(kept), list(zip(draws[~keeps].tolist(), sequences, strict=True))

    def _scheduled(self, seats: Ints) -> Scheduled:
        return Scheduled(seats, self._ticket[seats], self._length[seats] == self._last[seats])

    def _catch_up_all(self, seats: Ints) -> None:
        for sequence in self._sequences[seats[self._unread_count[seats] > 0]].tolist():
            self.catch_up(sequence)

    @property
    def _seats(self) -> Ints:
        """Those that are taken, the oldest first."""
        if self._order is None:
            taken = np.flatnonzero(self._ticket)
            self._order = taken[self._ticket[taken].argsort()]
        return self._order
