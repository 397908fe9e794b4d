"""What is remembered of requests: those in progress, and the recent ones."""

import time
from collections import deque
from itertools import chain, islice

from coordinator.core.records import RequestRecord
from coordinator.proxy.errors import ApiError
from coordinator.proxy.http.exchange import Exchange
from coordinator.telemetry.reporting import Finished

RECENT_REQUESTS = 10_000
CLIENT_LEFT = 499


class RequestContext:
    """A request in progress."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        started_at = time.time() - (time.monotonic() - exchange.received_at)
        self.record = RequestRecord(request_id=exchange.request_id, started_at=started_at, path=exchange.path[:256])
        self.first_token_seconds: float | None = None
        self.routing_headers = b""
        self.fallback: str | None = None
        self._phase_began = exchange.received_at

    def enter(self, phase: str) -> float:
        """Returns the seconds since the request arrived."""
        now, record = time.monotonic(), self.record
        record.seconds[record.phase] = record.seconds.get(record.phase, 0.0) + now - self._phase_began
        record.phase, self._phase_began = phase, now
        return now - self.exchange.received_at


class RequestLog:
    def __init__(self) -> None:
        self.open: dict[RequestContext, None] = {}
        self._recent: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)

    def begin(self, exchange: Exchange) -> RequestContext:
        entry = RequestContext(exchange)
        self.open[entry] = None
        return entry

    def end(self, entry: RequestContext) -> Finished:
        del self.open[entry]
        self._recent.append(entry.record)
        return Finished(entry.record, entry.enter("done"), entry.first_token_seconds, entry.fallback)

    def find(self, request_id: str | None, open_only: bool, limit: int) -> list[RequestRecord]:
        """Newest first, the open ones before the finished."""
        records = chain((entry.record for entry in reversed(self.open)), () if open_only else reversed(self._recent))
        return list(islice((each for each in records if request_id in (None, each.request_id)), max(limit, 0)))

    def cancel(self, request_id: str) -> list[RequestRecord]:
        entries = [entry for entry in self.open if entry.record.request_id == request_id]
        for entry in entries:
            entry.exchange.interrupt(ApiError(CLIENT_LEFT, "cancelled", "an operator cancelled this request"))
        return [entry.record for entry in entries]
