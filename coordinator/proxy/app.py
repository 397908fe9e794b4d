"""The inference port's routes."""

import asyncio
import json
import logging
import time
from urllib.parse import unquote

from coordinator.config.schema import ClientKey
from coordinator.core.errors import RoutingError, no_instance
from coordinator.proxy.bursts import LATE_SECONDS, Bursts
from coordinator.proxy.cors import Cors
from coordinator.proxy.errors import ApiError
from coordinator.proxy.forwarding.attempts import Forwarder
from coordinator.proxy.http.exchange import Exchange
from coordinator.proxy.upstream import UpstreamRequest, read_exchange
from coordinator.routing import paths
from coordinator.routing.body import SMALL_BYTES
from coordinator.routing.input_tokens import NotCounted, count_input_tokens
from coordinator.routing.model_search import ModelSearch
from coordinator.routing.router import RoutingCore
from coordinator.routing.tenants import may_use
from coordinator.telemetry.request_log import RequestContext, RequestLog
from engine_adapters.discovery.polling import OWN_PORT_STATUS, PROBE_HEADER

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
_JSON = b"content-type: application/json\r\n"


class App:
    """Answers each request of the inference port, and sees that it is logged however it ends."""

    def __init__(
        self, core: RoutingCore, forwarder: Forwarder, requests: RequestLog, cors: Cors, model_search: ModelSearch
    ) -> None:
        self._core = core
        self._forwarder = forwarder
        self._requests = requests
        self._cors = cors
        self._bursts = Bursts()
        self.model_search = model_search
        self.probe_token = b""

    def screen(self, exchange: Exchange) -> None:
        """A stranger is turned away before its body is read."""
        if exchange.path not in paths.POSTED:
            exchange.normalize_target()
        if (origin := exchange.header(b"origin")) is not None:
            self._cors.mark(exchange, origin)
        # A browser sends no key with its preflight.
        if (exchange.path != "/health" and exchange.method != b"OPTIONS") or exchange.announces_body():
            try:
                keys, header = self._core.keys, exchange.header
                exchange.key = keys.identify(header(b"authorization"), header(b"x-api-key"), header(keys.team_header))
            except RoutingError as error:
                raise ApiError.of(error) from None

    def refused(self, exchange: Exchange, error: ApiError) -> None:
        context = self._begin(exchange)
        context.record.status, context.record.error = error.status, error.code
        self._requests.end(context)

    async def handle(self, exchange: Exchange) -> None:
        if exchange.method != b"POST" and await self._answer_unlogged(exchange):
            return
        context = self._begin(exchange)
        record = context.record
        exchange.headers = self._requests.start_span(context, exchange.headers, exchange.header(b"traceparent"))
        failure = None
        try:
            await self._serve(exchange, context)
            record.status = record.status or exchange.status
        except ApiError as error:
            # Its traceback leads back to this frame, and that cycle would keep the body until a collection.
            failure = error.with_traceback(None)
        except RoutingError as error:
            failure = ApiError.of(error)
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
                exchange.fail(failure)
            self._requests.end(context)

    async def _answer_unlogged(self, exchange: Exchange) -> bool:
        """Returns False for a request that is neither a preflight nor a question about the fleet."""
        try:
            if exchange.method == b"OPTIONS":
                await self._cors.answer_options(exchange)
            elif exchange.method in (b"GET", b"HEAD") and exchange.path.startswith(("/health", "/v1/models")):
                if self.probe_token and exchange.header(PROBE_HEADER.encode()) == self.probe_token:
                    raise ApiError(OWN_PORT_STATUS, "loop_detected", "this coordinator lists itself as an instance")
                if (origin := exchange.header(b"origin")) is not None:
                    await self._cors.learn(exchange, origin)
                exchange.respond(200, _JSON, json.dumps(self._describe(exchange.path, exchange.key)).encode())
            else:
                return False
        except RoutingError as error:
            exchange.fail(ApiError.of(error))
        except ApiError as error:
            exchange.fail(error)
        return True

    def _begin(self, exchange: Exchange) -> RequestContext:
        def cancel() -> None:
            exchange.interrupt(ApiError(CLIENT_LEFT, "cancelled", "an operator cancelled this request"))

        return self._requests.begin(exchange.request_id, exchange.path, exchange.received_at, cancel)

    def _describe(self, path: str, key: ClientKey | None) -> object:
        catalog = self._core.catalog
        if path == "/health":
            if not (catalog.is_serving or self._core.conductor.gate.waits_for_instances):
                raise no_instance(None)
            return {"status": "ok"}
        cards = {
            name: card for name, card in catalog.model_cards().items() if may_use(key, card["parent"] or name, name)
        }
        if path == "/v1/models":
            return {"object": "list", "data": list(cards.values())}
        name = unquote(path).removeprefix("/v1/models/")
        aliased = catalog.aliases.model_for(name) if path.startswith("/v1/models/") else None
        if (card := cards.get(name) or cards.get(aliased or "")) is None:
            raise RoutingError("not_found", "no such model or route")
        return card

    async def _serve(self, exchange: Exchange, context: RequestContext) -> None:
        if (origin := exchange.header(b"origin")) is not None:
            await self._cors.learn(exchange, origin)
        if (key := exchange.key) is not None:
            context.record.key_name = key.name
            self._core.admit(key)
        late_at = exchange.received_at + LATE_SECONDS
        if time.monotonic() > late_at:
            await self._bursts.wait_turn(exchange.received_at)
        try:
            upstream = await read_exchange(exchange, self._core)
        except RoutingError as error:
            if not await self.model_search.may_have_found(error, self._core):
                raise
            upstream = await read_exchange(exchange, self._core)
        request = upstream.request
        context.record.model = request.model
        if len(exchange.body) > SMALL_BYTES and time.monotonic() > late_at:
            # Larger bodies are parsed in turns of their own, and many can come out of one.
            await self._bursts.wait_turn(exchange.received_at)
        if exchange.path == paths.INPUT_TOKENS:
            await self._count(exchange, context, upstream)
            return
        await self._forwarder.forward(exchange, context, upstream)
        context.answered = request

    async def _count(self, exchange: Exchange, context: RequestContext, upstream: UpstreamRequest) -> None:
        """An engine is asked only if we cannot count the prompt's tokens ourselves."""
        try:
            tokens = await count_input_tokens(self._core, upstream.request)
        except NotCounted as error:
            why = str(error)
        else:
            exchange.respond(200, _JSON, b'{"object":"response.input_tokens","input_tokens":%d}' % tokens)
            return
        try:
            await self._forwarder.forward(exchange, context, upstream)
        except ApiError as error:
            if error.status != 404:
                raise
            raise ApiError(404, error.code, f"the prompt cannot be counted here: {why}; and {error.message}") from None
