"""Finds a table's columns by the names that a user gives."""

import re
from collections.abc import Iterable, Sequence

from protocol.errors import UsageError

_MAX_LISTED = 40


class MissingColumns(UsageError):
    def __init__(self, option: str, missing: Sequence[str], columns: Sequence[str]) -> None:
        super().__init__(
            f"{option} names {listed(missing)}, but the table's columns are {listed(columns)}"
        )
        self.missing = missing


def find_columns(option: str, names: Sequence[str], columns: Sequence[str]) -> dict[str, int]:
    """Each name's index. Case, spaces, _ and - count only where they tell columns apart."""
    found = {}
    for name in names:
        exact = [index for index, column in enumerate(columns) if column == name]
        matches = exact or [i for i, column in enumerate(columns) if loose(column) == loose(name)]
        if len(matches) > 1:
            raise UsageError(f"{option} names {name!r}, and the table has several such columns")
        if matches:
            found[name] = matches[0]
    if missing := [name for name in dict.fromkeys(names) if name not in found]:
        raise MissingColumns(option, missing, columns)
    return found


def loose(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.strip()).casefold()


def listed(names: Iterable[str]) -> str:
    shown = [repr(name[:80]) for name in names]
    more = f" and {len(shown) - _MAX_LISTED:,} more" if len(shown) > _MAX_LISTED else ""
    return ", ".join(shown[:_MAX_LISTED]) + more
