"""What the coordinator and a group's rank 0 say to each other.

A task is one attempt at some choices of one request. `attempt` joins the coordinator's epoch with
a counter, so it is never reused, and either side ignores a message about one it does not know.

    separate pools   Prefill -> Held; Decode -> Decoding; Release; then Finished for each choice
    colocated        Prefill(keep=True) -> Decoding; then Finished for each choice
    embed or score   Prefill -> Finished

A task is over when each of its choices is Finished or Preempted, or on Failed, PullFailed or
Abort. A choice that ends at its first token is Finished by prefill and left out of the handoff;
when that leaves none, there is no Held or Decoding.

Messages are encoded as arrays, so the order of their fields is part of the protocol.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from protocol.config import Role
from protocol.errors import Failure
from protocol.requests import Choice, Generation, Request, Score

PROTOCOL_VERSION = 2

_unseal = msgspec.msgpack.Decoder(tuple[list[int], list[Score] | None]).decode


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    """What two groups must have in common to serve one job and to exchange KV."""

    protocol_version: int = PROTOCOL_VERSION
    model: str  # the fingerprint of its files
    dtype: str  # and whatever else changes the arithmetic: FP8, sparse prefill
    block_layout: str
    plugins: tuple[str, ...] = ()

    def mismatch(self, peer: "Identity") -> str | None:
        """Says how `peer` differs, or None if it does not."""
        differences = [
            f"{name.replace('_', ' ')} {getattr(peer, name)!r}, not {getattr(self, name)!r}"
            for name in self.__struct_fields__
            if getattr(peer, name) != getattr(self, name)
        ]
        return "it has " + "; ".join(differences) if differences else None


class KvSource(msgspec.Struct, frozen=True, array_like=True):
    """Where a group serves its KV cache: one ZeroMQ address per rank."""

    group: str
    addresses: tuple[str, ...]


class Handoff(msgspec.Struct, frozen=True, array_like=True, kw_only=True):
    """All that decode needs from prefill, beside the KV itself.

    The KV covers the prompt and all but the last token of a choice. Where there are several
    choices each has exactly one token, so they share all of it.
    """

    ticket: bytes  # unguessable; names the held blocks at the source
    prompt_ids: list[int]
    choices: dict[int, Generation]
    max_tokens: int  # after the cap by the context
    cached_tokens: int
    prompt_scores: list[Score] | None = None  # for `echo`: of prompt_ids[1:]
    # Between groups the prompt's ids and scores travel as bytes, which the coordinator passes on
    # unread: decoded, they take ten times the memory. A worker's link seals and unseals them.
    sealed: bytes = b""
    sealed_tokens: int = 0

    def seal(self) -> "Handoff":
        if self.sealed:
            return self
        sealed = msgspec.msgpack.encode((self.prompt_ids, self.prompt_scores))
        tokens = len(self.prompt_ids)
        return replace(self, prompt_ids=[], prompt_scores=None, sealed=sealed, sealed_tokens=tokens)

    def unseal(self) -> "Handoff":
        """Raises if the bytes are malformed."""
        ids, scores = _unseal(self.sealed)
        return replace(self, prompt_ids=ids, prompt_scores=scores, sealed=b"", sealed_tokens=0)


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


# Coordinator to worker


class Prefill(Message, frozen=True):
    attempt: int
    request: Request
    choices: list[int]
    max_len: int  # prompt and answer together: the smallest `Hello.max_len` in the cluster
    keep: bool = False  # decode it in this group
    urgent: bool = False  # ahead of the queue
    resume: Generation | None = None  # tokens so far; only with a single choice
    backlog: int = 0  # the job's unanswered rows, for each group that decodes
    images: dict[bytes, bytes] | None = None  # the files of the prompt's images, by digest


class Decode(Message, frozen=True):
    """Pull the KV and go on. A group that is itself the source takes the blocks as they are."""

    attempt: int
    request: Request
    handoff: Handoff
    source: KvSource
    urgent: bool = False
    backlog: int = 0


class Abort(Message, frozen=True):
    """Drop the task in whichever state it is. There is no answer."""

    attempt: int


class Release(Message, frozen=True):
    """Free the KV that prefill holds for the task. There is no answer."""

    attempt: int


class Apply(Message, frozen=True):
    """Call a function that a plugin exposed, on every rank."""

    call: str
    name: str


class Forget(Message, frozen=True):
    """The model may have changed, here or in a group that sends KV here: empty the prefix cache."""

    last_stale: int  # the KV of attempts up to this one may be older, and is not to be cached


class Reset(Message, frozen=True):
    """The connection is void: drop every task and join again."""

    reason: str


class Dismiss(Message, frozen=True):
    """Exit: drained when `refusal` is None, else refused at the handshake."""

    refusal: str | None = None
    pinned: tuple[str, ...] = ()  # the cluster's hub commits


Command = Prefill | Decode | Abort | Release | Apply | Forget | Reset | Dismiss


# Worker to coordinator


class Hello(Message, frozen=True, kw_only=True):
    group: str
    role: Role
    identity: Identity
    pids: tuple[int, ...]  # one per rank
    source: KvSource | None  # None for a group that never holds KV for another
    pages: int  # of its KV pool
    max_len: int  # the longest sequence that the model and this pool allow
    notes: tuple[str, ...] = ()  # for the user, such as weights that were widened
    generates: bool = True  # or else its model only embeds or scores, and tasks end in prefill


class Load(Message, frozen=True, kw_only=True):
    """The heartbeat. Counters run from the start of the process."""

    steps: int = 0
    busy: bool = False  # it has a step to run or is running one, so `steps` must soon grow
    pages_in_use: int = 0
    # Credits: how many tasks may be between Prefill and Held (or Decoding, when kept)...
    prefill_window: int = 0
    # ...and between Decode and Decoding.
    decode_window: int = 0
    prefill_tokens: int = 0  # computed, so not those found in the cache
    generated_tokens: int = 0


class Held(Message, frozen=True):
    attempt: int
    handoff: Handoff


class Decoding(Message, frozen=True):
    """The task's KV is in the decode stage's blocks."""

    attempt: int
    kv_bytes: int = 0


class PullFailed(Message, frozen=True):
    """The source is gone or no longer holds the KV. The task must be prefilled again."""

    attempt: int
    reason: str


class Checkpoint(Message, frozen=True):
    """A choice's tokens from number `start` on. It leaves no gap after what was sent or resumed."""

    attempt: int
    choice: int
    start: int
    generation: Generation


class Preempted(Message, frozen=True):
    """The group has dropped these choices, each after a Checkpoint of any tokens worth keeping.

    It also comes from a group that evicts a held task, with all of the handoff's choices.
    """

    attempt: int
    choices: list[int]


class Finished(Message, frozen=True):
    attempt: int
    choice: Choice
    prompt_tokens: int
    cached_tokens: int
    capped: bool = False  # the request's `max_tokens` reached past the context


class Truncated(Message, frozen=True):
    """The prompt was cut for `truncate_prompt_tokens`. It comes before the task's other events."""

    attempt: int


class Failed(Message, frozen=True):
    """The request cannot be answered, now or on another attempt."""

    attempt: int
    failure: Failure


class RankAnswer(msgspec.Struct, frozen=True):
    rank: int
    result: Any = None
    error: str | None = None  # the traceback


class Applied(Message, frozen=True):
    call: str
    answers: list[RankAnswer]


class Draining(Message, frozen=True):
    """Send no more work, and Dismiss when nothing is left here."""


Event = (
    Hello
    | Load
    | Held
    | Decoding
    | PullFailed
    | Checkpoint
    | Preempted
    | Finished
    | Truncated
    | Failed
    | Applied
    | Draining
)
