"""A row on its way from the job store to the coordinator, and back."""

from typing import Any

import msgspec

from protocol.errors import Failure
from protocol.requests import Choice

MAX_N = 4096


class Work(msgspec.Struct, frozen=True):
    """A valid row that has no result yet."""

    row: int
    # A Request per prompt. The store gives each as a msgspec.Raw, which goes into frames as it is.
    requests: list[Any]
    n: int  # choices per prompt
    size: int  # bytes of input, for bounding what is in flight
    prefix: int = 0  # equal for rows that share a long prefix and so belong on one group; 0: none
    images: dict[bytes, bytes] | None = None  # the files of its requests' images, by digest


class Origin(msgspec.Struct, frozen=True, array_like=True):
    """The row of an earlier job for which an answer was computed."""

    seed: int  # the one derived for that row, used or not; no other row of any job has it
    submitted_at: int


class Answer(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """What became of a row: its choices, or a failure."""

    row: int
    choices: list[list[Choice]] = []  # [prompt][choice]
    failure: Failure | None = None
    prompt_tokens: int = 0  # each prompt counts once, whatever `n` is
    cached_tokens: int = 0
    kv_bytes: int = 0
    attempts: int = 1
    capped: bool = False  # `max_tokens` reached past the context
    truncated: bool = False  # a prompt was cut for `truncate_prompt_tokens`
    origin: Origin | None = None  # if it is reused
