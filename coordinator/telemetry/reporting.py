"""Turns finished requests into metrics and log lines."""

import asyncio
import logging
from typing import NamedTuple

from coordinator.core.records import RequestRecord
from coordinator.routing import paths
from coordinator.telemetry.metrics import FrontEndMetrics

log = logging.getLogger(__name__)

DELAY_SECONDS = 0.1
MOST_WAITING = 32


class Finished(NamedTuple):
    """A request that has ended, with its times."""

    record: RequestRecord
    seconds: float
    first_token_seconds: float | None
    fallback: str | None


class Reporter:
    """Counts and logs finished requests, a few at a time, which costs far less CPU than one by one."""

    def __init__(self, metrics: FrontEndMetrics) -> None:
        self.logs_requests = True
        self._metrics = metrics
        self._waiting: list[Finished] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, finished: Finished) -> None:
        self._waiting.append(finished)
        if len(self._waiting) >= MOST_WAITING:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(DELAY_SECONDS, self.flush)

    def flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        waiting, self._waiting, self._timer = self._waiting, [], None
        for finished in waiting:
            _count(self._metrics, finished)
        if self.logs_requests and log.isEnabledFor(logging.INFO):
            for finished in waiting:
                _log(finished, more_follow=finished is not waiting[-1])


def _count(metrics: FrontEndMetrics, finished: Finished) -> None:
    record = finished.record
    series = metrics.by_model.get(record.model or "")
    route = record.path if record.path in paths.POSTED else "other"
    metrics.requests.labels(record.model if series else "", route, record.status).inc()
    metrics.teams.count(record, record.model if series else None, finished.first_token_seconds)
    if series is None:
        return
    metrics.instances.count(record, finished.first_token_seconds)
    if finished.first_token_seconds is not None:
        series.first_token.observe(finished.first_token_seconds)
    if record.status != 200 or record.path not in paths.GENERATION:
        return
    series.duration.observe(finished.seconds)
    series.prompt_tokens.inc(record.prompt_tokens or 0)
    series.predicted_cached.inc(record.predicted_cached_tokens or 0)
    if record.reported_cached_tokens is not None:
        series.reported_prompt.inc(record.prompt_tokens or 0)
        series.reported_cached.inc(min(record.reported_cached_tokens, record.prompt_tokens or 0))
    if record.miss_cause is not None:
        series.misses[record.miss_cause].inc()


def _log(finished: Finished, more_follow: bool) -> None:
    record = finished.record
    last = record.attempts[-1] if record.attempts else None
    fields = {
        "id": record.request_id,
        "trace_id": record.trace_id,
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
        "diverged_in": record.divergence and record.divergence.role,
        "diverged_at": record.divergence and record.divergence.position,
        "rendering_differs": record.rendering_differs,
        "fallback": finished.fallback,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "output_tokens": record.output_tokens,
        "estimated": ",".join(record.estimated) or None,
        "predicted_cached_tokens": record.predicted_cached_tokens,
        "reported_cached_tokens": record.reported_cached_tokens,
        "sliced_tokens": record.sliced_tokens or None,
        "first_token_ms": finished.first_token_seconds and round(finished.first_token_seconds * 1000),
        "total_ms": round(finished.seconds * 1000),
        "attempts": len(record.attempts) if len(record.attempts) > 1 else None,
        "error": record.error,
    }
    # Not log.info, which walks the stack to find its caller.
    line = log.makeRecord(log.name, logging.INFO, "", 0, "request", (), None)
    line.created = record.started_at + finished.seconds
    line.msecs = line.created % 1 * 1000
    line.fields = {key: value for key, value in fields.items() if value is not None}
    line.more_follow = more_follow
    log.handle(line)
