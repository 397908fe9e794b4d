"""Errors that we raise ourselves, in the shape of the API that was called."""

import json
import math
from typing import Any, Self

from coordinator.core.errors import LONGEST_WAIT_SECONDS, ErrorCode, RoutingError
from coordinator.proxy.http import sse
from engine_adapters.apis import api_under

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_STATUSES: dict[ErrorCode, int] = {
    "invalid_json": 400,
    "json_too_deep": 400,
    "json_too_large": 413,
    "batch_too_large": 413,
    "invalid_request": 400,
    "model_required": 400,
    "unsupported_request": 400,
    "invalid_api_key": 401,
    "model_not_found": 404,
    "not_found": 404,
    "model_not_allowed": 403,
    "rate_limit_exceeded": 429,
    "token_limit_exceeded": 429,
    "too_many_open_requests": 429,
    "wait_too_long": 429,
    "queue_full": 429,
    "queue_timeout": 503,
    "no_instance": 503,
    "no_conductor": 503,
}


def header_lines(headers: dict[str, str]) -> bytes:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()]).encode()


class ApiError(Exception):
    """An error of our own, with the HTTP status that the client gets."""

    def __init__(self, status: int, code: str, message: str, retry_after_seconds: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.retry_after_seconds = retry_after_seconds
        self._own_headers = b""

    @classmethod
    def wrong_method(cls, path: str, allowed: str) -> Self:
        error = cls(405, "method_not_allowed", f"{path} takes only {allowed}")
        error._own_headers = b"allow: %b\r\n" % allowed.encode()
        return error

    @classmethod
    def of(cls, error: RoutingError) -> Self:
        made = cls(_STATUSES[error.code], error.code, error.message, error.retry_after_seconds)
        made._own_headers = header_lines(error.headers)
        return made

    @property
    def kind(self) -> str:
        return _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")

    def document(self, path: str) -> dict[str, Any]:
        return api_under(path).error_body(self.kind, self.code, self.message)

    def body(self, path: str) -> bytes:
        return json.dumps(self.document(path)).encode()

    def headers(self) -> bytes:
        headers = b"content-type: application/json\r\n" + self._own_headers
        if self.status == 401:
            headers += b"www-authenticate: Bearer\r\n"
        if self.retry_after_seconds is not None:
            headers += b"retry-after: %d\r\n" % max(1, math.ceil(min(self.retry_after_seconds, LONGEST_WAIT_SECONDS)))
        elif self.status == 429:
            # OpenAI's and Anthropic's clients retry every other 429.
            headers += b"x-should-retry: false\r\n"
        return headers

    def last_events(self, path: str) -> bytes:
        """Ends a stream that has already begun."""
        api = api_under(path)
        event = api.error_event(self.kind, self.code, self.message)
        return sse.named_event(event) if api.names_events else sse.data_event(event) + sse.DONE
