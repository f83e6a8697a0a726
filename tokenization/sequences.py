"""The text side of what a worker's schedulers run: a prompt, and each of its choices."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from protocol.errors import NON_FINITE_LOGITS, Failure
from protocol.messages import Event, Failed, Finished
from protocol.requests import NO_TOKEN, Generation, Request, Score
from tokenization.answer_size import answer_room, too_large
from tokenization.answers import build_choice
from tokenization.grammars import Matcher
from tokenization.images.spans import ImageSpans
from tokenization.stop_rules import StopRules
from tokenization.tokenizer import Tokenizer

_NON_FINITE = Failure(
    NON_FINITE_LOGITS,
    "the model's logits hold NaN or infinity: either its weights do, or its activations "
    "overflow, as they can with --dtype float16",
)


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """A task of the coordinator's on a worker: one prompt, and the choices that continue it."""

    attempt: int
    request: Request
    urgent: bool
    backlog: int
    tokenizer: Tokenizer
    prompt_ids: list[int]
    max_tokens: int
    matcher: Matcher | None  # at the start of a choice; each one takes a copy
    choices: dict[int, Generation]  # those that have no ChoiceState yet
    cached_tokens: int = 0
    prompt_scores: list[Score] | None = None
    distinct_ids: list[int] | None = None  # of the prompt, once a choice has asked
    truncated: bool = False  # known only where the prompt was tokenised
    images: ImageSpans | None = None
    image_files: dict[bytes, bytes] | None = None  # by digest, until prefill is done with them

    @property
    def keyed_ids(self) -> list[int]:
        """The prompt as the prefix cache knows it."""
        return self.images.keyed_ids if self.images else self.prompt_ids

    @property
    def final_length(self) -> int:
        return len(self.prompt_ids) + self.max_tokens

    def is_cut_by_answer_size(self) -> bool:
        return self.max_tokens >= answer_room(self.request, len(self.prompt_ids))

    def tokens_so_far(self) -> list[int]:
        """The keyed prompt, and the tokens of the next choice to start."""
        return self.keyed_ids + next(iter(self.choices.values())).tokens


class ChoiceState:
    """One choice. All its state follows from its tokens, so any worker can take it up."""

    def __init__(self, seq_group: SequenceGroup, index: int) -> None:
        self.seq_group, self.index = seq_group, index
        self.prompt_ids = seq_group.prompt_ids
        self.sampling = sampling = seq_group.request.sampling
        self.generation = seq_group.choices.pop(index)
        self.matcher = seq_group.matcher and seq_group.matcher.copy()
        self._rules = StopRules(
            seq_group.tokenizer, seq_group.request, seq_group.prompt_ids, seq_group.max_tokens
        )
        self.banned = self._rules.banned
        self._drew_nothing = False
        self.plain = not (
            (self.matcher and sampling.logprobs is not None)  # of the logits without the mask
            or sampling.logit_bias
            or sampling.min_tokens
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
            or (sampling.temperature and (sampling.top_k or sampling.min_p))
        )
        # Nothing looks at a quiet choice's tokens until it ends, at one of `end_ids` or at its
        # length. So all others may be added to `generation` late, and without `push`.
        self.quiet = self.plain and not (
            self.matcher or self._rules.strings or sampling.logprobs is not None
        )
        self.end_ids = self._rules.end_ids
        if not self.quiet:
            for token in self.generation.tokens:
                self._advance(token)

    @property
    def distinct_prompt_ids(self) -> list[int]:
        if self.seq_group.distinct_ids is None:
            self.seq_group.distinct_ids = list(set(self.prompt_ids))
        return self.seq_group.distinct_ids

    def push(self, token: int, score: Score | None) -> bool:
        """True when the choice is over."""
        if token == NO_TOKEN:
            self._drew_nothing = True
            return True
        tokens = self.generation.tokens
        tokens.append(token)
        if self.quiet:
            return token in self.end_ids or len(tokens) >= self.seq_group.max_tokens
        if score is not None:
            # A step finds as many alternatives as its most demanding row wants.
            self.generation.scores.append(Score(score.logprob, score.top[: self.sampling.logprobs]))
        return self._advance(token)

    def conclude(self) -> Finished | Failed:
        """Detokenises, so it belongs off the step loop."""
        seq_group, wanted = self.seq_group, self.sampling.max_tokens
        scores = chain(seq_group.prompt_scores or (), self.generation.scores)
        if self._drew_nothing or any(math.isnan(score.logprob) for score in scores):
            return Failed(seq_group.attempt, _NON_FINITE)
        if self.matcher and (error := self.matcher.error):
            return Failed(
                seq_group.attempt, Failure("grammar_error", f"the grammar failed: {error}")
            )
        choice = build_choice(
            seq_group.tokenizer,
            seq_group.request,
            seq_group.prompt_ids,
            seq_group.max_tokens,
            self.index,
            self.generation,
            seq_group.prompt_scores,
        )
        capped = wanted is not None and wanted > seq_group.max_tokens
        if capped and seq_group.is_cut_by_answer_size():
            if choice.finish_reason == "length":
                return Failed(seq_group.attempt, too_large(seq_group.request).failure)
            capped = False
        return Finished(
            seq_group.attempt, choice, len(seq_group.prompt_ids), seq_group.cached_tokens, capped
        )

    def _advance(self, token: int) -> bool:
        if self.matcher is not None:
            self.matcher.push(token)
        return self._rules.push(token)


# How a scheduler tells the coordinator something. A ChoiceState stands for its conclusion.
Report = Callable[[Event | ChoiceState], None]
