"""The two kinds of error that are the user's to mend."""

import msgspec

# What msgspec raises for damaged MessagePack. TypeError is for a map as a key, and MemoryError for
# a length that is far too large.
UNDECODABLE = (
    msgspec.MsgspecError,
    ValueError,
    TypeError,
    OverflowError,
    RecursionError,
    MemoryError,
)

# Codes of a row's failure.
NON_FINITE_LOGITS = "non_finite_logits"
WORKER_CRASHED = "worker_crashed"


class UsageError(Exception):
    """A setting, model or file that cannot be used. The command exits with status 2."""


class Failure(msgspec.Struct, frozen=True):
    """Why one row has no answer. `param` names the request field at fault."""

    code: str
    message: str
    param: str | None = None


class RowError(Exception):
    """Fails one row; the job goes on."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.failure = Failure(code, message, param)
