"""Finds the files that a path, a folder, a glob or a URL stands for."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from protocol.errors import UsageError
from protocol.extras import require_extra

Format = Literal["csv", "tsv", "parquet", "xlsx", "jsonl"]

_FORMATS: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
_PACKINGS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
# As in .crc, _SUCCESS, the lock of an open workbook, and the folder that only root may read.
_HIDDEN = (".", "_", "~$", "lost+found")


class File(NamedTuple):
    name: str  # as the user knows it
    path: Path  # itself, or a copy on this machine

    @property
    def is_piped(self) -> bool:
        return not is_url(self.name) and self.path != Path(self.name)


def is_url(location: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+:]+://", location))


def plain_location(location: str) -> str:
    """A file:// URL as the path that it is."""
    return location.removeprefix("file://")


def base_name(name: str) -> str:
    return PurePosixPath(name.partition("?")[0] if is_url(name) else name).name


def packing_of(name: str) -> str | None:
    return _PACKINGS.get(os.path.splitext(base_name(name))[1].lower())


def format_of(name: str) -> Format | None:
    """By the extension, which may be followed by that of a packing."""
    stem = os.path.splitext(base_name(name))[0] if packing_of(name) else base_name(name)
    return _FORMATS.get(os.path.splitext(stem)[1].lower())


def find_files(location: str) -> list[str]:
    """Their paths or URLs, in the order in which they are read."""
    location = plain_location(location)
    names = _find_remote(location) if is_url(location) else _find_local(location)
    if not names:
        raise UsageError(f"cannot read {location}: it has no JSONL, CSV, TSV, Parquet or xlsx file")
    if len(kinds := sorted({format_of(name) or "other" for name in names})) > 1:
        raise UsageError(
            f"{location} has files of several formats ({', '.join(kinds)}); choose one with a "
            f"glob in quotes, such as 'FOLDER/*.{kinds[0]}'"
        )
    return sorted(names, key=_natural_order)


def _find_local(location: str) -> list[str]:
    if os.path.isdir(location):
        found = (os.path.join(folder, name) for folder, names in _walk(location) for name in names)
        return _data_files(location, filter(os.path.isfile, found))
    if os.path.lexists(location) or not glob.has_magic(location):
        return [location]
    names = filter(os.path.isfile, glob.glob(location, recursive=True))
    return [name for name in names if not _is_hidden(name, location)]


def _walk(location: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder that is not hidden, with its files. Links are followed, to each folder once."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}")

    seen = set()
    for folder, inner, names in os.walk(Path(location), onerror=refuse, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        inner[:] = sorted(name for name in inner if is_new and not name.startswith(_HIDDEN))
        if is_new:
            yield folder, names


def _find_remote(url: str) -> list[str]:
    with remote(url, "read") as (system, path):
        if system.isfile(path):
            return [url]
        if glob.has_magic(path):
            found = system.glob(path, detail=True)
            names = [name for name, about in found.items() if about["type"] == "file"]
            names = [name for name in names if not _is_hidden(name, path)]
        else:
            system.info(path)  # `isfile` hides why it failed
            names = _data_files(path, system.find(path))
        return [system.unstrip_protocol(name) for name in names]


def _data_files(folder: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if format_of(name) and not _is_hidden(name, folder)]


def _is_hidden(name: str, location: str) -> bool:
    """Only by the parts of its path that the folder or the glob does not spell out."""
    parts = Path(name).parts
    pairs = zip(parts, Path(location).parts, strict=False)
    spelled = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return any(part.startswith(_HIDDEN) and part != ".." for part in parts[spelled:])


def would_find(location: str, name: str) -> bool:
    """Whether a folder or a glob would stand for this file too, once it existed."""
    location, name = plain_location(location), plain_location(name)
    if not is_url(location) and (location == "-" or os.path.isfile(location)):
        return False
    location, name = (
        each.rstrip("/") if is_url(each) else os.path.realpath(each) for each in (location, name)
    )
    if name.startswith(f"{location}/"):
        return bool(_data_files(location, [name]))
    if os.path.isdir(location):  # a link in it may lead to the file's folder
        parent, folders = os.path.dirname(name), (folder for folder, _ in _walk(location))
        return bool(_data_files(parent, [name])) and parent in map(os.path.realpath, folders)
    if not glob.has_magic(location) or _is_hidden(name, location):
        return False
    from fsspec.utils import glob_translate

    return bool(re.match(glob_translate(location), name))


def _natural_order(name: str) -> list[str | int]:
    """part-2 comes before part-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def download(url: str) -> Iterator[bytes]:
    with remote(url, "read") as (system, path), system.open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            yield chunk


@contextmanager
def remote(url: str, verb: str) -> Iterator[tuple[Any, str]]:
    """A URL's fsspec file system and its path there. Whatever fails within is a UsageError."""
    import fsspec

    if url.startswith(("s3://", "s3a://")):
        require_extra("s3", "an S3 URL", module="s3fs")
    try:
        yield fsspec.url_to_fs(url)
    except FileNotFoundError as error:
        raise UsageError(f"cannot {verb} {url}: no such file, folder or bucket") from error
    except Exception as error:  # each store's library has errors of its own
        raise UsageError(f"cannot {verb} {url}: {error or type(error).__name__}") from error
