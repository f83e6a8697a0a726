"""Tells models apart by their files. Copies of one model have one fingerprint on any machine."""

import fcntl
import hashlib
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from io import StringIO
from pathlib import Path
from typing import TextIO

from model_specs.checkpoint.files import (
    IMAGE_FILES,
    SMALL_FILES,
    VOCABULARY_FILES,
    Repository,
    find_model,
)
from model_specs.checkpoint.sentence_files import module_files
from protocol.config import Config
from protocol.errors import UsageError

log = logging.getLogger(__name__)

_OTHER_FILES = (*SMALL_FILES, *VOCABULARY_FILES, *IMAGE_FILES)
_EARLIER_FILES = ("*config.json", "tokenizer.json", "special_tokens_map.json", "*.jinja")
_PIECE = 8 << 20  # pieces of a file are hashed side by side
_THREADS = 16
_WORTH_REMEMBERING, _WORTH_A_MESSAGE = 1 << 20, 1 << 30  # bytes
# File times are coarse, so a file that has just changed could change again under the same times.
_SETTLED_SECONDS = 2


def fingerprint(config: Config) -> str:
    """A hub model is named by its commit, and a folder by every byte of the files that are read."""
    files = find_model(config)
    digest = hashlib.sha256(config.weights.encode())
    for repository in files.repositories:
        if repository.commit:
            digest.update(repository.commit.encode())
    paths: list[Path] = []
    if files.adapter and not files.adapter.commit:
        paths += _matching(files.adapter, _OTHER_FILES) + files.adapter_weights()
    if not files.base.commit:
        paths += _matching(files.base, _OTHER_FILES) + module_files(files.base)
        paths += files.base.weight_files() if config.weights == "checkpoint" else []
    for path in paths:
        digest.update(os.fsencode(path.name) + _file_digest(config, path).encode())
    return digest.hexdigest()[:16]


def earlier_fingerprint(config: Config) -> str | None:
    """The one under which 0.1.0 stored this folder's jobs, if it may still stand for the model.

    It only sampled the weights. So it stands for the files that had it when this home first saw
    them, and for no later ones.
    """
    files = find_model(config)
    if files.adapter or files.base.commit:
        return None
    current, digest = fingerprint(config), hashlib.sha256(config.weights.encode())
    for path in _matching(files.base, _EARLIER_FILES):
        digest.update(path.read_bytes())
    for path in _matching(files.base, ("*.safetensors",)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // 256, 4096)):
                file.seek(offset)
                digest.update(file.read(4096))
    earlier = digest.hexdigest()[:16]
    with home_record(config, f"sampled-{earlier}") as record:
        if first := record.read():
            return earlier if first == current else None
        record.write(current)
    return earlier


def earlier_commit(config: Config, stored: str) -> tuple[str, ...]:
    """`Config.pinned` for a job of 0.1.0, which kept only its fingerprint, from the hub's cache."""
    base = find_model(config).base
    commits = (each.name for each in base.folder.parent.iterdir()) if base.commit else ()
    digests = {hashlib.sha256((config.weights + x).encode()).hexdigest()[:16]: x for x in commits}
    return (f"{base.name}@{digests[stored]}",) if stored in digests else ()


def _matching(repository: Repository, patterns: tuple[str, ...]) -> list[Path]:
    paths = (path for pattern in patterns for path in repository.folder.glob(pattern))
    return sorted(path for path in paths if path.is_file())


def _file_digest(config: Config, path: Path) -> str:
    """Reads a large file only if it has changed. No program can set a file's ctime back."""
    try:
        if path.stat().st_size < _WORTH_REMEMBERING:
            return _hash(path)
        with home_record(config, hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]) as record:
            stat = path.stat()
            version = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            known, _, digest = record.read().partition(":")
            if known != version or len(digest) != 64:
                settled = abs(time.time() - stat.st_ctime) > _SETTLED_SECONDS
                if stat.st_size >= _WORTH_A_MESSAGE:
                    log.info("hashing %s, which is new or has changed", path)
                digest = _hash(path)
                record.truncate(0)
                record.write(f"{version}:{digest}" if settled else "")
            return digest
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def _hash(path: Path) -> str:
    with path.open("rb") as file, ThreadPoolExecutor(_THREADS) as pool:

        def piece(offset: int) -> bytes:
            return hashlib.sha256(os.pread(file.fileno(), _PIECE, offset)).digest()

        pieces = pool.map(piece, range(0, path.stat().st_size, _PIECE))
        return hashlib.sha256(b"".join(pieces)).hexdigest()


@contextmanager
def home_record(config: Config, name: str) -> Iterator[TextIO]:
    """A small file in the home folder. Processes that start together wait for the first one."""
    home = Path(config.home).expanduser()
    with ExitStack() as stack:
        record: TextIO
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            (home / "digests").mkdir(mode=0o700, exist_ok=True)
            record = stack.enter_context((home / "digests" / name).open("a+", errors="replace"))
            fcntl.flock(record, fcntl.LOCK_EX)
        except OSError:  # a worker needs no home that it can write to
            record = StringIO()
        record.seek(0)
        yield record
