"""Finds where rows start and end in a stream, without parsing them."""

import io
import re
from collections.abc import Iterator

MAX_ROW_BYTES = 32 << 20
_HEAD_BYTES = 64 << 10  # kept of a row that is too large, to find its custom_id
_LONG_LINE_BYTES = 1 << 20  # outside an array, a row that runs this far takes its whole line
_LOOKAHEAD = 4096
_STRETCH = 16 << 10
_DOUBT_BYTES = 64 << 10  # how far a row in an array may run past what looks like the next row
_OPEN, _CLOSE, _NEWLINE = b"{}\n"

# Repeats of a group are bounded, because the regex engine keeps memory for each.
_BLANK = re.compile(rb"(?:[ \t\n\f\v\0\x1a]+|\xef\xbb\xbf|\xc2\xa0|\xe2\x80\x8b){0,1000}")
_TO_BRACKET = re.compile(rb'(?:[^"{}\[\]\n]+|"[^"\\\n]*"){0,1000}([{}\[\]]?)')
_IN_STRING = re.compile(rb'(?:[^"\\\n]+|\\.){0,1000}')
_NEXT_LINE = re.compile(rb'\n(?:[ \t]{0,1000}\n){0,3}([ \t]{0,1000})(\{ ?"custom_id"|.?)')
_SCALAR = re.compile(rb'(?:"(?:[^"\\\n]|\\.){0,1000}"|[^,\]\n]){1,1000}')
_LINE = re.compile(rb"[^\n]*")
_FIRST_KEY = re.compile(rb'\{\s{0,100}"(\w{1,40})"')
_ENDS_ITEM = re.compile(rb"[ \t]*(?:\n|,\s*\{|,?\s*\]\s*$|$)")


def _like(row: bytes | bytearray, keys: bytes = b"custom_id") -> re.Pattern[bytes]:
    """Finds a next item that starts with one of `keys` or as `row` does."""
    first = _FIRST_KEY.match(row)
    keys += b"|" + (bytes(first[1]) if first else b"messages|prompt")
    return re.compile(rb',\s{0,100}\{\s{0,100}"(?:%s)"\s{0,9}:' % keys)


class Scanner:
    """A window on the stream. Passing over a row collects it, in memory bounded by the limit."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.line = 1
        self.indent = 0  # of the current line
        self._chunks = chunks
        self._buffer = b""
        self._at = 0
        self._row = bytearray()
        self._row_size = 0

    def peek(self, size: int) -> bytes:
        self._fill(max(size, _LOOKAHEAD))
        return self._buffer[self._at : self._at + size]

    def skip(self, size: int) -> None:
        self._at += size

    def skip_blank(self) -> None:
        while blank := self._match(_BLANK):
            self._at += len(blank)
            self.line += blank.count(b"\n")
            _, newline, tail = blank.rpartition(b"\n")
            if newline:
                self.indent = len(tail)

    def whole_lines(self) -> Iterator[bytes]:
        """Lines that look like one object each. Asking for the next one passes over the last."""
        lines = io.BytesIO(self._buffer)  # not a copy
        lines.seek(self._at)
        for line in lines:
            if line[0] != _OPEN or line[-1] != _NEWLINE or line[-2] != _CLOSE:
                return
            yield line
            self._at += len(line)
            self.line += 1
            self.indent = 0

    def pass_line(self) -> None:
        while text := self._match(_LINE):
            self._collect(text)

    def pass_scalar(self) -> None:
        while text := self._match(_SCALAR):
            self._collect(text)

    def pass_brackets(self, in_array: bool) -> None:
        """Passes to the matching bracket or, if the value is cut off, to where the next starts."""
        depth = 0
        first_line = self.line
        flat = False  # printed one item a line, with no indentation
        searched = 0
        while depth := self._pass_stretch(depth):
            if in_array and (doubtful := len(self._row) - _DOUBT_BYTES) > searched + _STRETCH:
                if _like(self._row).search(self._row, max(searched - 256, 0), doubtful):
                    return
                searched = doubtful
            if self._row_size > _LONG_LINE_BYTES and self.line == first_line and not in_array:
                return self.pass_line()
            mark = self.peek(1)
            if not mark:
                return
            if mark == b'"':
                self._pass_string()
            elif mark == b"\n":
                indent, start = self._next_line()
                if self._row_size == 1:
                    flat = start == b'"' and indent <= self.indent
                if not self._continues(indent, start, flat):
                    return
                if start == b"{" and self.line == first_line and not self._awaits_object():
                    return
                self._collect(mark)
                self.line += 1

    def row(self) -> tuple[bytes, bool]:
        """What was passed over since the last call, and whether that is only its beginning."""
        row, too_large = bytes(self._row), self._row_size > MAX_ROW_BYTES
        self._row.clear()
        self._row_size = 0
        return row, too_large

    def realign(self, row: bytes) -> bytes:
        """Moves to the end of an array's broken row, which its brackets may not have shown.

        That is where an object starts as this one did. Returns what is left of `row`.
        """
        if found := _like(row).search(row):
            return self._put_back(row, found.start())
        ahead = self.peek(_DOUBT_BYTES)
        if not ahead.strip() and row.rstrip().endswith(b"]"):
            return self._put_back(row, row.rindex(b"]"))
        if not _ENDS_ITEM.match(ahead):
            found = _like(row, b"custom_id|messages|prompt").search(ahead)
            if not found and len(ahead) < _DOUBT_BYTES:  # it is the last row
                found = re.search(rb"\]\s*$", ahead)
            rest = ahead[: found.start()] if found else b""
            self._at += len(rest)
            self.line += rest.count(b"\n")
            row += rest
        return row

    def _put_back(self, row: bytes, start: int) -> bytes:
        self._buffer, self._at = row[start:] + self._buffer[self._at :], 0
        self.line -= row.count(b"\n", start)
        return row[:start]

    def _pass_stretch(self, depth: int) -> int:
        """Passes to depth 0, a newline, a string with escapes or the stretch's end."""
        self._fill()
        end = self._at
        for match in _TO_BRACKET.finditer(self._buffer, self._at, self._at + _STRETCH):
            end, bracket = match.end(), match[1]
            if not bracket:
                break
            depth += 1 if bracket in b"{[" else -1
            if depth == 0:
                break
        self._collect(self._buffer[self._at : end])
        return depth

    def _continues(self, indent: int, start: bytes, flat: bool) -> bool:
        """Whether the next line belongs to the open value. A cut-off row must swallow no other."""
        if len(start) > 1:
            return False
        if start == b"{":
            return indent > self.indent or (flat and self._row.endswith((b"[", b",")))
        return indent > self.indent or flat or start in b'"}],'

    def _awaits_object(self) -> bool:
        """If not, an object on the next line is a row of its own, however it is indented."""
        return self._row[-64:].rstrip().endswith((b"[", b":", b"},"))

    def _next_line(self) -> tuple[int, bytes]:
        self._fill(2 * _LOOKAHEAD)
        match = _NEXT_LINE.match(self._buffer, self._at)
        assert match
        return len(match[1]), match[2]

    def _pass_string(self) -> None:
        """A string that is never closed ends with its line."""
        self._collect(b'"')
        while text := self._match(_IN_STRING):
            self._collect(text)
        if (mark := self.peek(1)) != b"\n":
            self._collect(mark)

    def _match(self, pattern: re.Pattern[bytes]) -> bytes:
        self._fill()
        match = pattern.match(self._buffer, self._at)
        return match[0] if match else b""

    def _collect(self, text: bytes) -> None:
        self._at += len(text)
        self._row_size += len(text)
        if self._row_size <= MAX_ROW_BYTES:
            self._row += text
        else:
            del self._row[_HEAD_BYTES:]

    def _fill(self, size: int = _LOOKAHEAD) -> None:
        while len(self._buffer) - self._at < size:
            chunk = next(self._chunks, None)
            if chunk is None:
                return
            self._buffer = self._buffer[self._at :] + chunk
            self._at = 0
