"""The inference port's routes."""

import asyncio
import json
import logging
import time
from urllib.parse import unquote

from coordinator.config.schema import ClientKey, Telemetry
from coordinator.ipc.conductor import KeyUsed
from coordinator.proxy import routes
from coordinator.proxy.errors import ApiError, no_instance
from coordinator.proxy.forwarding.attempts import Attempts
from coordinator.proxy.http.exchange import Exchange
from coordinator.proxy.job import Job, job_of_post, job_of_stored_response
from coordinator.proxy.shared import Shared
from coordinator.routing.tenants import tenant_of
from coordinator.telemetry.request_log import CLIENT_LEFT, RequestContext
from coordinator.telemetry.spans import Spans, open_spans
from coordinator.telemetry.trace_recorder import TraceRecorder

log = logging.getLogger(__name__)

_JSON = b"content-type: application/json\r\n"


class App:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._telemetry = Telemetry()
        self._spans: Spans | None = None
        self._recorder: TraceRecorder | None = None

    def configure(self, telemetry: Telemetry) -> None:
        if telemetry == self._telemetry:
            return
        self.close()
        self._telemetry = telemetry
        self._spans = open_spans(telemetry.otlp_endpoint) if telemetry.otlp_endpoint else None
        try:
            self._recorder = TraceRecorder(telemetry.trace_file) if telemetry.trace_file else None
        except OSError as error:
            log.error("not recording a trace: %s", error)

    def close(self) -> None:
        for sink in (self._spans, self._recorder):
            if sink is not None:
                sink.close()
        self._spans = self._recorder = None

    def screen(self, exchange: Exchange) -> None:
        """A stranger is turned away before its body is read."""
        if exchange.path != "/health" or exchange.announces_body():
            exchange.key = self._shared.access.identify(
                exchange.header(b"authorization"), exchange.header(b"x-api-key")
            )

    def refused(self, exchange: Exchange, error: ApiError) -> None:
        entry = self._shared.journal.begin(exchange)
        entry.record.status, entry.record.error = error.status, error.code
        self._account(entry)

    async def handle(self, exchange: Exchange) -> None:
        if exchange.method in (b"GET", b"HEAD") and exchange.path.startswith(("/health", "/v1/models")):
            try:
                exchange.respond(200, _JSON, json.dumps(self._describe(exchange.path)).encode())
            except ApiError as error:
                exchange.fail(error)
            return
        entry = self._shared.journal.begin(exchange)
        record = entry.record
        span = self._spans and self._spans.start(exchange)
        failure = None
        try:
            await self._serve(entry)
            record.status = record.status or exchange.status
        except ApiError as error:
            failure = error
        except asyncio.CancelledError:
            if (failure := exchange.interruption) is None:
                record.status, record.error = CLIENT_LEFT, "client_left"
                raise
        except Exception:
            log.exception("request %s failed", exchange.request_id)
            failure = ApiError(500, "internal_error", "the coordinator failed; its log has the details")
        finally:
            if failure is not None:
                record.status, record.error = failure.status, failure.code
                exchange.fail(failure, entry.routing_headers)
            self._account(entry)
            if span:
                Spans.end(span, record)

    def _describe(self, path: str) -> object:
        catalog = self._shared.catalog
        if path == "/health":
            if not catalog.is_serving:
                raise no_instance(None)
            return {"status": "ok"}
        cards = catalog.model_cards()
        if path == "/v1/models":
            return {"object": "list", "data": list(cards.values())}
        if (card := cards.get(unquote(path).removeprefix("/v1/models/"))) is None:
            raise ApiError(404, "not_found", "no such model or route")
        return card

    async def _serve(self, entry: RequestContext) -> None:
        shared, exchange, key = self._shared, entry.exchange, entry.exchange.key
        if key is not None:
            entry.record.key_name = key.name
            shared.access.admit(key, time.monotonic())
            if key.requests_per_second is not None:
                shared.placer.send(KeyUsed(key.name))
        job = self._job(exchange, key)
        entry.record.model = job.model
        if job.response_id is not None and shared.is_another_tenants(job.response_id, tenant_of(key)):
            raise ApiError(404, "not_found", "no instance is known to hold this response")
        attempts = Attempts(shared, entry, job)
        await attempts.run()
        if attempts.output_tokens == 1 and entry.first_token_seconds is None:
            entry.first_token_seconds = time.monotonic() - exchange.received_at
        if self._recorder is not None and job.keys and (entry.record.status or exchange.status) == 200:
            scope = repr((job.model, job.adapter, job.salt))
            self._recorder.record(entry.record.started_at, job.keys[0], attempts.output_tokens, scope=scope)

    def _job(self, exchange: Exchange, key: ClientKey | None) -> Job:
        shared = self._shared
        if exchange.path in routes.POSTED:
            if exchange.method != b"POST":
                raise ApiError(405, "method_not_allowed", f"{exchange.path} takes only POST")
            return job_of_post(exchange, shared.catalog, key, shared.config)
        if (found := routes.stored_response(exchange.path)) and exchange.method in (b"GET", b"POST", b"DELETE"):
            holder = shared.holder_of(found[1])
            if holder is None and len(shared.catalog.by_model) > 1:
                raise ApiError(404, "not_found", "no instance is known to hold this response")
            model = shared.catalog.instances[holder[0]].model if holder else shared.catalog.resolve(None)[0]
            return job_of_stored_response(exchange, found[1], model, key)
        raise ApiError(404, "not_found", f"there is no route {exchange.path[:200]!r}")

    def _account(self, entry: RequestContext) -> None:
        self._shared.reporter.add(self._shared.journal.end(entry))
