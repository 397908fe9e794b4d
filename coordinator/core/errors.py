"""Why a request cannot be routed. Each front turns the code into its own kind of answer."""

from typing import Literal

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
    "rate_limit_exceeded",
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


def no_instance(model: str | None) -> RoutingError:
    which = f" for model {model!r}" if model else ""
    return RoutingError("no_instance", f"no instance{which} can take this request", retry_after_seconds=1)
