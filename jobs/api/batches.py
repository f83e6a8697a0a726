"""Jobs, as OpenAI's /v1/batches and under /splitbatch/jobs."""

import time
from collections.abc import Iterable
from itertools import islice
from typing import Annotated

import msgspec
from msgspec import Meta
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from jobs.api.downloads import Download
from jobs.api.inputs import ShortText, job_size_limit, read_json, read_query, too_large
from jobs.api.objects import batch_object, page_object
from jobs.api.replies import ApiError, reply
from jobs.api.service import Service
from jobs.records import Conflict, Job, JobSpec, NotFound
from jobs.store.files import read_chunks
from jobs.validation import pooled

_ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", *pooled.BODIES)
_Metadata = Annotated[dict[Annotated[str, Meta(max_length=64)], ShortText], Meta(max_length=16)]


class _Creation(msgspec.Struct):
    input_file_id: ShortText
    endpoint: ShortText
    completion_window: ShortText = "24h"
    metadata: _Metadata | None = None


class _Submission(msgspec.Struct):
    filename: ShortText | None = None
    bytes: int = 0  # if known, so that a file past the limit is refused before it is sent


class _Listing(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class _Poll(msgspec.Struct):
    wait: Annotated[float, Meta(ge=0)] = 0
    status: str | None = msgspec.field(default=None, name="while")


class _Selection(msgspec.Struct):
    failed: bool = False


class BatchRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._store = service.store
        self.routes = [
            Route("/v1/batches", self.create, methods=["POST"]),
            Route("/v1/batches", self.page),
            Route("/v1/batches/{job}", self.retrieve),
            Route("/v1/batches/{job}/cancel", self.cancel, methods=["POST"]),
            Route("/splitbatch/jobs", self.submit, methods=["POST"]),
            Route("/splitbatch/jobs/{job}", self.retrieve),
            Route("/splitbatch/jobs/{job}", self.delete, methods=["DELETE"]),
            Route("/splitbatch/jobs/{job}/results", self.results),
            Route("/splitbatch/jobs/{job}/table", self.table),
            Route("/splitbatch/jobs/{job}/table", self.keep_table, methods=["PUT"]),
            Route("/splitbatch/jobs/{job}/cancel", self.cancel, methods=["POST"]),
            Route("/splitbatch/jobs/{job}/retry", self.retry, methods=["POST"]),
        ]

    async def create(self, request: Request) -> Response:
        body = await read_json(request, _Creation)
        if body.endpoint not in _ENDPOINTS:
            message = f"endpoint must be one of {', '.join(_ENDPOINTS)}, not {body.endpoint!r}"
            raise ApiError(400, "invalid_value", message, "endpoint")
        file = await run_in_threadpool(self._store.files.get, body.input_file_id)
        spec = self._service.job_spec(input_name=file.filename, **msgspec.structs.asdict(body))
        return await self._service.run_slowly(lambda: self._start(spec))

    async def submit(self, request: Request) -> Response:
        """The body is the input itself, which then lives and dies with its job."""
        query, max_bytes = read_query(request, _Submission), self._service.config.max_job_bytes
        if query.bytes > max_bytes:
            raise too_large(job_size_limit(max_bytes))
        metadata = {"filename": query.filename} if query.filename else None
        spec = self._service.job_spec(metadata=metadata)
        return await self._service.uploads.take(request, lambda body: self._start(spec, body))

    def page(self, request: Request) -> Response:
        query = read_query(request, _Listing)
        jobs = list(islice(self._store.jobs(after=query.after or None), query.limit + 1))
        batches = [self._service.batch(job) for job in jobs[: query.limit]]
        return reply(page_object(batches, has_more=len(jobs) > query.limit))

    async def retrieve(self, request: Request) -> Response:
        """Waits up to `wait` seconds for the job to end or to leave the status `while`."""
        query = read_query(request, _Poll)
        deadline = time.monotonic() + min(query.wait, 60)

        async def has_news(job: Job) -> bool:
            changed = job.finished or query.status not in (None, job.status)
            return changed or time.monotonic() >= deadline or await request.is_disconnected()

        job = await self._service.wait(await run_in_threadpool(self._job_id, request), has_news)
        return reply(await run_in_threadpool(self._service.batch, job))

    def results(self, request: Request) -> Response:
        failed = read_query(request, _Selection).failed
        lines = self._store.results(self._job_id(request), "errors" if failed else "all")
        return Download(lines, media_type="application/jsonl; charset=utf-8")

    def table(self, request: Request) -> Response:
        job_id = self._job_id(request)
        if path := self._store.table(job_id):
            return Download(read_chunks(path), media_type="application/vnd.apache.parquet")
        raise NotFound(f"job {job_id} has no table")

    async def keep_table(self, request: Request) -> Response:
        def keep(body: Iterable[bytes]) -> Response:
            job_id = self._job_id(request)
            self._store.keep_table(job_id, body)
            return reply({"id": job_id, "object": "table"})

        return await self._service.uploads.take(request, keep)

    def cancel(self, request: Request) -> Response:
        job = self._store.job(self._job_id(request))
        if not job.finished:
            self._require_own(job)
            job = self._store.cancel(job.id)
            self._service.progress.announce(job.id)
        return reply(self._service.batch(job))

    def retry(self, request: Request) -> Response:
        job = self._store.identify(self._job_id(request))
        self._require_own(job)
        job = self._store.retry(job.id, self._service.config)
        if job.runnable:
            self._service.progress.announce(job.id)
        elif not job.planned:
            self._service.intake.start(job.id)
        return reply(batch_object(job))

    def delete(self, request: Request) -> Response:
        job_id = self._job_id(request)
        self._service.delete(job_id)
        return reply({"id": job_id, "object": "batch", "deleted": True})

    def _job_id(self, request: Request) -> str:
        return self._store.resolve(request.path_params["job"])

    def _start(self, spec: JobSpec, content: Iterable[bytes] | None = None) -> Response:
        job = self._store.create(spec, content)
        self._service.intake.start(job.id)
        return reply(batch_object(job))

    def _require_own(self, job: Job) -> None:
        """Clusters share a home folder, but a coordinator acts only on its own cluster's jobs."""
        if job.spec.owner != self._service.owner:
            command = job.spec.owner.partition("-")[0]
            if command == "llm":
                raise Conflict(
                    f"job {job.id} is a call of an LLM; interrupt that, or delete the job"
                )
            raise Conflict(
                f"job {job.id} belongs to another cluster in this home folder: "
                f"start the `splitbatch {command}` that it was given to, or delete the job"
            )
