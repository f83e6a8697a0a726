"""Reads values in the notations that resemble JSON."""

import codecs
import re
from collections.abc import Callable

from tokenization.replies.tool_calls import SPACE, expect


class Number(str):
    """A number as it was written, so that it is not rounded and can still become a string."""


Value = str | bool | list["Value"] | dict[str, "Value"] | None
ReadKey = Callable[[str, int], tuple[str, int]]

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_WORD = re.compile(rf"(?:{'|'.join(_WORDS)})\b")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
# Lazy, since Python 3.11.2, which Debian 12 has, misreads a lookahead in a possessive repeat.
_STRING = re.compile(r"""("{3}|'{3}|"|')((?:[^\\"']++|\\.|["'])*?)\1""", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:[\n\\'"/abfnrtv]|[0-3]?[0-7]{1,2}|x\w{2}|u\w{4}|U\w{8})""", re.ASCII)
_CLOSINGS = {"[": "]", "(": ")"}


class Notation:
    """Reads JSON and Python's literals alike. Each method gives what starts at a position of a
    text, and its end, or raises ValueError."""

    def __init__(self, true: str, false: str, null: str) -> None:
        """The spellings that a grammar enforces."""
        self.words = {True: true, False: false, None: null}

    def read(self, text: str, start: int) -> tuple[Value, int]:
        start = expect(SPACE, text, start).end()
        first = text[start : start + 1]
        if first == "{":
            return self.read_members(text, start + 1, self.read_key, "}")
        if first in _CLOSINGS:
            return self._read_items(text, start + 1, _CLOSINGS[first])
        if number := _NUMBER.match(text, start):
            return Number(number[0]), number.end()
        if word := _WORD.match(text, start):
            return _WORDS[word[0]], word.end()
        return self.read_string(text, start)

    def read_string(self, text: str, start: int) -> tuple[str, int]:
        string = expect(_STRING, text, start)
        value = _ESCAPE.sub(_unescape, string[2])
        # JSON writes a character past U+FFFF as two escapes.
        return value.encode("utf-16", "surrogatepass").decode("utf-16"), string.end()

    def read_key(self, text: str, start: int) -> tuple[str, int]:
        key, end = self.read(text, start)
        if not isinstance(key, str):
            raise ValueError("a key must be a string or a number")
        return str(key), expect(r"\s*:", text, end).end()

    def read_members(
        self, text: str, start: int, read_key: ReadKey, closing: str
    ) -> tuple[dict[str, Value], int]:
        """From just after the opening bracket."""
        members: dict[str, Value] = {}
        position = expect(SPACE, text, start).end()
        while not text.startswith(closing, position):
            key, position = read_key(text, position)
            members[key], position = self.read(text, position)
            position = _next_item(text, position, closing)
        return members, position + 1

    def _read_items(self, text: str, start: int, closing: str) -> tuple[list[Value], int]:
        items = []
        position = expect(SPACE, text, start).end()
        while not text.startswith(closing, position):
            item, position = self.read(text, position)
            items.append(item)
            position = _next_item(text, position, closing)
        return items, position + 1


JSON = Notation("true", "false", "null")
PYTHON = Notation("True", "False", "None")


def _next_item(text: str, position: int, closing: str) -> int:
    return expect(rf"\s*(?:,\s*|(?=\{closing}))", text, position).end()


def _unescape(escape: re.Match[str]) -> str:
    return "/" if escape[0] == r"\/" else codecs.decode(escape[0], "unicode_escape")
