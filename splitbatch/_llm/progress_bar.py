"""A call's progress, in a terminal or a notebook."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from splitbatch._llm.messages import Progress

UseTqdm = bool | Callable[..., Any]  # as in vLLM, it may be what makes the bar


def is_watched() -> bool:
    """In a log file a bar is only noise."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


@contextmanager
def progress_bar(use_tqdm: UseTqdm, total: int) -> Iterator[Callable[[Progress], None]]:
    """A bar that the caller makes is shown anywhere."""
    if not (callable(use_tqdm) or (use_tqdm and is_watched())):
        yield lambda _: None
        return
    with warnings.catch_warnings(action="ignore"):  # that a notebook without widgets gets text
        from tqdm.auto import tqdm
    make = use_tqdm if callable(use_tqdm) else tqdm
    with make(total=total, desc="Processed prompts", **_shape()) as bar:

        def show(progress: Progress) -> None:
            bar.update(total - progress.rows_left - bar.n)
            if progress.note or round(progress.tokens_per_second):
                bar.set_postfix_str(progress.note or f"{progress.tokens_per_second:,.0f} tokens/s")

        yield show


def _shape() -> dict[str, Any]:
    """tqdm would draw nothing on a terminal that reports no size, as a container's may."""
    with suppress(OSError):
        if not os.get_terminal_size(2).lines:
            return {"ncols": 100, "nrows": 24}
    return {"dynamic_ncols": True}
