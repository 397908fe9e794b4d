"""Server-sent events: cutting a byte stream at event boundaries, and reading or writing single events."""

import json
import re
from collections.abc import Iterator
from typing import Any

DONE = b"data: [DONE]\n\n"
MAX_EVENT_BYTES = 64 << 20

_boundaries = re.compile(rb"\n\r?\n").finditer
_field_line = re.compile(rb"^[^:\r\n]", re.MULTILINE).search


class EventTooLarge(ValueError):
    """An event has grown past the limit without ending."""


class EventSplitter:
    """Passes on whole events only, so that a stream can be continued or ended cleanly wherever it breaks."""

    __slots__ = ("partial",)

    def __init__(self) -> None:
        self.partial = bytearray()

    def feed(self, data: bytes) -> bytes:
        partial = self.partial
        if not partial and data.endswith(b"\n\n"):
            return data
        start = max(len(partial) - 2, 0)
        partial += data
        end = max((found.end() for found in _boundaries(partial, start)), default=0)
        events = bytes(partial[:end])
        del partial[:end]
        if len(partial) > MAX_EVENT_BYTES:
            raise EventTooLarge(f"an event is longer than {MAX_EVENT_BYTES} bytes")
        return events


def each_event(events: bytes) -> Iterator[bytes]:
    start = 0
    for found in _boundaries(events):
        yield events[start : found.end()]
        start = found.end()
    if start < len(events):
        yield events[start:]


def only_comments(events: bytes) -> bool:
    return events.startswith(b":") and _field_line(events) is None


def payload(event: bytes) -> dict[str, Any]:
    """The event's JSON object; empty for comments, [DONE] and anything else."""
    return json_object(b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")))


def json_object(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def is_json(data: bytes | str) -> bool:
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return False
    return True


def data_event(value: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % json.dumps(value, separators=(",", ":")).encode()


def named_event(value: dict[str, Any]) -> bytes:
    """An event of the Messages or Responses API, which is named after its type."""
    return b"event: %b\n%b" % (value["type"].encode(), data_event(value))
