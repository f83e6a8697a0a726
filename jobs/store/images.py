"""A job's images, each once, by digest. They have a database of their own, beside `job.db`.

    images    the files' bytes
    sources   what each path or URL gave when it was read: an Image, or a Failure

So intake reads no source twice, not even when it starts over after a kill or for a repair.
"""

import sqlite3
from collections.abc import Container, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import msgspec

from jobs.input.images.sources import ImageSources, is_inline, shown
from jobs.input.reader import RawRow
from jobs.records import Damaged, ImageChanges, Job, NotFound
from jobs.store import database
from jobs.validation.images import sources_in
from protocol.config import Config
from protocol.errors import UNDECODABLE, Failure, RowError, UsageError
from protocol.requests import Image, Request, images_of

FILE = "images.db"

_SCHEMA = """
CREATE TABLE IF NOT EXISTS images (digest BLOB UNIQUE, data BLOB);
CREATE TABLE IF NOT EXISTS sources (source BLOB PRIMARY KEY, image BLOB, failure BLOB);
DELETE FROM sources WHERE image IS NULL;
"""
_COMMIT_BYTES = 64 << 20
_OUT_OF_REACH = ("image_unavailable", "image_not_allowed")

_decode_image = msgspec.msgpack.Decoder(Image).decode
_decode_request = msgspec.msgpack.Decoder(Request).decode


def _connect(folder: Path, mode: str = "rw") -> sqlite3.Connection:
    uri = f"{(folder / FILE).as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, timeout=300, check_same_thread=False)


class ImageIntake:
    """It makes no file for a job without images."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._folder, self._sources = folder, ImageSources(config)
        self._most_bytes = config.max_job_bytes
        self._unsaved = 0  # bytes

    def ahead(self, rows: Iterator[RawRow]) -> Iterator[RawRow]:
        """The same rows, with their downloads started early."""
        return self._sources.ahead(
            rows, lambda row: (x for x in sources_in(row.value) if not self._known(x))
        )

    def read(self, source: str) -> Image:
        """Raises RowError."""
        if not self._folder.exists():  # a group of rows may take many minutes
            raise NotFound(f"job {self._folder.name} was deleted")
        if is_inline(source):
            return self._keep(source)
        match known := self._known(source):
            case Failure(code, message, param):
                raise RowError(code, message, param)
            case Image(digest) if self._has(digest):
                return known
        try:
            image = self._keep(source)
        except RowError as error:
            if known is None:
                self._note(source, None, error.failure)
            raise
        if known not in (None, image):  # other rows may have answers about what it was
            message = f"{shown(source)} has changed since the job began, and its copy is damaged"
            raise RowError("image_unavailable", message, "messages")
        self._note(source, image, None)
        return image

    def adopt(self, earlier: Path, changed: Container[str]) -> None:
        """Takes what the paths and URLs gave the job in `earlier`, except the `changed` ones."""
        query = "SELECT CAST(source AS TEXT), image FROM sources WHERE image IS NOT NULL"
        with closing(_connect(earlier)) as db, closing(StoredImages(earlier)) as stored:
            for source, packed in db.execute(query):
                if source not in changed:
                    image = _decode_image(packed)
                    self._store(image, stored.read(image.digest))
                    self._note(source, image, None)

    def commit(self) -> int | None:
        """How many images there are. None if no row has named one."""
        if "_db" not in vars(self):
            return None
        self._db.commit()
        return int(self._db.execute("SELECT count(*) FROM images").fetchone()[0])

    def close(self) -> None:
        self._sources.close()
        if "_db" in vars(self):
            self._db.close()

    @cached_property
    def _db(self) -> sqlite3.Connection:
        if (self._folder / FILE).exists():
            _drop_damage(self._folder)
        (self._folder / FILE).touch(0o600)
        db = _connect(self._folder)
        db.executescript(_SCHEMA)
        return db

    def _known(self, source: str) -> Image | Failure | None:
        if is_inline(source):
            return None
        query = "SELECT image, failure FROM sources WHERE source = ?"
        image, failure = self._db.execute(query, (source.encode(),)).fetchone() or (None, None)
        if failure:
            return msgspec.msgpack.decode(failure, type=Failure)
        return _decode_image(image) if image else None

    def _note(self, source: str, image: Image | None, failure: Failure | None) -> None:
        values = source.encode(), *(each and database.pack(each) for each in (image, failure))
        self._db.execute("INSERT OR REPLACE INTO sources VALUES (?, ?, ?)", values)

    def _has(self, digest: bytes) -> bool:
        return bool(self._db.execute("SELECT 1 FROM images WHERE digest = ?", (digest,)).fetchone())

    def _bytes(self) -> int:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(self._db.execute(query).fetchone()[0])

    def _keep(self, source: str) -> Image:
        from tokenization.images.files import describe  # most jobs need no Pillow

        data = self._sources.read(source)
        image = describe(data, shown(source))
        self._store(image, data)
        return image

    def _store(self, image: Image, data: bytes) -> None:
        if not self._has(image.digest):
            self._db.execute("INSERT INTO images VALUES (?, ?)", (image.digest, data))
            self._unsaved += len(data)
            if self._unsaved >= _COMMIT_BYTES:
                self._db.commit()
                self._unsaved = 0
            if self._bytes() > self._most_bytes:
                raise UsageError(f"the job's images are past --max-job-bytes {self._most_bytes}")


class StoredImages:
    """Reads the files back. The coordinator sends a row's images along with it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last: dict[bytes, bytes] = {}  # neighbours in the plan share theirs

    def of(self, requests: Iterable[msgspec.Raw]) -> dict[bytes, bytes]:
        """The files by digest. Raises ValueError for one that is not as it was stored."""
        prompts = (_decode_request(request).prompt for request in requests)
        digests = {image.digest for prompt in prompts for image in images_of(prompt)}
        self._last = {digest: self._last.get(digest) or self.read(digest) for digest in digests}
        return self._last

    def read(self, digest: bytes) -> bytes:
        with _damage_as_value_error(self._folder):
            found = self._db.execute("SELECT data FROM images WHERE digest = ?", (digest,))
            [data] = found.fetchone() or [None]
        if not _is_intact(digest, data):
            raise ValueError("one of its images is missing or fails its checksum")
        return bytes(data)

    def close(self) -> None:
        if "_db" in vars(self):
            self._db.close()

    @cached_property
    def _db(self) -> sqlite3.Connection:
        return _connect(self._folder)


def verify_images(folder: Path, job: Job) -> None:
    """Raises Damaged."""
    if job.images is None:
        return
    try:
        with _damage_as_value_error(folder), closing(_connect(folder)) as db:
            damaged = _damaged(db)
            [count] = db.execute("SELECT count(*) FROM images").fetchone()
    except UNDECODABLE as error:
        raise Damaged(job.id, error) from None
    if damaged or count < job.images:
        raise Damaged(job.id, "one of its images is missing or fails its checksum")


def compare_images(folder: Path, config: Config) -> ImageChanges:
    """Reads the job's paths and URLs again."""
    from tokenization.images.files import describe

    changes = ImageChanges()
    with closing(_connect(folder)) as db, closing(ImageSources(config)) as sources:
        stored = db.execute("SELECT CAST(source AS TEXT), image, failure FROM sources")
        for source, image, failure in sources.ahead(stored, lambda each: each[:1]):
            now: Image | Failure
            try:
                now = describe(sources.read(source), shown(source))
            except RowError as error:
                now = error.failure
            if image and isinstance(now, Failure) and now.code in _OUT_OF_REACH:
                changes.gone += 1
                changes.first_cause = changes.first_cause or now.message
            elif database.pack(now) != (image or failure):
                changes.changed.add(source)
    return changes


def _is_intact(digest: object, data: object) -> bool:
    return isinstance(data, bytes) and sha256(data).digest() == digest


def _damaged(db: sqlite3.Connection) -> list[tuple[int]]:
    """The images that fail their digests. Raises for damage to anything else."""
    if (finding := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise ValueError(f"{FILE}: {finding.splitlines()[-1]}")
    for source, image in db.execute("SELECT source, image FROM sources WHERE image IS NOT NULL"):
        str(source, "utf-8"), _decode_image(image)
    images = db.execute("SELECT rowid, digest, data FROM images")
    return [(rowid,) for rowid, digest, data in images if not _is_intact(digest, data)]


def _drop_damage(folder: Path) -> None:
    try:
        with _damage_as_value_error(folder), closing(_connect(folder)) as db, db:
            db.executemany("DELETE FROM images WHERE rowid = ?", _damaged(db))
    except UNDECODABLE:
        (folder / FILE).unlink()


@contextmanager
def _damage_as_value_error(folder: Path) -> Iterator[None]:
    """A fault of the disk passes through."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        if not (folder / FILE).exists() or database.is_damage(error, folder / FILE):
            raise ValueError(f"{FILE}: {error}") from error
        raise
