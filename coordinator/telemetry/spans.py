"""Optional OpenTelemetry spans: one for each request, inside the caller's trace."""

import logging
import threading
from typing import TYPE_CHECKING

from coordinator.core.records import RequestRecord

if TYPE_CHECKING:
    from opentelemetry.trace import Span

log = logging.getLogger(__name__)

FLUSH_SECONDS = 2.0
_CONTEXT_HEADERS = (b"traceparent", b"tracestate")

Headers = list[tuple[bytes, bytes]]


def open_spans(endpoint: str) -> "Spans | None":
    try:
        return Spans(endpoint)
    except ImportError:
        log.error("not exporting spans: telemetry.otlp_endpoint needs the package's `otel` extra")
        return None


class Spans:
    """Starts and ends requests' spans, and exports them over OTLP."""

    def __init__(self, endpoint: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace import SpanKind, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        resource = Resource.create({"service.name": "kv-coordinator"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint=url)))
        self._tracer = self._provider.get_tracer("kv-coordinator")
        self._propagator = TraceContextTextMapPropagator()
        self._kind = SpanKind.SERVER
        self._context_of = set_span_in_context

    def start(self, headers: Headers) -> tuple["Span", Headers]:
        """Also returns the request's headers with this span as their trace context."""
        given = {name.decode(): value.decode("latin-1") for name, value in headers if name in _CONTEXT_HEADERS}
        span = self._tracer.start_span("request", self._propagator.extract(given), self._kind)
        onward: dict[str, str] = {}
        self._propagator.inject(onward, self._context_of(span))
        others = [pair for pair in headers if pair[0] not in _CONTEXT_HEADERS]
        return span, others + [(name.encode(), value.encode()) for name, value in onward.items()]

    @staticmethod
    def end(span: "Span", record: RequestRecord) -> None:
        from opentelemetry.trace import StatusCode

        last = record.attempts[-1] if record.attempts else None
        attributes = {
            "url.path": record.path,
            "http.response.status_code": record.status,
            "gen_ai.request.model": record.model,
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "kv.request_id": record.request_id,
            "kv.instance": last.instance if last else None,
            "kv.dp_rank": last.dp_rank if last else None,
            "kv.attempts": len(record.attempts),
            "kv.reason": record.reason,
            "kv.miss_cause": record.miss_cause,
            "kv.predicted_cached_tokens": record.predicted_cached_tokens,
            "kv.reported_cached_tokens": record.reported_cached_tokens,
            "kv.sliced_tokens": record.sliced_tokens or None,
            **{f"kv.{phase}_seconds": seconds for phase, seconds in record.seconds.items()},
        }
        span.set_attributes({key: value for key, value in attributes.items() if value is not None})
        if (record.status or 0) >= 500:
            span.set_status(StatusCode.ERROR, record.error)
        span.end()

    def close(self) -> None:
        """A collector that is down must not hold up a reload or an exit."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(FLUSH_SECONDS)
