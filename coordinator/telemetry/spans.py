"""Optional OpenTelemetry spans: a request's, inside the caller's trace, and under it its phases and attempts."""

import logging
import os
import re
import threading
from collections.abc import Mapping
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from coordinator.core.records import AttemptRecord, RequestRecord
from coordinator.telemetry.span_attributes import attempt_attributes, request_attributes

if TYPE_CHECKING:
    from opentelemetry.trace import Span

log = logging.getLogger(__name__)

FLUSH_SECONDS = 2.0
_CONTEXT_HEADERS = (b"traceparent", b"tracestate")
_ON_A_RANK = ("prefill", "decode")
_traceparent = re.compile(rb"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-").match

Headers = list[tuple[bytes, bytes]]


class Phase(NamedTuple):
    """One stay of a request in a phase, in seconds since the request arrived."""

    name: str
    began: float
    ended: float
    attempts: int
    """How many attempts had been placed by its end."""


def trace_id_in(traceparent: bytes) -> str | None:
    found = _traceparent(traceparent)
    return found[1].decode() if found else None


def open_spans(endpoint: str | None, environment: Mapping[str, str] = os.environ) -> "Spans | None":
    """None unless `endpoint`, or one of OpenTelemetry's standard variables, says where to send spans."""

    def otlp(setting: str) -> str | None:
        return environment.get(f"OTEL_EXPORTER_OTLP_TRACES_{setting}") or environment.get(
            f"OTEL_EXPORTER_OTLP_{setting}"
        )

    is_off = environment.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if is_off or environment.get("OTEL_TRACES_EXPORTER") == "none" or not (endpoint or otlp("ENDPOINT")):
        return None
    if endpoint is None and otlp("PROTOCOL") == "grpc":
        log.warning("not exporting spans: they go by OTLP over HTTP; set telemetry.otlp_endpoint to that port")
        return None
    try:
        return Spans(endpoint and endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces")
    except ImportError:
        log.error("not exporting spans: that needs the package's `otel` extra")
    except ValueError as error:
        log.error("not exporting spans: an OTEL_ variable has a bad value: %s", error)
    return None


class Spans:
    """Starts and ends requests' spans, and exports them over OTLP."""

    def __init__(self, url: str | None) -> None:
        """With no `url`, the exporter takes it from the environment, as it does its headers and certificates."""
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        resource = Resource.create()
        if str(resource.attributes.get("service.name")).startswith("unknown_service"):
            resource = Resource.create({"service.name": "kv-coordinator"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint=url)))
        self._tracer = self._provider.get_tracer("kv-coordinator")
        self._propagator = TraceContextTextMapPropagator()
        self._kinds = SpanKind
        self._failed = StatusCode.ERROR
        self._context_of = set_span_in_context

    def start(self, record: RequestRecord, headers: Headers) -> tuple["Span", Headers]:
        """Gives the record its trace id. Also returns the request's headers with this span as their trace context."""
        given = {name.decode(): value.decode("latin-1") for name, value in headers if name in _CONTEXT_HEADERS}
        parent = self._propagator.extract(given)
        span = self._tracer.start_span("request", parent, self._kinds.SERVER, start_time=_nanoseconds(record, 0))
        record.trace_id = f"{span.get_span_context().trace_id:032x}"
        onward: dict[str, str] = {}
        self._propagator.inject(onward, self._context_of(span))
        others = [pair for pair in headers if pair[0] not in _CONTEXT_HEADERS]
        return span, others + [(name.encode(), value.encode()) for name, value in onward.items()]

    def end(self, span: "Span", record: RequestRecord, phases: list[Phase], first_token_seconds: float | None) -> None:
        """The inner spans are made only now, so that they cost nothing before the first token."""
        if not span.is_recording():
            return
        for number, group in groupby(phases, lambda phase: phase.attempts if phase.name in _ON_A_RANK else 0):
            if number:
                self._add_attempt(span, record, number, record.attempts[number - 1], list(group))
            else:
                self._add_phases(span, record, list(group))
        span.set_attributes(request_attributes(record, first_token_seconds))
        if (record.status or 0) >= 500:
            span.set_status(self._failed, record.error)
        span.end(_nanoseconds(record, phases[-1].ended))

    def close(self) -> None:
        """A collector that is down must not hold up a reload or an exit."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(FLUSH_SECONDS)

    def _add_attempt(
        self, parent: "Span", record: RequestRecord, number: int, attempt: AttemptRecord, phases: list[Phase]
    ) -> None:
        began, attributes = _nanoseconds(record, phases[0].began), attempt_attributes(number, attempt)
        span = self._tracer.start_span(
            "attempt", self._context_of(parent), self._kinds.CLIENT, attributes, start_time=began
        )
        self._add_phases(span, record, phases)
        if attempt.error is not None:
            span.set_status(self._failed, attempt.error)
        span.end(_nanoseconds(record, phases[-1].ended))

    def _add_phases(self, parent: "Span", record: RequestRecord, phases: list[Phase]) -> None:
        context = self._context_of(parent)
        for phase in phases:
            span = self._tracer.start_span(phase.name, context, start_time=_nanoseconds(record, phase.began))
            span.end(_nanoseconds(record, phase.ended))


def _nanoseconds(record: RequestRecord, seconds_since_arrival: float) -> int:
    return round(record.started_at * 1e9) + round(seconds_since_arrival * 1e9)
