"""An input that can be read more than once, whatever the user gave."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

from protocol.config import Config
from protocol.errors import UsageError
from splitbatch._tables.options import JobOptions

if TYPE_CHECKING:
    from splitbatch._tables.input.inputs import Input


@contextmanager
def open_file(name: str) -> Iterator[IO[bytes]]:
    if name == "-" and sys.stdin.isatty():
        raise UsageError("the input is -, but nothing is piped to stdin")
    try:
        opened = nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from error
    with opened as file:
        yield file


@contextmanager
def open_source(
    config: Config, location: str | list[str], options: JobOptions
) -> Iterator["Input"]:
    """Pipes and URLs are copied. No copy, and nothing made from the input, outlives the process."""
    from jobs.store.files import write_private
    from splitbatch._launch.home import Home
    from splitbatch._launch.reaper import Reaper
    from splitbatch._tables.files import File, base_name, download, find_files, is_url
    from splitbatch._tables.input.inputs import open_input

    @cache
    def folder() -> Path:
        return stack.enter_context(Reaper(Home(config.home).path / "tmp")).folder

    def scratch() -> Path:
        return Path(tempfile.mkdtemp(dir=folder()))

    def copied(name: str, chunks: Iterator[bytes]) -> File:
        write_private(path := scratch() / base_name(name), chunks, config.max_job_bytes)
        return File(name, path)

    def on_disk(name: str) -> File:
        if is_url(name):
            return copied(name, download(name))
        with open_file(name) as file:
            if name != "-" and Path(name).is_file():
                return File(name, Path(name))
            return copied("stdin" if name == "-" else name, iter(partial(file.read, 1 << 20), b""))

    with ExitStack() as stack:
        files = [
            on_disk(name)
            for each in ([location] if isinstance(location, str) else location)
            for name in (["-"] if each == "-" else find_files(each))
        ]
        yield open_input(files, options, config.max_job_bytes, scratch)
