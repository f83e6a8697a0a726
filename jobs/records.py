"""What the job store knows about a file, a job and a row."""

from typing import Any, Literal

import msgspec

from jobs.work import Answer
from protocol.config import Config
from protocol.requests import Request

Status = Literal["validating", "in_progress", "cancelling", "completed", "cancelled", "failed"]
# The form that a row's answer is given in: 0 is a completion, and 1 a chat. Bytes are a response,
# and hold what it repeats of its request, as JSON. It is stored apart from the payload, so rows
# that differ only in this share an answer.
Form = int | bytes

UNKNOWN_FIELDS = "unknown fields were ignored: "  # the start of a warning that lists them


class NotFound(LookupError):
    """No such file, job or row."""


class Conflict(Exception):
    """The job's state does not allow this."""


class StoreError(Exception):
    """The store cannot be read or written, as on a full disk. What was committed is intact."""


class DiskError(StoreError):
    """The fault is the disk's, not the job's, so it may pass."""


class Damaged(StoreError):
    """One job's files no longer hold what was written to them."""

    def __init__(self, job_id: str, cause: object) -> None:
        self.cause = str(cause)[:200]
        super().__init__(
            f"job {job_id} is damaged: {self.cause}. `splitbatch retry {job_id}`, or the `run` "
            "command that made it, repairs it and keeps its intact answers; "
            f"`splitbatch delete {job_id}` removes it"
        )


class Deposed(Exception):
    """A newer coordinator owns the job, and this one may not write."""


class FileInfo(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    sha256: str = ""


class JobSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What is settled at submission."""

    owner: str
    model: str  # the name in each response
    fingerprint: str
    # With `model`, these settings find its files again.
    revision: str | None = None
    adapter: str | None = None
    pinned: tuple[str, ...] = ()
    input_file_id: str = ""
    input_name: str = ""  # only reported
    endpoint: str = "/v1/chat/completions"  # only reported: each row has its own
    completion_window: str = "24h"  # only reported: jobs never expire
    metadata: dict[str, str] | None = None
    urgent: bool = False  # runs ahead of batch work, and is left out of listings
    # Equal for the runs that may reuse each other's answers. Empty: none may. None: not recorded.
    series: str | None = None
    pilot: bool = False  # it has only some of its input's rows, as a trial
    page_bytes: int = 4096  # of its database

    @classmethod
    def of(cls, config: Config, owner: str, fingerprint: str, **settings: Any) -> "JobSpec":
        """For a job on the config's model."""
        return cls(
            owner=owner,
            model=config.model,
            fingerprint=fingerprint,
            revision=config.revision,
            adapter=config.adapter,
            pinned=config.pinned,
            **settings,
        )


class Totals(msgspec.Struct, kw_only=True):
    """Committed together with the results that they count."""

    rows: int = 0
    completed: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    kv_bytes: int = 0
    cut_off: int = 0  # rows with a choice that ended by length
    empty: int = 0  # rows with a choice that says nothing
    capped: int = 0  # rows whose `max_tokens` reached past the context
    errors: dict[str, int] = {}  # failed rows by error code
    reasoning_tokens: int = 0
    first_errors: dict[str, str] = {}  # a message for each code
    truncated: int = 0  # rows with a prompt that was cut for `truncate_prompt_tokens`

    @property
    def done(self) -> int:
        return self.completed + self.failed


class Job(msgspec.Struct, kw_only=True):
    id: str
    spec: JobSpec
    seed: int
    created_at: int
    status: Status = "validating"
    times: dict[str, int] = {}  # when each status was entered, as in {"completed": 1736489783}
    epoch: int = 0  # of the newest coordinator that claimed it
    retries: int = 0
    planned: bool = False  # intake is over
    has_duplicates: bool = msgspec.field(default=False, name="has_twins")  # as format 1 has it
    images: int | None = None  # that it has stored; None if no row has named any
    error: str | None = None  # why the status is "failed"
    totals: Totals = msgspec.field(default_factory=Totals)
    withdrawn: list[str] = []  # the kinds of result file that were deleted over HTTP
    other_models: list[str] = []
    ignored_fields: list[str] = []
    unknown_fields: list[str] = []
    precision: str | None = None  # the plugins and number formats that computed its answers
    input_sha256: str = ""  # format 1 did not record it
    defaults: dict[str, Any] = {}  # the model's, which intake gave to the rows that lacked them
    reproducible: bool = False  # intake gave the rows without a seed one from their request
    template_time: int | None = None  # whose date a chat template prints, if not `created_at`'s
    delivered: bool = False  # `run` has written its answers out, or given them all to a later job
    # The jobs that have no answer left for this one, and how many answers each had at the time.
    searched: dict[str, int] = {}

    @property
    def finished(self) -> bool:
        return self.status in ("completed", "cancelled", "failed")

    @property
    def submitted_at(self) -> int:
        """As its requests have it."""
        return self.created_at if self.template_time is None else self.template_time

    @property
    def runnable(self) -> bool:
        """Whether a coordinator has something to do: run it, or finish cancelling it."""
        return self.planned and not self.finished

    @property
    def has_undelivered_answers(self) -> bool:
        """Whether removing it unasked would lose anything."""
        return self.totals.completed > 0 and not self.delivered

    @property
    def warnings(self) -> list[str]:
        """These quote the user's file, so they must be shown as plain text."""
        warnings = []
        if self.other_models:
            names = ", ".join(self.other_models)
            warnings.append(f"the file names the model {names}; {self.spec.model} serves every row")
        if self.unknown_fields:
            warnings.append(UNKNOWN_FIELDS + ", ".join(self.unknown_fields))
        if self.totals.capped:
            warnings.append(
                f"max_tokens reached past the context in {self.totals.capped} row(s), "
                "so the end of the context was their limit"
            )
        return warnings


class Payload(msgspec.Struct, frozen=True, array_like=True):
    """What a valid row asks for."""

    requests: list[Request]
    n: int


class ImageChanges(msgspec.Struct):
    """An image that is `gone` cannot be read now. That is no change, as the job has its bytes."""

    changed: set[str] = set()  # the paths and URLs that give another image, or another failure
    gone: int = 0
    first_cause: str = ""


class RowDetail(msgspec.Struct, frozen=True, kw_only=True):
    row: int
    line: int
    custom_id: str
    payload: Payload | None  # None for a row that failed validation
    answer: Answer | None  # None until it has run
    output: dict[str, Any] | None
