"""What is remembered of requests: those in progress, and the recent ones."""

import logging
import time
from collections import deque
from collections.abc import Callable
from itertools import chain, islice
from typing import TYPE_CHECKING

from coordinator.config.schema import Logging, Telemetry
from coordinator.core.records import Fallback, RequestRecord
from coordinator.core.usage import Usage
from coordinator.routing.request import RouteRequest
from coordinator.telemetry.metrics import FrontEndMetrics
from coordinator.telemetry.reporting import Finished, Reporter
from coordinator.telemetry.spans import Headers, Phase, Spans, open_spans, trace_id_in
from coordinator.telemetry.trace_recorder import TraceRecorder

if TYPE_CHECKING:
    from opentelemetry.trace import Span

log = logging.getLogger(__name__)

RECENT_REQUESTS = 10_000


class RequestContext:
    """What is known so far of a request in progress."""

    def __init__(self, request_id: str, path: str, received_at: float, cancel: Callable[[], None]) -> None:
        started_at = time.time() - (time.monotonic() - received_at)
        self.record = RequestRecord(request_id=request_id, started_at=started_at, path=path[:256])
        self.cancel = cancel
        self.first_token_seconds: float | None = None
        self.fallback: Fallback | None = None
        self.answered: RouteRequest | None = None
        """For a recorded trace: the request, once its reply is over."""
        self.span: Span | None = None
        self.phases: list[Phase] = []
        """Those that have ended. They are kept only for a span."""
        self._received_at = self._phase_began = received_at

    def enter(self, phase: str) -> float:
        """Returns the seconds since the request arrived."""
        now, record = time.monotonic(), self.record
        record.seconds[record.phase] = record.seconds.get(record.phase, 0.0) + now - self._phase_began
        if self.span is not None:
            began, ended = self._phase_began - self._received_at, now - self._received_at
            self.phases.append(Phase(record.phase, began, ended, len(record.attempts)))
        record.phase, self._phase_began = phase, now
        return now - self._received_at

    @property
    def charged_tokens(self) -> int:
        record = self.record
        return 0 if record.output_tokens is None else (record.prompt_tokens or 0) + record.output_tokens

    def charge(self, usage: Usage) -> None:
        record = self.record
        record.prompt_tokens, record.cached_tokens, record.output_tokens, record.estimated = usage


class RequestLog:
    """Follows each request from its arrival, and at its end reports it to metrics, the log, spans and the trace."""

    def __init__(self, metrics: FrontEndMetrics) -> None:
        self.open: dict[RequestContext, None] = {}
        self.reporter = Reporter(metrics)
        self._recent: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)
        self._telemetry: Telemetry | None = None
        self._spans: Spans | None = None
        self._recorder: TraceRecorder | None = None
        metrics.open_requests.set_function(lambda: len(self.open))

    def configure(self, logs: Logging, telemetry: Telemetry) -> None:
        self.reporter.flush()
        self.reporter.logs_requests = logs.requests
        if telemetry == self._telemetry:
            return
        self.close()
        self._telemetry = telemetry
        self._spans = open_spans(telemetry.otlp_endpoint)
        try:
            self._recorder = TraceRecorder(telemetry.trace_file) if telemetry.trace_file else None
        except OSError as error:
            log.error("not recording a trace: %s", error)

    def close(self) -> None:
        self.reporter.flush()
        for sink in (self._spans, self._recorder):
            if sink is not None:
                sink.close()
        self._spans = self._recorder = None

    def begin(self, request_id: str, path: str, received_at: float, cancel: Callable[[], None]) -> RequestContext:
        """`cancel` stops the request if an operator asks."""
        context = RequestContext(request_id, path, received_at, cancel)
        self.open[context] = None
        return context

    def start_span(self, context: RequestContext, headers: Headers, traceparent: bytes | None) -> Headers:
        """Returns the headers to pass on, so that the engine's spans come under ours."""
        if self._spans is not None:
            context.span, headers = self._spans.start(context.record, headers)
        elif traceparent is not None:
            context.record.trace_id = trace_id_in(traceparent)
        return headers

    def end(self, context: RequestContext) -> None:
        del self.open[context]
        record, seconds = context.record, context.enter("done")
        self._recent.append(record)
        if record.output_tokens == 1 and context.first_token_seconds is None:
            context.first_token_seconds = seconds
        self.reporter.add(Finished(record, seconds, context.first_token_seconds, context.fallback))
        if context.span is not None and self._spans is not None:
            self._spans.end(context.span, record, context.phases, context.first_token_seconds)
        request, context.answered = context.answered, None
        if self._recorder is not None and request is not None and request.keys and record.status == 200:
            scope = repr((request.model, request.adapter, request.salt))
            prompts, sequences = request.batch_size or 1, request.api.sequences(request.body.fields)
            self._recorder.record(record, request.keys[0], scope, prompts, sequences // prompts)

    def find(self, request_id: str | None, open_only: bool, limit: int) -> list[RequestRecord]:
        """Newest first, the open ones before the finished."""
        records = chain((each.record for each in reversed(self.open)), () if open_only else reversed(self._recent))
        return list(islice((each for each in records if request_id in (None, each.request_id)), max(limit, 0)))

    def cancel(self, request_id: str) -> list[RequestRecord]:
        contexts = [context for context in self.open if context.record.request_id == request_id]
        for context in contexts:
            context.cancel()
        return [context.record for context in contexts]
