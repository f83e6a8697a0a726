"""The Python client. It imports none of our other packages, which a user's files may shadow."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, Self, TypedDict, cast
from urllib.parse import quote, urlsplit

import httpx

__all__ = ["Batch", "Client", "ClientError", "ClusterUnavailableError"]

_ENDED = ("completed", "failed", "cancelled")
_RECONNECT_SECONDS = 120.0
_CHUNK_BYTES = 1 << 20


class ClientError(Exception):
    """The cluster refused a call. `status` is the HTTP status, and `code` names the cause."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class ClusterUnavailableError(ClientError):
    """No cluster was found, or it did not answer."""


class Batch(TypedDict):
    """A job: OpenAI's Batch object, plus `owner`, `input_name`, `progress` and `warnings`."""

    id: str
    object: Literal["batch"]
    status: Literal["validating", "in_progress", "completed", "failed", "cancelling", "cancelled"]
    model: str
    endpoint: str
    completion_window: str
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    created_at: int
    in_progress_at: int | None
    finalizing_at: int | None
    completed_at: int | None
    failed_at: int | None
    cancelling_at: int | None
    cancelled_at: int | None
    expires_at: int | None
    expired_at: int | None
    request_counts: dict[str, int]
    usage: dict[str, Any]
    errors: dict[str, Any] | None
    metadata: dict[str, str] | None
    owner: str  # "up", or the name of a `run` or an `LLM`
    input_name: str
    progress: dict[str, Any]
    warnings: list[str]


class Client:
    """Talks to a cluster. A job is named by the id that `submit` returns, or a unique prefix.

    `url` and `api_key` default to SPLITBATCH_URL and SPLITBATCH_API_KEY. Without a URL, the
    cluster is looked up in `home` (SPLITBATCH_HOME, or ~/.splitbatch) at each call.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        home: str | os.PathLike[str] | None = None,
    ) -> None:
        url = url or os.environ.get("SPLITBATCH_URL")
        self._url = _base_url(url) if url else None
        self._key = (api_key or os.environ.get("SPLITBATCH_API_KEY", "")).strip()
        self._home = Path(home or os.environ.get("SPLITBATCH_HOME") or "~/.splitbatch").expanduser()
        self._local = not self._url or _is_loopback(self._url)
        self._http = httpx.Client(
            timeout=httpx.Timeout(600, connect=5),
            trust_env=not self._local,  # a proxy cannot reach this machine's loopback
            verify=not self._local or "https:" in (self._url or ""),  # certificates load slowly
        )

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, rows: str | os.PathLike[str] | IO[Any] | Iterable[Mapping[str, Any]]) -> str:
        """Streams a path, an open file or an iterable of rows, and returns the new job's id.

        It returns once the cluster has read the input, and raises if the input is unusable.
        """
        if isinstance(rows, str | os.PathLike):
            with open(rows, "rb") as file:
                return self.submit(file)
        return self._wait_for_intake(self._upload(rows))

    def _upload(self, rows: IO[Any] | Iterable[Mapping[str, Any]]) -> Any:
        name = os.fsencode(os.path.basename(str(getattr(rows, "name", "rows.jsonl"))))
        params = {"filename": name.decode(errors="replace"), "bytes": _size(rows)}
        url = self._find("up")
        return self._call("POST", "/splitbatch/jobs", url, params=params, content=_chunks(rows))

    def _wait_for_intake(self, batch: Any) -> str:
        while batch["status"] == "validating":
            batch = self._poll(batch["id"], "validating", 10)
        if batch["status"] == "failed" and not batch["in_progress_at"]:
            self.delete(batch["id"])
            error = batch["errors"]["data"][0]
            raise ClientError(error["message"], 400, error["code"])
        return str(batch["id"])

    def status(self, job: str) -> Batch:
        return cast(Batch, self._call_job("GET", job, timeout=30))

    def jobs(self) -> list[Batch]:
        """Every job, newest first."""
        batches: list[Batch] = []
        while True:
            after = {"after": batches[-1]["id"]} if batches else {}
            page = self._call("GET", "/v1/batches", params={"limit": 100, **after})
            batches += page["data"]
            if not page["has_more"]:
                return batches

    def watch(self, job: str, interval: float = 1.0) -> Iterator[Batch]:
        """Yields the job every `interval` seconds, and last as soon as it ends."""
        batch = self.status(job)
        while batch["status"] not in _ENDED:
            yield batch
            batch = self._poll(batch["id"], batch["status"], interval)
        yield batch

    def wait(self, job: str, timeout: float | None = None) -> Batch:
        """Returns the job once it is completed, failed or cancelled, or raises TimeoutError."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        batch = self._poll(job, "", 0, deadline)
        while batch["status"] not in _ENDED:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"job {job} is still {batch['status']} after {timeout} s")
            batch = self._poll(batch["id"], batch["status"], min(left, 10), deadline)
        return batch

    def results(self, job: str) -> Iterator[dict[str, Any]]:
        """The rows finished so far, answered or failed, in input order."""
        with self._open("GET", f"{_job_path(job)}/results", self._find()) as response:
            yield from (json.loads(line) for line in response.iter_lines())

    def download(self, job: str, file: IO[bytes], failed: bool = False) -> None:
        """Writes what `results` yields, or only the `failed` rows, to a binary file, as JSONL."""
        for chunk in self._output_rows(job, failed):
            file.write(chunk)

    def cancel(self, job: str) -> Batch:
        """Stops the job and keeps its finished rows."""
        return cast(Batch, self._call_job("POST", job, "/cancel"))

    def retry(self, job: str) -> Batch:
        """Runs an ended job's failed and unrun rows again. With none, it stays `completed`."""
        return cast(Batch, self._call_job("POST", job, "/retry"))

    def delete(self, job: str) -> None:
        """Stops the job and removes it with its results."""
        self._call_job("DELETE", job)

    def explain(self, job: str, custom_id: str | int) -> dict[str, Any]:
        """One row's rendered prompt, effective settings, seed, attempts and why it stopped."""
        return dict(self._call_job("GET", job, "/explain", params={"custom_id": str(custom_id)}))

    def workers(self) -> list[dict[str, Any]]:
        return list(self._call("GET", "/splitbatch/workers")["data"])

    def apply(self, name: str, pool: Literal["prefill", "decode"] | None = None) -> list[Any]:
        """Calls a function that a plugin exposed, on every rank, and returns the answers."""
        body = {"name": name, "pool": pool}
        return list(self._call("POST", "/splitbatch/apply", json=body)["data"])

    def tokenize(self, prompt: str | Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids that the model sees for a text prompt or a list of chat messages."""
        body = {"prompt": prompt} if isinstance(prompt, str) else {"messages": list(prompt)}
        return list(self._call("POST", "/tokenize", json=body)["tokens"])

    def detokenize(self, tokens: Iterable[int]) -> str:
        return str(self._call("POST", "/detokenize", json={"tokens": list(tokens)})["prompt"])

    def _output_rows(self, job: str, failed: bool = False) -> Iterator[bytes]:
        return self._stream(job, "/results?failed=true" if failed else "/results")

    def _send_table(self, job: str, path: Path) -> None:
        with path.open("rb") as file:
            self._call_job("PUT", job, "/table", content=_chunks(file))

    def _stream(self, job: str, suffix: str) -> Iterator[bytes]:
        with self._open("GET", _job_path(job) + suffix, self._find()) as response:
            yield from response.iter_bytes()

    def _poll(self, job: str, status: str, seconds: float, deadline: float | None = None) -> Batch:
        """The job once it has left `status`, or after `seconds`. Rides out a restart of the API."""
        give_up = min(time.monotonic() + _RECONNECT_SECONDS, deadline or float("inf"))
        while True:
            try:
                params = {"while": status, "wait": seconds}
                return cast(Batch, self._call_job("GET", job, params=params, timeout=seconds + 30))
            except ClusterUnavailableError as error:
                if error.code == "no_cluster" or time.monotonic() > give_up:
                    raise
                time.sleep(0.1)

    def _call_job(self, method: str, job: str, suffix: str = "", **options: Any) -> Any:
        """Any cluster in a home folder can read a job, but only its own sees it live."""
        url, clusters = self._find(), self._clusters()
        if not self._url and len(clusters) > 1:
            with suppress(ClientError):  # a job that cannot be read can still be deleted
                owner = self._call("GET", _job_path(job), url)["owner"]
                url = clusters[owner]["url"] if owner in clusters else url
        return self._call(method, _job_path(job) + suffix, url, **options)

    def _call(self, method: str, path: str, url: str | None = None, **options: Any) -> Any:
        with self._open(method, path, url or self._find(), **options) as response:
            try:
                return json.loads(response.read())
            except ValueError:
                raise ClientError(f"{response.url} is not a splitbatch API") from None

    @contextmanager
    def _open(self, method: str, path: str, url: str, **options: Any) -> Iterator[httpx.Response]:
        key = self._key or self._home_key(url)
        headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
        try:
            with self._http.stream(method, url + path, headers=headers, **options) as response:
                if not response.is_success:
                    raise _refusal(response)
                yield response
        except (httpx.TransportError, httpx.InvalidURL) as error:
            message = f"the cluster at {url} does not answer: {error or type(error).__name__}"
            raise ClusterUnavailableError(message, code="unreachable") from error

    def _find(self, owner: str | None = None) -> str:
        """The URL of `owner`'s cluster. With no owner, any will do, and `up` comes first."""
        if self._url:
            return self._url
        for name, cluster in self._clusters().items():
            if owner in (None, name):
                return cluster["url"]
        raise ClusterUnavailableError(
            f"no cluster is up in {self._home}: start one with `splitbatch up --model MODEL`, "
            "or set SPLITBATCH_URL",
            code="no_cluster",
        )

    def _clusters(self) -> dict[str, dict[str, str]]:
        """The announcements of the home folder's running clusters, by owner."""
        clusters = {}
        for path in sorted(self._home.glob("clusters/*.json"), reverse=True):
            with suppress(OSError, ValueError, KeyError):  # it has ended
                announced = json.loads(path.read_bytes())
                os.kill(announced["pid"], 0)
                clusters[path.stem] = announced
        return clusters

    def _home_key(self, url: str) -> str | None:
        """The key of the cluster announced at `url`, or else the folder's, which stays local."""
        for cluster in self._clusters().values():
            if cluster["url"] == url and "key" in cluster:
                return cluster["key"]
        with suppress(OSError, UnicodeDecodeError):
            return (self._home / "key").read_text().strip() if self._local else None
        return None


def _base_url(url: str) -> str:
    """Also takes a bare host:port, and the base URL that an OpenAI client is given."""
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def _is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def _job_path(job: str) -> str:
    # Dots too: an HTTP client resolves `..` before it sends the path.
    return "/splitbatch/jobs/" + quote(job, safe="").replace(".", "%2E")


def _size(rows: Any) -> int:
    """The bytes left in a file, or 0 if they cannot be known."""
    try:
        return max(os.fstat(rows.fileno()).st_size - int(rows.tell()), 0)
    except (AttributeError, OSError):
        return 0


def _chunks(rows: IO[Any] | Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    if hasattr(rows, "read"):
        while chunk := rows.read(_CHUNK_BYTES):
            yield chunk.encode() if isinstance(chunk, str) else chunk
        return
    if isinstance(rows, Mapping):
        raise TypeError("submit takes an iterable of rows, not one row: wrap it in a list")
    lines = bytearray()
    for row in rows:
        lines += json.dumps(row).encode() + b"\n"
        if len(lines) >= _CHUNK_BYTES:
            yield bytes(lines)
            lines.clear()
    yield bytes(lines)


def _refusal(response: httpx.Response) -> ClientError:
    kind = ClusterUnavailableError if response.status_code in (502, 503, 504) else ClientError
    try:
        error = json.loads(response.read())["error"]
        return kind(error["message"], response.status_code, error["code"])
    except (ValueError, KeyError, TypeError):
        return kind(f"{response.url} answered {response.status_code}", response.status_code)
