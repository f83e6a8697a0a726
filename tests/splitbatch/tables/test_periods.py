"""pandas' periods, against what pandas prints."""

import io

import pandas as pd
import pyarrow as pa
import pytest

from splitbatch._tables.cells import python_cells
from splitbatch._tables.output.writing import write_table
from tests.splitbatch.tables.samples import prompts

UNITS = "Y Y-JUN Q Q-JAN M 2M W W-WED W-SAT D B h min s ms us ns"


def periods(frequency):
    times = ["2024-03-15 13:45:30.123456789", "1931-12-31", None]
    return pd.DataFrame({"text": pd.PeriodIndex(times, freq=frequency)})


@pytest.mark.filterwarnings("ignore::FutureWarning")  # pandas is giving up business days
@pytest.mark.parametrize("frequency", UNITS.split())
def test_a_period_is_what_pandas_prints(frequency):
    frame = periods(frequency)
    cells = python_cells(pa.RecordBatch.from_pandas(frame), 0)
    assert cells == [*map(str, frame["text"][:2]), None]


@pytest.mark.parametrize("registered", [True, False])
def test_periods_in_parquet_reach_the_prompt_and_the_output(opened, request, registered):
    frame = periods("Q")
    content, kind = frame.to_parquet(), pa.array(frame["text"]).type
    if not registered:  # as in a command, which has not used pandas
        pa.unregister_extension_type(kind.extension_name)
        request.addfinalizer(lambda: pa.register_extension_type(kind))
    source = opened("t.parquet", content)
    assert prompts(source) == ["2024Q1", "1931Q4", ""]
    write_table(source.records(), text := io.BytesIO(), "o.csv", False)
    assert text.getvalue().split() == [b"text", b"2024Q1", b"1931Q4", b'""']
