"""pandas' periods, which Arrow holds as counts from 1970, as the text that pandas prints."""

import re

import msgspec
import numpy as np
import pyarrow as pa

from protocol.errors import UsageError

_NAME = "pandas.period"
_BEFORE_PANDAS_2_2 = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")


def period_frequency(field: pa.Field) -> str | None:
    """None for any other column. Arrow knows the type only once pandas has registered it."""
    if isinstance(field.type, pa.ExtensionType) and field.type.extension_name == _NAME:
        return str(field.type.freq)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == _NAME.encode():
        return str(msgspec.json.decode(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def period_texts(column: pa.Array, frequency: str) -> list[str | None]:
    """A frequency is a multiple, a unit and where the unit ends, as in 2W-SUN."""
    unit, _, end = re.sub(r"^\d+", "", frequency).partition("-")
    unit = _BEFORE_PANDAS_2_2.get(unit, unit)
    counts = column.cast(pa.int64()).to_pylist()
    return [None if count is None else _text(count, unit, end) for count in counts]


def _text(count: int, unit: str, end: str) -> str:
    match unit:
        case "Q":
            return f"{1970 + count // 4}Q{count % 4 + 1}"
        case "W":
            last = np.datetime64("1969-12-28") + 7 * count + _WEEKDAYS.index(end)  # from a Sunday
            return f"{last - 6}/{last}"
        case "B":
            return str(np.busday_offset(np.datetime64("1970-01-01"), count))
        case "h" | "min":
            return str(np.datetime64(count * 60 if unit == "h" else count, "m")).replace("T", " ")
        case "Y" | "M" | "D" | "s" | "ms" | "us" | "ns":
            return str(np.datetime64(count, unit)).replace("T", " ")
    raise UsageError(f"a column holds pandas periods of the unknown unit {unit!r}")
