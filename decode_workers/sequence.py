"""A choice that is being decoded."""

from model_runtime.cache.tables import SequenceKv
from protocol.messages import Checkpoint
from protocol.requests import Generation
from tokenization.sequences import ChoiceState


class Sequence:
    __slots__ = ("choice", "kv", "live", "saved", "seat")

    def __init__(self, choice: ChoiceState, kv: SequenceKv, seat: int, saved: int) -> None:
        self.choice, self.kv = choice, kv
        self.seat = seat  # its place in the arrays of `Running`, while it is live
        self.saved = saved  # tokens that the coordinator is sure to have
        self.live = True

    @property
    def urgent(self) -> bool:
        return self.choice.seq_group.urgent

    def checkpoint(self) -> Checkpoint | None:
        """The tokens since the last checkpoint; a first token alone is not worth keeping."""
        choice, start = self.choice, self.saved
        tokens, scores = choice.generation.tokens, choice.generation.scores
        if len(tokens) <= max(start, 1):
            return None
        self.saved = len(tokens)
        tail = Generation(tokens[start:], scores[start:])
        return Checkpoint(choice.seq_group.attempt, choice.index, start, tail)
