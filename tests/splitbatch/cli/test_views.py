"""The wording of a job's summary."""

import pytest

from jobs.api.objects import batch_object
from jobs.records import Job
from splitbatch._cli import views
from splitbatch._cli.terminal import rate
from tests.jobs.samples import SPEC


def test_an_unknown_field_is_named_once_and_a_known_one_is_still_named():
    fields = {"ignored_fields": ["user"], "unknown_fields": ["colour", "users"]}
    job = Job(id="batch_1", spec=SPEC, seed=0, created_at=0, **fields)
    assert views.summary(batch_object(job))[2:] == [
        "ignored fields: user",
        "warning: unknown fields were ignored: colour, users",
    ]


@pytest.mark.parametrize(
    ("number", "text"), [(0.0312, "0.031"), (2.46, "2.5"), (9.99, "10"), (1234.4, "1,234")]
)
def test_a_slow_rate_does_not_show_as_zero(number, text):
    assert rate(number, "rows") == f"{text} rows/s"
