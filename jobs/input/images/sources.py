"""A source is what a row gives for an image: a `data:` URL, a path, or a URL."""

import binascii
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import unquote_to_bytes

from jobs.input.images.paths import read_path
from jobs.input.images.refusals import Refused, forbidden
from protocol.config import Config
from protocol.errors import RowError

if TYPE_CHECKING:
    from jobs.input.images.downloads import Downloads

T = TypeVar("T")

_AHEAD = 16  # downloads, and the rows that they are looked for in
_TO_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")


def is_inline(source: str) -> bool:
    return source[:5].lower() == "data:"


def is_remote(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://"))


def shown(source: str) -> str:
    """For messages, which go to the output: a URL's password and query may be secrets."""
    if is_inline(source):
        return "the image in a data: URL"
    scheme, is_url, rest = source.partition("?")[0].partition("://")
    if is_url:
        host, slash, path = rest.partition("/")
        source = f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
    return f"the image {source[:200]!r}"


class ImageSources:
    """For one thread, which must close it."""

    def __init__(self, config: Config) -> None:
        self._root, self._hosts = config.media_root, config.media_host
        self._started: dict[str, Future[bytes]] = {}

    def read(self, source: str) -> bytes:
        """Raises RowError."""
        try:
            if is_inline(source):
                return _inline(source)
            if not is_remote(source):
                return read_path(source, self._root)
            if not self._hosts:
                raise forbidden("is a URL, and no --media-host says where images may be fetched")
            return self._fetch(source)
        except Refused as error:
            code, problem = error.args
            raise RowError(code, f"{shown(source)} {problem}", "messages") from None

    def ahead(self, items: Iterator[T], sources_of: Callable[[T], Iterable[str]]) -> Iterator[T]:
        """The same items, while the URLs of the next few are already on their way."""
        return self._ahead(items, sources_of) if self._hosts else items

    def close(self) -> None:
        if "_downloads" in vars(self):
            self._downloads.close()

    @cached_property
    def _downloads(self) -> "Downloads":
        from jobs.input.images.downloads import Downloads  # httpx is slow to import

        return Downloads(self._hosts)

    def _fetch(self, url: str) -> bytes:
        if url not in self._started:
            self._started[url] = self._downloads.start(url)
        try:
            return self._started[url].result()
        finally:
            del self._started[url]

    def _ahead(self, items: Iterator[T], sources_of: Callable[[T], Iterable[str]]) -> Iterator[T]:
        waiting: deque[tuple[T, list[str]]] = deque()

        def hand_over() -> Iterator[T]:
            item, urls = waiting.popleft()
            yield item
            for url in urls:  # an invalid row may not have asked for them
                if unused := self._started.pop(url, None):
                    unused.cancel()

        for item in items:
            urls = []
            for url in filter(is_remote, sources_of(item)):
                if url not in self._started and len(self._started) < 2 * _AHEAD:
                    self._started[url] = self._downloads.start(url)
                    urls.append(url)
            waiting.append((item, urls))
            while waiting and (len(waiting) > _AHEAD or not 0 < len(self._started) < _AHEAD):
                yield from hand_over()
        while waiting:
            yield from hand_over()


def _inline(source: str) -> bytes:
    header, comma, payload = source.partition(",")
    if not comma:
        raise Refused("invalid_image", "has no comma before its data")
    data = payload.encode(errors="replace")
    data = unquote_to_bytes(data) if b"%" in data else data
    if not header.lower().rstrip().endswith(";base64"):
        return data
    data = data.translate(_TO_STANDARD_BASE64, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error as error:
        raise Refused("invalid_image", f"is not valid base64: {error}") from None
