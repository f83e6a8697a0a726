"""Routes that run the model. A request is an urgent job of one row, deleted once answered."""

import json
from contextlib import suppress
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from jobs.api.inputs import read_json
from jobs.api.replies import ApiError, reply, stopping
from jobs.api.service import Service
from jobs.api.streams import StreamOptions, event_stream, stream_options
from jobs.input.scanner import MAX_ROW_BYTES
from jobs.records import UNKNOWN_FIELDS, Job, NotFound
from jobs.store.job_store import warn_once
from jobs.validation import pooled
from protocol.errors import NON_FINITE_LOGITS, WORKER_CRASHED

_SERVER_FAULTS = (WORKER_CRASHED, "kv_transfer_failed", "server_error", NON_FINITE_LOGITS)
_ALIASES = {"/rerank": "/v1/rerank", "/v2/rerank": "/v1/rerank", "/score": "/v1/score"}  # vLLM's


class CompletionRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._store = service.store
        self.routes = [
            Route("/v1/chat/completions", self.complete, methods=["POST"]),
            Route("/v1/completions", self.complete, methods=["POST"]),
            Route("/v1/responses", self.complete, methods=["POST"]),
            Route("/v1/responses/{rest:path}", self.stored, methods=["GET", "POST", "DELETE"]),
            *(Route(url, self.complete, methods=["POST"]) for url in (*pooled.BODIES, *_ALIASES)),
        ]

    async def complete(self, request: Request) -> Response:
        # Raw values stay unparsed, so a large body costs the event loop little.
        body = await read_json(request, dict[str, msgspec.Raw], MAX_ROW_BYTES)
        path: str = request.scope["route"].path
        url = _ALIASES.get(path, path)
        stream = None if url in pooled.BODIES else stream_options(body)

        async def is_over(job: Job) -> bool:
            return job.finished or job.totals.done > 0 or await request.is_disconnected()

        job = await run_in_threadpool(self._create, url, body)
        try:
            await run_in_threadpool(self._take_in, job.id)
            job = await self._service.wait(job.id, is_over)
            return await run_in_threadpool(self._answer, job, stream)
        finally:
            with suppress(NotFound):
                await run_in_threadpool(self._service.delete, job.id)

    async def stored(self, request: Request) -> Response:
        message = "responses are not stored; only POST /v1/responses is served"
        raise ApiError(404, "unknown_url", message)

    def _create(self, url: str, body: dict[str, Any]) -> Job:
        row = msgspec.json.encode({"url": url, "body": body})
        # In valid JSON, a raw line break can only be white space.
        line = row.translate(None, b"\r\n")
        return self._store.create(self._service.job_spec(endpoint=url, urgent=True), [line])

    def _take_in(self, job_id: str) -> None:
        self._store.intake(job_id, self._service.config)
        self._service.progress.announce(job_id)

    def _answer(self, job: Job, stream: StreamOptions | None) -> Response:
        """A stream starts only now, so that a failure still has its HTTP status."""
        if job.error:
            raise ApiError(500 if job.planned else 400, "job_failed", job.error)
        if not job.totals.done:
            raise stopping()
        row = json.loads(b"".join(self._store.results(job.id)))
        if error := row["error"]:
            status = 500 if error["code"] in _SERVER_FAULTS else 400
            raise ApiError(status, error["code"], error["message"], error["param"])
        body = row["response"]["body"]
        response = event_stream(body, stream) if stream else reply(body)
        response.headers["X-Request-Id"] = row["response"]["request_id"]
        if job.unknown_fields:  # as JSON, since a header holds only some characters
            warning = UNKNOWN_FIELDS + ", ".join(job.unknown_fields)
            response.headers["X-Splitbatch-Warning"] = json.dumps(warning)
            warn_once(json.dumps(warning))
        return response
