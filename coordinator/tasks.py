"""What the coordinator knows of each row in flight."""

from __future__ import annotations

from array import array
from collections.abc import Collection
from typing import TYPE_CHECKING, Final

import msgspec

from jobs.work import Answer, Work
from protocol.messages import Handoff
from protocol.requests import Choice, Generation, Score

if TYPE_CHECKING:
    from coordinator.group import Group
    from coordinator.job import OpenJob

# A task's stages. They index lists of counts, and plain integers are the fastest at that.
STAGES: Final = ("queued", "prefilling", "held", "pulling", "decoding", "over")
QUEUED, PREFILLING, HELD, PULLING, DECODING, OVER = range(len(STAGES))


class OpenRow(msgspec.Struct, eq=False):
    job: OpenJob
    work: Work
    choices: list[list[Choice]]  # per prompt, in the order that they finished
    missing: int  # choices still to come; 0 once the row is answered or has failed
    attempts: list[int] = []  # of every task that has started
    tries: int = 1
    prompt_tokens: int = 0
    cached_tokens: int = 0
    kv_bytes: int = 0
    capped: bool = False
    truncated: bool = False
    # Since it last gained a token: workers that died under it, and how many ran nothing else.
    deaths: int = 0
    deaths_alone: int = 0
    failed_pulls: int = 0

    def note_progress(self) -> None:
        self.deaths = self.deaths_alone = self.failed_pulls = 0

    def answer(self) -> Answer:
        if self.work.n > 1:
            for choices in self.choices:
                choices.sort(key=lambda choice: choice.index)
        return Answer(
            self.work.row,
            self.choices,
            None,
            self.prompt_tokens,
            self.cached_tokens,
            self.kv_bytes,
            self.tries,
            self.capped,
            self.truncated,
        )


class ChoiceCheckpoint(msgspec.Struct):
    """A choice's checkpoints. As a list of ints, its tokens would take ten times the memory."""

    tokens: array[int]
    scores: list[Score]

    @classmethod
    def of(cls, generation: Generation) -> ChoiceCheckpoint:
        return cls(array("i", generation.tokens), list(generation.scores))

    def generation(self) -> Generation:
        return Generation(self.tokens.tolist(), list(self.scores))


class Task(msgspec.Struct, eq=False):
    """One attempt at some choices of one of a row's prompts."""

    row: OpenRow
    prompt: int
    waiting: Collection[int]  # the choices that it starts with
    saved: dict[int, ChoiceCheckpoint] = {}  # by choice
    tries: int = 1
    quarantined: bool = False
    urgent: bool = False  # it passes the windows and the groups' queues
    stage: int = QUEUED
    attempt: int = 0
    open: set[int] = set()  # once started: the choices neither finished nor preempted
    source: Group | None = None  # the prefilling group, while it owes or holds something
    decoder: Group | None = None
    handed: dict[int, Generation] | None = None  # the handoff's choices, from HELD on
    handoff: Handoff | None = None  # until it is pulled

    def checkpoint(self, choice: int, start: int, tail: Generation) -> None:
        known = self.saved.get(choice) or ChoiceCheckpoint(array("i"), [])
        gained = start + len(tail.tokens) - len(known.tokens)
        if gained <= 0:
            return
        if start > len(known.tokens) and self.handed and choice in self.handed:
            known = ChoiceCheckpoint.of(self.handed[choice])
        if start <= len(known.tokens):
            known.tokens[start:] = array("i", tail.tokens)
            known.scores[start:] = tail.scores
            self.saved[choice] = known
            self.row.note_progress()
            self.row.job.generated += gained

    def successors(self, choices: Collection[int]) -> list[Task]:
        """A task for each choice that has tokens to resume from, and one for all the others."""
        tries = self.tries + 1
        tasks = [
            Task(self.row, self.prompt, (choice,), {choice: self.saved[choice]}, tries)
            for choice in sorted(choices)
            if choice in self.saved
        ]
        if unstarted := sorted(choice for choice in choices if choice not in self.saved):
            tasks.append(Task(self.row, self.prompt, unstarted, tries=tries))
        return tasks
