"""Why a request cannot be routed. Each front turns the code into its own kind of answer."""

from typing import Literal

LONGEST_WAIT_SECONDS = 1 << 31
"""The most that a client is told to wait. A tiny rate makes the true wait too long for a float."""

ErrorCode = Literal[
    "invalid_json",
    "json_too_deep",
    "json_too_large",
    "batch_too_large",
    "invalid_request",
    "model_required",
    "unsupported_request",
    "invalid_api_key",
    "model_not_found",
    "not_found",
    "model_not_allowed",
    "rate_limit_exceeded",
    "token_limit_exceeded",
    "too_many_open_requests",
    "wait_too_long",
    "queue_full",
    "queue_timeout",
    "no_instance",
    "no_conductor",
]


class RoutingError(Exception):
    """A request was refused before it reached an engine."""

    def __init__(self, code: ErrorCode, message: str, retry_after_seconds: float | None = None) -> None:
        super().__init__(message)
        self.code: ErrorCode = code
        self.message = message
        self.retry_after_seconds = retry_after_seconds
        """When the same request may succeed; None if it never will."""
        self.headers: dict[str, str] = {}
        """For a refusal by a team's limit, the x-ratelimit-* headers."""


def no_instance(model: str | None) -> RoutingError:
    which = f" for model {model!r}" if model else ""
    return RoutingError("no_instance", f"no instance{which} can take this request", retry_after_seconds=1)
