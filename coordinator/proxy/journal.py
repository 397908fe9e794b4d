"""What is remembered of requests: those in progress, the recent ones, and a log line for each."""

import logging
import time
from collections import deque
from itertools import chain, islice

from coordinator.control import RequestRecord
from coordinator.proxy.errors import ApiError
from coordinator.proxy.exchange import Exchange

log = logging.getLogger(__name__)

RECENT_REQUESTS = 10_000
CLIENT_LEFT = 499


class Entry:
    """A request in progress."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.record = RequestRecord(request_id=exchange.request_id, started_at=time.time(), path=exchange.path[:256])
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


class Journal:
    def __init__(self) -> None:
        self.open: dict[Entry, None] = {}
        self.logs_requests = True
        self._recent: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)

    def begin(self, exchange: Exchange) -> Entry:
        entry = Entry(exchange)
        self.open[entry] = None
        return entry

    def end(self, entry: Entry) -> float:
        """Returns how long the request took."""
        del self.open[entry]
        seconds = entry.enter("done")
        self._recent.append(entry.record)
        if self.logs_requests and log.isEnabledFor(logging.INFO):
            # Not log.info, which walks the stack to find its caller.
            line = log.makeRecord(log.name, logging.INFO, "", 0, "request", (), None)
            line.fields = _log_fields(entry, seconds)
            log.handle(line)
        return seconds

    def find(self, request_id: str | None, open_only: bool, limit: int) -> list[RequestRecord]:
        """Newest first, the open ones before the finished."""
        records = chain((entry.record for entry in reversed(self.open)), () if open_only else reversed(self._recent))
        return list(islice((each for each in records if request_id in (None, each.request_id)), max(limit, 0)))

    def cancel(self, request_id: str) -> list[RequestRecord]:
        entries = [entry for entry in self.open if entry.record.request_id == request_id]
        for entry in entries:
            entry.exchange.interrupt(ApiError(CLIENT_LEFT, "cancelled", "an operator cancelled this request"))
        return [entry.record for entry in entries]


def _log_fields(entry: Entry, seconds: float) -> dict[str, object]:
    record = entry.record
    last = record.attempts[-1] if record.attempts else None
    fields = {
        "id": record.request_id,
        "path": record.path,
        "status": record.status,
        "model": record.model,
        "key": record.key_name,
        "instance": last and last.instance,
        "dp_rank": last and last.dp_rank,
        "decode_instance": last and last.decode_instance,
        "decode_dp_rank": last and last.decode_dp_rank,
        "reason": record.reason,
        "miss_cause": record.miss_cause,
        "fallback": entry.fallback,
        "prompt_tokens": record.prompt_tokens,
        "predicted_cached_tokens": record.predicted_cached_tokens,
        "reported_cached_tokens": record.reported_cached_tokens,
        "first_token_ms": entry.first_token_seconds and round(entry.first_token_seconds * 1000),
        "total_ms": round(seconds * 1000),
        "attempts": len(record.attempts) if len(record.attempts) > 1 else None,
        "error": record.error,
    }
    return {key: value for key, value in fields.items() if value is not None}
