"""Reads what routing needs from an engine's reply, by searching its bytes where parsing them would cost too much.

A quoted key followed by a colon cannot occur inside a JSON string, where quotes are escaped, so generated text
cannot pose as a field. An object can, such as a response's echoed `metadata` or the `input` of a message's tool call.
"""

import re
from collections.abc import Mapping
from typing import Any

from engine_adapters.profile import Route

ERROR_HINT = b'"error"'
_RECOMPUTED_HINT = b'"recomputed"'
_ABORTED_HINT = b'"abort"'
_WITH_FINISH_REASONS: frozenset[Route] = frozenset({"completions", "chat", "generate"})

_number = re.compile(rb"\s*:\s*(\d{1,12})").match
_response_id = re.compile(rb'"id"\s*:\s*"([\w.:-]{1,200})"').search
_recomputed = re.compile(rb'"stop_reason"\s*:\s*"recomputed"').search
_aborted = re.compile(rb'"finish_reason"\s*:\s*(?:\{\s*"type"\s*:\s*)?"abort"').search
_refused = re.compile(rb'"status_code"\s*:\s*4\d\d').search
_closing = re.compile(rb'"(?:message_delta|cancelled)"').search
_finish_reason = re.compile(rb'"finish_reason"\s*:\s*["{]').search
_stream_end = re.compile(
    rb'^data: ?\[DONE\]|"type"\s*:\s*"(?:message_stop|response\.(?:completed|incomplete|failed))"', re.MULTILINE
).search

_STATUS_BY_TYPE = {
    "invalid_request_error": 400,
    "BadRequestError": 400,
    "not_found_error": 404,
    "NotFoundError": 404,
    "rate_limit_error": 429,
}


def token_marker(route: Route) -> bytes:
    """What the first event with output contains. Two of the APIs send a preamble before prefill has ended."""
    return b'delta"' if route in ("responses", "messages") else b"data:"


def cached_tokens(reply: bytes) -> int | None:
    return _last_number(reply, b'"cached_tokens"', b'"cache_read_input_tokens"')


def output_tokens(reply: bytes) -> int | None:
    return _last_number(reply, b'"completion_tokens"', b'"output_tokens"')


def _last_number(reply: bytes, *keys: bytes) -> int | None:
    for key in keys:
        position = reply.rfind(key)
        if position >= 0 and (found := _number(reply, position + len(key))):
            return int(found[1])
    return None


def response_id(reply_start: bytes) -> str | None:
    found = _response_id(reply_start)
    return found[1].decode() if found else None


def may_break(events: bytes) -> bool:
    """False if no event among them is an error, an abort or a request given back."""
    find = events.find  # `in` costs twice as much: it first tries its operand as an integer, and fails.
    return find(ERROR_HINT) >= 0 or find(_RECOMPUTED_HINT) >= 0 or find(_ABORTED_HINT) >= 0


def is_recomputed(route: Route, reply: bytes) -> bool:
    """vllm-ascend's decode ran out of blocks and gave the request back."""
    return route in _WITH_FINISH_REASONS and _RECOMPUTED_HINT in reply and _recomputed(reply) is not None


def is_aborted(route: Route, reply: bytes) -> bool:
    """On SIGTERM, vLLM by default ends its open completions and chats like this, as if they had succeeded.

    SGLang's /generate also refuses a bad request as an abort, with a 4xx in it. No other rank would do better.
    """
    return route in _WITH_FINISH_REASONS and _ABORTED_HINT in reply and bool(_aborted(reply)) and not _refused(reply)


def may_close_as_aborted(event: bytes) -> bool:
    """Whether an event is worth parsing for `closes_as_aborted`."""
    return _closing(event) is not None


def closes_as_aborted(document: Mapping[str, Any]) -> bool:
    """For a whole reply or an event of /v1/messages or /v1/responses, which have no finish reason.

    vLLM gives an aborted message no stop reason, and calls an aborted response of gpt-oss cancelled. Its other
    responses, and SGLang's messages and responses, close just as they do on success.
    """
    match document:
        case {"type": "message"}:
            return document.get("stop_reason") is None
        case {"type": "message_delta", "delta": {"stop_reason": None}}:
            return True
        case {"object": "response", "status": "cancelled"} | {"response": {"status": "cancelled"}}:
            return True
    return False


def ends_stream(events: bytes) -> bool:
    return _stream_end(events) is not None


def has_finished(last_events: bytes) -> bool:
    return ends_stream(last_events) or _finish_reason(last_events) is not None


def error_message(event: Mapping[str, Any]) -> str:
    error = event.get("error") or event
    message = str(error.get("message", "") if isinstance(error, Mapping) else error)[:1000]
    return message.encode(errors="backslashreplace").decode()


def error_status(event: Mapping[str, Any]) -> int | None:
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
