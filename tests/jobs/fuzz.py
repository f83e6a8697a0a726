"""Feeds damaged files to the reader and the row parser.

python -m tests.jobs.fuzz --seconds 600
"""

import argparse
import gzip
import json
import random
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import msgspec

from jobs.input.reader import read_rows
from jobs.records import Payload
from jobs.store import plan
from jobs.validation import dialects
from jobs.validation.fields import REFUSED, ChatBody, CompletionBody
from jobs.validation.rows import RowParser
from protocol.errors import UsageError
from tests.jobs.samples import chat, jsonl

_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
_ROWS = [
    chat("a", 'A "quoted" {brace} \\ é 🦜', max_tokens=4, logit_bias={"5": 1}, stop=["x"]),
    chat(7, [{"type": "text", "text": "parts"}], tools=[_TOOL], tool_choice=_TOOL),
    chat("s", response_format={"type": "json_schema", "json_schema": {"schema": {}}}),
    {"messages": [{"role": "assistant", "tool_calls": [_TOOL]}, {"role": "tool", "content": ""}]},
    {"prompt": [[1, 2], "text"], "structured_outputs": {"choice": ["a"]}, "seed": 1},
    {
        "url": "/v1/responses",
        "instructions": "Be brief.",
        "input": [
            {"role": "developer", "content": [{"type": "input_text", "text": "a"}] * 2},
            {"type": "reasoning", "summary": [{"text": "Hm."}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": {}}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [_TOOL]},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {}}},
        "reasoning": {"effort": "low"},
        "metadata": {"a": "b"},
    },
]
_BYTES = [*(bytes([c]) for c in b'{}[]",:\\\n\r\0\xff#-e '), b"NaN", b"\\ud800", b"\xef\xbb\xbf"]
_VALUES = [None, True, -1, 0, 1.5, 2**70, 1e308, float("nan"), "", "x", "7", [], {}, [[]], [None]]
_NAMES = [*ChatBody.__struct_fields__, *CompletionBody.__struct_fields__, *REFUSED, "type", "url"]
_NAMES += [*sorted(dialects.FIELDS), "prefix", "schema", "input_schema", "name"]


def damaged_file(rng):
    rows = json.loads(json.dumps(rng.choices(_ROWS, k=rng.randint(1, 5))))
    for _ in range(rng.randint(0, 4)):
        _change_a_value(rng, rng.choice(rows))
    indent = rng.choice([None, 0, 2])
    text = rng.choice([jsonl(rows).decode(), json.dumps(rows, indent=indent)])
    data = bytearray(text.encode(rng.choice(["utf-8"] * 8 + ["utf-16", "utf-32"])))
    if rng.random() < 0.05:
        data = bytearray(gzip.compress(data, mtime=0))
    for _ in range(rng.choice([0, 0, 1, 2, 8])):
        at = rng.randint(0, len(data))
        data[at : at + rng.choice([0, 1, 30])] = rng.choice(_BYTES) * rng.choice([0, 1, 1, 70])
    return bytes(data)


def _change_a_value(rng, node):
    if isinstance(node, dict):
        key = rng.choice(list(node) if node and rng.random() < 0.8 else _NAMES)
        child = node.get(key)
    else:
        key = rng.randrange(len(node))
        child = node[key]
    if child and isinstance(child, (dict, list)) and rng.random() < 0.8:
        _change_a_value(rng, child)
    else:
        node[key] = json.loads(json.dumps(rng.choice(_VALUES)))


def check(seed, path):
    """A file is refused, or gives rows in order that each fail or can be stored and planned."""
    path.write_bytes(damaged_file(random.Random(seed)))
    parser = RowParser("tiny", 1, 0)
    try:
        rows = [parser.parse(n, raw) for n, raw in enumerate(read_rows(path, 1 << 20), 1)]
    except UsageError:
        return
    assert [row.line for row in rows] == sorted(row.line for row in rows)
    with closing(sqlite3.connect(":memory:")) as db:
        planner = plan.Planner(db)
    for row in rows:
        assert (row.payload is None) != (row.failure is None)
        msgspec.json.encode([row.custom_id, row.failure])
        if row.payload:
            assert len(msgspec.msgpack.decode(row.packed, type=Payload).requests) >= 1
            planner.add(row.number, row.payload.requests[0], row.packed)


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--seconds", type=float, default=60)
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    deadline, seed = time.monotonic() + arguments.seconds, arguments.seed
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < deadline:
            try:
                check(seed, Path(folder) / "input")
            except Exception as error:
                error.add_note(f"repeat with --seed {seed}")
                raise
            seed += 1
    print(f"{seed - arguments.seed} files, no fault")


if __name__ == "__main__":
    main()
