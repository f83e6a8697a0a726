"""Reads a file, but only inside --media-root."""

import os
import stat
from pathlib import Path
from urllib.parse import unquote

from jobs.input.images.refusals import MAX_IMAGE_BYTES, forbidden, too_large, unavailable
from protocol.config import Config
from protocol.errors import UsageError

_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # opening a pipe would wait for its writer


def require_media_root(config: Config) -> None:
    """A mistyped one should show before a model loads, and not as a failure in every row."""
    if config.media_root and not os.path.isdir(os.path.expanduser(config.media_root)):
        raise UsageError(f"--media-root {config.media_root} is not a folder")


def read_path(source: str, media_root: str | None) -> bytes:
    """A relative path starts at the root."""
    if source[:7].lower() == "file://":
        source = unquote(source[7:].removeprefix("localhost"))
    elif "://" in source[:16]:
        raise forbidden("is not a data: URL, an http or https URL, or a path")
    if not media_root:
        raise forbidden("is a path, and no --media-root says where images may be read")
    try:
        root = Path(media_root).expanduser().resolve()
        path = (root / source).resolve()
        if not path.is_relative_to(root):  # whether it exists or not, which must not show
            raise forbidden("is outside --media-root")
        return _read_below(root, path.relative_to(root))
    except (OSError, ValueError, RuntimeError) as error:  # the last is for a loop of links
        cause = error.strerror if isinstance(error, OSError) else "it is not a valid path"
        hint = "" if os.path.isabs(source) else ", where a relative path starts"
        raise unavailable(f"cannot be read in --media-root{hint}: {cause}") from None


def _read_below(root: Path, path: Path) -> bytes:
    """`path` has no links in it. One that is put there meanwhile is not followed."""
    descriptor = os.open(root, _FLAGS)
    try:
        for name in path.parts:
            descriptor, parent = os.open(name, _FLAGS, dir_fd=descriptor), descriptor
            os.close(parent)
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise unavailable("is not a regular file")
        if status.st_size > MAX_IMAGE_BYTES:
            raise too_large()
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(status.st_size)
    finally:
        os.close(descriptor)
