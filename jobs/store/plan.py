"""The order in which rows run: those that share a prefix together, and long ones early.

A prompt's key has a checksum for each whole piece of it, and a piece is about one KV block. So
sorting keys orders the prompts as their trie would, from a thirty-second of their bytes. SQLite
does the sorting, on disk.

    node     a prefix after which prompts part ways; the empty one is node 0
    length   the class of a row's time, and of a node the longest below it
    group    rows that share most of what they share at all; they get one `prefix`

The plan walks the trie depth first, and at each node takes what is longest first.
"""

import re
import sqlite3
import struct
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from zlib import crc32

import msgspec

from jobs.store import database
from protocol.requests import Chat, Image, Prompt, Request, Text, Tokens

_PIECE = 128  # bytes; about four to a token
_LINK = 4  # bytes of key for each piece
_GROUP_DEPTH = 2  # pieces: a shorter prefix is not worth steering rows for
_OPEN_ENDED_TOKENS = 4096  # a guess at a row with no `max_tokens`
_MAX_DUPLICATES = 256  # bounds the results that one answer turns into
_PLACED_AT_ONCE = 1000
_IMAGE_DIGESTS = 32  # 2 KB, as much as 512 tokens of text

_encode = msgspec.msgpack.Encoder().encode
_pieces = re.compile(b".{%d}" % _PIECE, re.DOTALL).findall

# The queue of a recursive query is on disk too. An entry with no id stands for its parent's own
# rows of one length. `base` is the depth of the last node above that keeps its rows together: one
# that adds a single piece does not, since its prompts may have only a few more bytes in common.
# Ids break ties, so that such a node's rows of one length are still neighbours.
_WALK = """
CREATE TEMP TABLE route AS WITH RECURSIVE walk (id, parent, depth, length, base, tie) AS (
    SELECT 0, NULL, 0, 0, 0, 0
    UNION ALL
    SELECT nodes.id, nodes.parent, nodes.depth, nodes.length,
        CASE WHEN walk.depth > base + 1 THEN walk.depth ELSE base END,
        coalesce(nodes.id, nodes.parent)
    FROM walk JOIN nodes ON nodes.parent = walk.id
    ORDER BY 5 DESC, 4 DESC, 6
) SELECT parent AS node, length FROM walk WHERE id IS NULL
"""


@dataclass(slots=True)
class _Node:
    id: int
    depth: int  # in pieces
    length: int = 0


def _key(text: bytes) -> bytearray:
    return bytearray(array("I", map(crc32, _pieces(text))))


def _text(prompt: Prompt) -> bytes:
    """Bytes that start alike where the tokens will."""
    if type(prompt) is Text:
        if prompt.images:
            return "".join(map(_image_text, prompt.images)).encode() + prompt.text.encode()
        return prompt.text.encode()
    if type(prompt) is Tokens:
        return struct.pack(f"{len(prompt.ids)}i", *prompt.ids)  # twice as fast as an array
    assert isinstance(prompt, Chat)
    text = ""
    for message in _with_images_as_text(prompt) if prompt.images else prompt.messages:
        text += f"{message['role']}\0{message['content']}\0"
    if prompt.tools or prompt.template_kwargs:  # templates print these ahead of the conversation
        return _encode([prompt.tools, prompt.template_kwargs]) + text.encode()
    return text.encode()


def _image_text(image: Image) -> str:
    """Long enough to make a group of the rows that share it."""
    return image.digest.hex() * _IMAGE_DIGESTS


def _with_images_as_text(chat: Chat) -> Iterator[dict[str, str]]:
    """A message's images go first. Rows that ask first and show it then still share its vectors."""
    images = map(_image_text, chat.images)
    for message in chat.messages:
        if isinstance(parts := message["content"], list):
            shown = [next(images) for part in parts if part["type"] == "image"]
            message = message | {"content": "".join(shown + [x.get("text", "") for x in parts])}
        yield message


class Planner:
    """Takes every valid row, then writes the `plan` and `duplicates` tables.

    `leaves` has each row under its deepest node. A row with no key goes straight there, unsorted.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        db.execute("CREATE TEMP TABLE keyed (row INTEGER PRIMARY KEY, key, length)")
        db.execute(
            "CREATE TEMP TABLE leaves (node, length, row, prefix, PRIMARY KEY (node, length, row)) "
            "WITHOUT ROWID"
        )
        db.execute("CREATE TEMP TABLE greedy (row INTEGER PRIMARY KEY, hash)")
        db.execute("CREATE TEMP TABLE placed (node, length, row, prefix)")
        db.execute("CREATE TEMP TABLE nodes (id, parent, depth, length)")
        # For the first three tables: rows laid end to end, until `flush`.
        self._keyed: list[object] = []
        self._leaves: list[object] = []
        self._greedy: list[object] = []

    def add(self, row: int, request: Request, packed: bytes) -> None:
        """`request` is the row's first, and `packed` its whole payload."""
        text = _text(request.prompt)
        # A row's time is mostly its decode steps; a step prefills some hundreds of tokens.
        answer = request.sampling.max_tokens
        steps = (_OPEN_ENDED_TOKENS if answer is None else answer) + len(text) // 1024
        if len(text) < _PIECE:
            self._leaves += steps.bit_length(), row
        else:
            self._keyed += row, _key(text), steps.bit_length()
        if not request.sampling.temperature:
            self._greedy += row, hash(packed)

    def flush(self) -> None:
        for table, marks, values in [
            ("keyed", "(?, ?, ?)", self._keyed),
            ("leaves", "(0, ?, ?, 0)", self._leaves),
            ("greedy", "(?, ?)", self._greedy),
        ]:
            database.insert(self._db, table, marks.count("?"), values, marks)
            values.clear()

    def write(self) -> None:
        db = self._db
        db.execute("DELETE FROM greedy WHERE row IN (SELECT row FROM results)")
        self._find_duplicates()
        for table in ("results", "duplicates"):
            if db.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone():
                db.execute(f"DELETE FROM keyed WHERE row IN (SELECT row FROM {table})")
                db.execute(f"DELETE FROM leaves WHERE row IN (SELECT row FROM {table})")
        self._build_trie()
        db.execute(_WALK)
        # Ties keep the input's order, so that reads and result inserts stay close together.
        db.execute(
            "INSERT INTO plan (row, prefix) SELECT row, prefix "
            "FROM route CROSS JOIN leaves USING (node, length) ORDER BY route.rowid, row"
        )

    def _find_duplicates(self) -> None:
        """A greedy row that repeats an earlier one does not run: it gets that row's answer."""
        repeated = self._db.execute(
            "SELECT payload, row FROM greedy CROSS JOIN rows USING (row) WHERE hash IN "
            "(SELECT hash FROM greedy GROUP BY 1 HAVING count(*) > 1) ORDER BY hash, row"
        )
        self._db.executemany("INSERT INTO duplicates VALUES (?, ?, ?)", _pair(repeated))

    def _build_trie(self) -> None:
        db = self._db
        nodes: list[object] = []
        placed = _place(db.execute("SELECT row, key, length FROM keyed ORDER BY key"), nodes)
        while values := list(chain.from_iterable(islice(placed, _PLACED_AT_ONCE))):
            database.insert(db, "placed", 4, values)
            database.insert(db, "nodes", 4, nodes)
            nodes.clear()
        db.execute("INSERT INTO leaves SELECT * FROM placed ORDER BY node, length, row")
        db.execute("INSERT INTO nodes (parent, length) SELECT DISTINCT node, length FROM leaves")
        db.execute("CREATE INDEX children ON nodes (parent)")


def write_input_order(db: sqlite3.Connection) -> None:
    db.execute("INSERT INTO plan SELECT row, row, 0 FROM rows WHERE payload IS NOT NULL")


def _pair(rows: Iterable[tuple[bytes, int]]) -> Iterator[tuple[int, int, int]]:
    current, first, duplicates = b"", 0, 0
    for payload, row in rows:
        if payload == current and duplicates < _MAX_DUPLICATES:
            duplicates += 1
            yield first, row, database.checksum(first, row)
        else:
            current, first, duplicates = payload, row, 0


def _place(
    rows: Iterator[tuple[int, bytes, int]], nodes: list[object]
) -> Iterator[tuple[object, ...]]:
    """Yields the rows of `placed`, and appends those of `nodes` as their last prompts pass.

    In key order, whatever a row shares with any row it shares with a neighbour.
    """
    current = next(rows, None)
    if current is None:
        return
    path, ids = [_Node(0, 0)], count(1)
    group = before = last_depth = 0
    for following in chain(rows, [(0, b"", 0)]):
        row, key, length = current
        after = _common_depth(key, following[1])
        if after > before:
            path.append(_Node(next(ids), after))
        node = path[-1]
        node.length = max(node.length, length)
        while path[-1].depth > after:
            ended = path.pop()
            if path[-1].depth < after:
                path.append(_Node(next(ids), after))
            path[-1].length = max(path[-1].length, ended.length)
            nodes += ended.id, path[-1].id, ended.depth, ended.length
        group += before < _GROUP_DEPTH or 2 * before <= max(node.depth, last_depth)
        yield node.id, length, row, group if node.depth >= _GROUP_DEPTH else 0
        current, before, last_depth = following, after, node.depth


def _common_depth(a: bytes, b: bytes) -> int:
    size = min(len(a), len(b))
    different_bits = (int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])).bit_length()
    return (8 * size - different_bits) // (8 * _LINK)
