"""JSON replies, and every failure as OpenAI's error body."""

import json
import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from jobs.records import Conflict, NotFound, StoreError
from protocol.errors import WORKER_CRASHED, RowError, UsageError

log = logging.getLogger(__name__)

_PLAIN_ERRORS: dict[type[Exception], tuple[int, str]] = {
    UsageError: (400, "invalid_request"),
    ClientDisconnect: (400, "disconnected"),
    NotFound: (404, "not_found"),
    Conflict: (409, "conflict"),
    StoreError: (507, "store_unavailable"),
}
# These can come in the middle of an upload, the rest of which is not worth receiving.
_CLOSING_STATUSES = (401, 408, 413, 503, 507)
_MAX_MESSAGE = 2000  # a message may quote what the user sent


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def response(self) -> Response:
        error = {
            "message": str(self)[:_MAX_MESSAGE],
            "type": "invalid_request_error" if self.status < 500 else "server_error",
            "param": self.param,
            "code": self.code,
        }
        response = reply({"error": error}, self.status)
        if self.status in _CLOSING_STATUSES:
            response.headers["Connection"] = "close"
        if self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        # OpenAI's client would send these again, and the second would crash more workers.
        if self.status == 409 or self.code == WORKER_CRASHED:
            response.headers["X-Should-Retry"] = "false"
        return response


def stopping() -> ApiError:
    return ApiError(503, "stopping", "the API is stopping; send the request again")


def reply(content: Any, status: int = 200) -> Response:
    """In ASCII, so that even a lone surrogate that a user sent can be quoted."""
    body = json.dumps(content, separators=(",", ":"))
    return Response(body, status, media_type="application/json")


def _as_api_error(request: Request, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RowError):
        return ApiError(400, error.failure.code, error.failure.message, error.failure.param)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        return ApiError(error.status_code, "unknown_url", message)
    for kind, (status, code) in _PLAIN_ERRORS.items():
        if isinstance(error, kind):
            return ApiError(status, code, str(error))
    return ApiError(500, "internal_error", "the API failed; its log has the traceback")


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, StoreError):
        log.error("%s", error)
    return _as_api_error(request, error).response()


ERROR_HANDLERS = dict.fromkeys(
    (ApiError, RowError, HTTPException, *_PLAIN_ERRORS, Exception), _handle
)
