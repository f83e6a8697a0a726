"""What the user says about a job's input."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    """Settles a table file that is ambiguous."""

    delimiter: str | None = None
    encoding: str | None = None
    literal_quotes: bool = False
    skip_rows: int = 0
    sheet: str | None = None


class JobOptions(msgspec.Struct, frozen=True, kw_only=True):
    """With a template the input is a table, and without one it is batch rows."""

    template: str | None = None
    system: str | None = None
    schema: Mapping[str, Any] | None = None
    choices: Sequence[str] | None = None
    embed: bool = False  # the rows ask for their text's vector
    fields: Mapping[str, Any] = {}  # for every row that does not give them
    id_column: str | None = None
    image_columns: tuple[str, ...] = ()  # their images go before the template's text
    layout: Layout = Layout()
    files: tuple[str, ...] = ()  # those that the options were read from
