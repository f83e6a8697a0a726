"""The manual's pages, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# A command is a loop, or a line with its continuations.
_COMMAND = re.compile(r"^\$ (for .*?\bdone\n|(?:[^\n]*\\\n)*[^\n]*\n)", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return _FENCE.sub("", page.read_text())


def code_blocks(page):
    """Pairs of a language and its code."""
    return _FENCE.findall(page.read_text())


def session(block):
    """Pairs of a `console` block's command and the output that is shown for it."""
    _, *parts = _COMMAND.split(block)
    return list(zip(parts[::2], parts[1::2], strict=True))
