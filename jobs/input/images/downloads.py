"""Fetches URLs, but only from a --media-host.

It runs an event loop on a thread of its own. Cancelling a task is the one way to put a limit on all
of a request: a socket's timeout never ends for a server that sends a byte now and then.
"""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from urllib.parse import urlsplit

import httpx

from jobs.input.images.refusals import MAX_IMAGE_BYTES, forbidden, too_large, unavailable
from protocol.errors import UsageError
from protocol.sockets import is_private

FETCH_SECONDS = 20.0  # for one image, with its redirects and its second try
MAX_REDIRECTS = 5

_PASSING = (429, 500, 502, 503, 504)
_PAUSE_SECONDS = 0.5  # before the second try


class Downloads:
    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = [urlsplit(f"//{host}") for host in hosts]
        # A small body could unpack to any size, and images are compressed already.
        headers = {"Accept-Encoding": "identity", "User-Agent": "splitbatch"}
        # A proxy cannot reach this machine's loopback.
        direct = {f"all://{x.netloc}": None for x in self._hosts if is_private(x.hostname or "")}
        try:
            self._client = httpx.AsyncClient(headers=headers, timeout=None, mounts=direct)
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise UsageError(
                "images cannot be fetched, because SSL_CERT_FILE or a proxy variable (ALL_PROXY, "
                f"HTTP_PROXY, HTTPS_PROXY, NO_PROXY) cannot be used: {error}"
            ) from error
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def start(self, url: str) -> Future[bytes]:
        """The future may raise Refused."""
        return asyncio.run_coroutine_threadsafe(self._fetch(url), self._loop)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _finish(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._client.aclose()

    async def _fetch(self, source: str) -> bytes:
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                url = httpx.URL(source)
                try:
                    return await self._follow(url)
                except (httpx.TransportError, httpx.HTTPStatusError):
                    await asyncio.sleep(_PAUSE_SECONDS)
                    return await self._follow(url)
        except TimeoutError:
            raise unavailable(f"has not arrived within {FETCH_SECONDS:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise unavailable(f"cannot be fetched: {str(error) or repr(error):.200}") from None

    async def _follow(self, url: httpx.URL) -> bytes:
        for redirects in range(MAX_REDIRECTS + 1):
            if not self._allows(url):
                how, host = "is redirected to" if redirects else "is on", url.netloc.decode()
                raise forbidden(f"{how} the host {host[:200]!r}, which no --media-host names")
            async with self._client.stream("GET", url) as response:
                if response.next_request is None:
                    return await _body(response)
                url = response.next_request.url
        raise unavailable(f"is redirected more than {MAX_REDIRECTS} times")

    def _allows(self, url: httpx.URL) -> bool:
        """The URL is judged as the client has parsed it, so the two cannot disagree."""
        usual = {"http": 80, "https": 443}.get(url.scheme)
        names, port = (url.host, url.raw_host.decode()), url.port or usual
        if usual is None or not 0 < (port or 0) < 1 << 16:
            return False
        return any(host.hostname in names and host.port in (None, port) for host in self._hosts)


async def _body(response: httpx.Response) -> bytes:
    if (status := response.status_code) != 200:
        answer = f"the server answers HTTP {status}"
        if status in _PASSING:
            raise httpx.HTTPStatusError(answer, request=response.request, response=response)
        raise unavailable(f"cannot be fetched: {answer}")
    if (encoding := response.headers.get("content-encoding", "")).lower() not in ("identity", ""):
        raise unavailable(f"is sent in the encoding {encoding[:40]!r}, which was not asked for")
    if int(response.headers.get("content-length", 0)) > MAX_IMAGE_BYTES:
        raise too_large()
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > MAX_IMAGE_BYTES:
            raise too_large()
    return bytes(body)
