"""What a trial on a few rows shows, and what it says about the whole job."""

from array import array
from base64 import b64decode
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from jobs.input.decoding import ANY_SIZE, unpacked
from jobs.input.reader import read_rows
from jobs.store.output.responses import chat_choice
from jobs.validation.rows import RowParser
from protocol.config import Config
from protocol.errors import UsageError
from protocol.requests import Chat, Prompt, Text
from splitbatch._cli.source import open_source
from splitbatch._cli.terminal import count, duration
from splitbatch._cli.views import Json
from splitbatch._tables.files import File, format_of
from splitbatch._tables.lines import whole_lines
from splitbatch._tables.options import JobOptions, Layout

if TYPE_CHECKING:
    from jobs.validation.check import Report

_EXAMPLES = 3
_SHOWN_CHARACTERS = 300


def examples(config: Config, requests: Path, output: Iterable[bytes]) -> Iterator[str]:
    """The first rows' prompts, or a chat's last message, with their answers."""
    parser = RowParser(config.model, 0, 0)
    lines = (line for chunk in whole_lines(output) for line in chunk.splitlines())
    rows = zip(read_rows(requests, config.max_job_bytes), lines, strict=False)
    for number, (raw, line) in enumerate(islice(rows, _EXAMPLES), 1):
        row = msgspec.json.decode(line)
        yield f"{_clipped(row['custom_id'] or f'line {raw.line}')}:"
        if payload := parser.parse(number, raw).payload:
            yield f"  prompt: {_clipped(_text(payload.requests[0].prompt))}"
        if row["error"]:
            yield f"  error: {_clipped(row['error']['message'])}"
        else:
            match row["response"]["body"]:
                case {"output": items, "status": status}:
                    choice = chat_choice(items, status)
                case body if "choices" not in body:
                    yield f"  {_pooled(body)}"
                    continue
                case body:
                    choice = body["choices"][0]
            cut = " (cut off)" if choice["finish_reason"] == "length" else ""
            yield f"  answer{cut}: {_clipped(_answer(choice))}"


def _text(prompt: Prompt) -> str:
    if isinstance(prompt, Chat):
        if isinstance(content := prompt.messages[-1]["content"], list):
            return " ".join(part.get("text", "[image]") for part in content)
        return str(content)
    return prompt.text if isinstance(prompt, Text) else str(prompt.ids)


def _answer(choice: dict[str, Any]) -> str:
    if "message" not in choice:
        return str(choice["text"])
    calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
    said = [choice["message"]["content"], *(f"{c['name']}({c['arguments']})" for c in calls)]
    return " ".join(filter(None, said))


def _pooled(body: dict[str, Any]) -> str:
    items = sorted(body.get("data") or body["results"], key=lambda item: item["index"])
    if (vector := items[0].get("embedding")) is None:
        scores = (item.get("score", item.get("relevance_score")) for item in items)
        return f"scores: {_clipped(', '.join(f'{score:.4g}' for score in scores))}"
    if isinstance(vector, str):
        vector = array("f", b64decode(vector))
    start = ", ".join(f"{number:.4f}" for number in vector[:4])
    return f"embedding: {count(len(vector), 'number')}, starting with {start}"


def _clipped(text: str) -> str:
    """A template's instructions are at one end, and the row's own text often at the other."""
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


class Estimate(msgspec.Struct, frozen=True, omit_defaults=True):
    """The whole job, if its other rows are like the pilot's."""

    rows: int
    prompt_tokens: int
    completion_tokens: int | None = None  # a check cannot tell
    job_seconds: float | None = None  # nor can a pilot that computed nothing

    @classmethod
    def of_check(cls, report: "Report", rows: int) -> Self:
        return cls(rows, round(report.prompt_tokens * rows / report.rows))

    @classmethod
    def of_job(cls, batch: Json, rows: int, computed: int, seconds: float) -> Self:
        """The pilot `batch` has taken `seconds` for the rows that it `computed`."""
        scale, progress = rows / batch["request_counts"]["total"], batch["progress"]
        return cls(
            rows,
            round(scale * progress["prompt_tokens"]),
            round(scale * progress["completion_tokens"]),
            round(seconds * rows / computed, 3) if computed else None,
        )

    def figures(self) -> dict[str, float]:
        return {f"estimated_{name}": value for name, value in msgspec.to_builtins(self).items()}

    def __str__(self) -> str:
        parts = [f"{self.prompt_tokens:,} prompt tokens"]
        if self.completion_tokens is not None:
            parts.append(f"{self.completion_tokens:,} output tokens")
        if self.job_seconds is not None:
            pace = "at this pace; a pilot too small to fill the batches is slower than its job"
            parts.append(f"{duration(self.job_seconds)} {pace}")
        return f"estimate for all {count(self.rows, 'row')}: {', '.join(parts)}"


def has_more_rows(config: Config, location: str, rows: int) -> bool:
    """For an output that exists. One that cannot be read is not known to have fewer."""
    try:
        with open_source(config, location, JobOptions()) as source:
            return any(so_far > rows for so_far in accumulate(_row_counts(*source.files)))
    except UsageError:
        return True


def _row_counts(file: File) -> Iterator[int]:
    if format_of(file.name) in (None, "jsonl") or not file.path.stat().st_size:
        return (chunk.count(b"\n") for chunk in unpacked(file.path, ANY_SIZE))
    from splitbatch._tables.formats import read_table

    return (batch.num_rows for batch in read_table([file], Layout(), ANY_SIZE))
