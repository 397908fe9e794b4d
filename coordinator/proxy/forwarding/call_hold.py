"""Keeps a stream's tool calls from the client until the reply has ended.

No engine can go on from the middle of a call, or from between two. If the engine dies while they are held, the client
has seen none of them, and the next engine writes them again.
"""

from coordinator.proxy.http import sse
from engine_adapters.apis import Api

MAX_HELD_BYTES = 8 << 20


class CallHold:
    """Holds all the events of one engine's reply from its first tool call on, within a time and a size.

    Only an event ends the time. A silent engine may have frozen, and its reply can be continued only while it is held.
    """

    __slots__ = ("_api", "_events", "_has_passed", "_seconds", "_until", "held_bytes", "hint")

    def __init__(self, api: Api, seconds: float) -> None:
        self.hint = api.call_hint
        """Events that lack this need not be shown to `sift`, unless something is held."""
        self.held_bytes = 0
        self._api = api
        self._seconds = seconds
        self._events: list[bytes] = []
        self._has_passed = False
        self._until: float | None = None

    def sift(self, events: bytes, now: float) -> bytes:
        """Returns what the client may have now."""
        passed = b""
        if self._until is None:
            start, had_passed, self._has_passed = self._first_call(events), self._has_passed, True
            if start is None:
                return events
            # If the client has had nothing it stays so, and any failure can be retried from the start.
            start = start if had_passed else 0
            passed, events, self._until = events[:start], events[start:], now + self._seconds
        elif not self._events:
            return events
        self._events.append(events)
        self.held_bytes += len(events)
        return passed + self.release() if now >= self._until or self.held_bytes > MAX_HELD_BYTES else passed

    def release(self) -> bytes:
        """All that is held. Nothing is held after it."""
        events = b"".join(self._events)
        self._events, self.held_bytes = [], 0
        return events

    def _first_call(self, events: bytes) -> int | None:
        if self.hint not in events:
            return None
        start = 0
        for event in sse.each_event(events):
            if self.hint in event and self._api.begins_call(sse.payload(event)):
                return start
            start += len(event)
        return None
