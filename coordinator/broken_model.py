"""Tells when a job's failures point to the model or a plugin, and not to its rows."""

from coordinator.job import OpenJob
from coordinator.tasks import DECODING, HELD, PULLING
from jobs.records import Job
from protocol.errors import NON_FINITE_LOGITS, WORKER_CRASHED

_ROWS_TO_FAIL = 32


def broken_model(stored: Job, job: OpenJob) -> str | None:
    """The cause, if no row has been answered and many have crashed a worker or had NaN logits.

    Such rows can end long before good ones, so they must also far outnumber those that are still
    decoding. A retry goes through all rows with NaN, since they cost little. A crash costs
    restarts, so each retry only doubles the rows that may have one.
    """
    totals, counts = stored.totals, job.counts
    if totals.completed or not totals.failed:
        return None
    crashed, non_finite = (totals.errors.get(x, 0) for x in (WORKER_CRASHED, NON_FINITE_LOGITS))
    decoding = counts[HELD] + counts[PULLING] + counts[DECODING]
    if crashed >= max(_ROWS_TO_FAIL << stored.retries, 10 * decoding):
        first = totals.first_errors[WORKER_CRASHED]
        cause = f"all {crashed} rows that ran crashed a worker; the first: {first}"
    elif non_finite >= max(_ROWS_TO_FAIL, 10 * decoding) and not stored.retries:
        cause = f"in all {non_finite} rows that ran, {totals.first_errors[NON_FINITE_LOGITS]}"
    else:
        return None
    return cause if all(answer.failure for answer in job.answers) else None
