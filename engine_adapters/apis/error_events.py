"""Reads the errors that engines send, in any API's shape."""

from collections.abc import Mapping

from engine_adapters.apis.fields import Body

ERROR_HINT = b'"error"'
RECOMPUTED_HINT = b'"recomputed"'
ABORTED_HINT = b'"abort"'

_STATUS_BY_TYPE = {
    "invalid_request_error": 400,
    "BadRequestError": 400,
    "not_found_error": 404,
    "NotFoundError": 404,
    "rate_limit_error": 429,
    "overloaded_error": 503,
}


def may_break(events: bytes) -> bool:
    """False if no event among them is an error, an abort or a request given back."""
    find = events.find  # `in` costs twice as much: it first tries its operand as an integer, and fails.
    return find(ERROR_HINT) >= 0 or find(RECOMPUTED_HINT) >= 0 or find(ABORTED_HINT) >= 0


def message(event: Body) -> str:
    holder = response if isinstance(response := event.get("response"), Mapping) else event
    error = holder.get("error") or holder
    text = str(error.get("message", error.get("detail", "")) if isinstance(error, Mapping) else error)[:1000]
    return text.encode(errors="backslashreplace").decode()


def status(event: Body) -> int | None:
    """The HTTP status that an error event stands for, or None for any other event."""
    error = event.get("error")
    if not error:
        if "error" not in (event.get("object"), event.get("type")):
            return None
        error = event
    if not isinstance(error, Mapping):
        return 500
    code = error.get("code")
    return code if isinstance(code, int) and 400 <= code < 600 else _STATUS_BY_TYPE.get(str(error.get("type")), 500)
