"""Takes one request through its attempts: place, call, relay; and after a failure, retry or continue."""

import asyncio
import logging
import time

from coordinator.config.schema import ClientKey, Config
from coordinator.core.errors import RoutingError, no_instance
from coordinator.core.placement import Outcome
from coordinator.proxy.continuation.begin import ServedBy
from coordinator.proxy.errors import ApiError, header_lines
from coordinator.proxy.forwarding.blame import Blame
from coordinator.proxy.forwarding.callbacks import Callbacks
from coordinator.proxy.forwarding.delivery import Delivery
from coordinator.proxy.forwarding.divergence_notes import DivergenceNotes
from coordinator.proxy.forwarding.engine_response import EngineResponse, LegFailure
from coordinator.proxy.forwarding.engines import Engines
from coordinator.proxy.forwarding.keep_alive import KeepAlive
from coordinator.proxy.forwarding.legs import Legs
from coordinator.proxy.forwarding.placement_notes import PlacementNotes
from coordinator.proxy.forwarding.reply_speeds import ReplySpeeds
from coordinator.proxy.forwarding.retries import RetryPlan, new_budget
from coordinator.proxy.http import sse
from coordinator.proxy.http.exchange import Exchange
from coordinator.proxy.upstream import UpstreamRequest
from coordinator.routing import paths
from coordinator.routing.conductor_client import Lease
from coordinator.routing.router import RoutingCore
from coordinator.telemetry.metrics import FrontEndMetrics
from coordinator.telemetry.request_log import RequestContext
from engine_adapters.apis import error_events

log = logging.getLogger(__name__)


class Forwarder:
    """Has each request answered by an engine, in as many attempts as its retry plan allows."""

    def __init__(self, core: RoutingCore, engines: Engines, callbacks: Callbacks, metrics: FrontEndMetrics) -> None:
        self._core = core
        self._engines = engines
        self._callbacks = callbacks
        self._metrics = metrics
        self._budget = new_budget()
        self._blame = Blame(engines)
        self._divergences = DivergenceNotes(core, metrics)
        self._speeds = ReplySpeeds()
        self._streams: set[KeepAlive] = set()
        self.configure(Config())

    def configure(self, config: Config) -> None:
        """Call it after the routing core has been configured."""
        self._retries = config.retries
        self._keep_alive_seconds = config.listen.keep_alive_seconds
        self._notes = PlacementNotes(config, self._core.catalog, self._metrics)
        self._blame.configure(self._core.catalog, config.health.breaker_failures)
        self._speeds.keep_only(self._core.catalog.by_model)

    def sweep(self, now: float) -> None:
        if seconds := self._keep_alive_seconds:
            for stream in self._streams:
                stream.sweep(now, seconds)

    async def forward(self, exchange: Exchange, context: RequestContext, upstream: UpstreamRequest) -> None:
        """Answers the client, or raises ApiError or RoutingError."""
        self._budget.add(self._retries.budget_share, exchange.received_at)
        plan = self._new_plan()
        delivery = Delivery(exchange, context, upstream, self._core.prompts, self._metrics, self._retries)
        if (stream := delivery.keep_alive) is not None:
            self._streams.add(stream)
        was_stopped = False
        try:
            await self._make_attempts(upstream, plan, delivery)
        except asyncio.CancelledError:
            was_stopped = context.record.phase in ("prefill", "decode")
            raise
        finally:
            if (delivery.usage.is_complete or delivery.has_begun or was_stopped) and exchange.path in paths.CHARGED:
                context.charge(delivery.usage.total(context.record, delivery.continuation, self._speeds))
            if delivery.admission is not None:
                self._core.limits.settle(delivery.admission, context.charged_tokens)
            if stream is not None:
                self._streams.remove(stream)
            if plan.suspects:
                self._blame.not_retried(plan.suspects)

    def _new_plan(self) -> RetryPlan:
        return RetryPlan(self._retries, self._budget)

    def _new_legs(
        self, lease: Lease, upstream: UpstreamRequest, plan: RetryPlan, delivery: Delivery, request_id: str
    ) -> Legs:
        on_comment = None if delivery.keep_alive is None else delivery.keep_alive.write
        catalog = self._core.catalog
        return Legs(catalog, self._engines, self._callbacks, upstream, request_id, lease.prefill_done, on_comment)

    async def _make_attempts(self, upstream: UpstreamRequest, plan: RetryPlan, delivery: Delivery) -> None:
        context = delivery.context
        while True:
            if upstream.request.prompts is None and (problem := await self._core.tokenize(upstream.request)):
                self._notes.fell_back(context, problem.reason)
                log.debug("request %s is routed without token ids: %s", delivery.exchange.request_id, problem)
            if not plan.failures and (key := delivery.exchange.key) is not None:
                await self._admit(key, upstream, delivery)
            try:
                if await self._attempt(upstream, plan, delivery):
                    return
                # With no other rank to use, nothing would be gained by taking this one out.
                plan.suspects.clear()
                break
            except LegFailure as failure:
                context.record.attempts[-1].error = f"{failure.rank[0]} rank {failure.rank[1]}: {failure.detail}"
                self._metrics.instances.attempt_failed(failure.rank[0], failure.cause)
                if self._blame.note(failure):
                    plan.suspects.append(failure.rank)
                if (remaining := delivery.remaining_request()) is None:
                    return
                if not plan.allows_retry(failure, time.monotonic()):
                    break
                self._metrics.retries.labels(failure.cause).inc()
            upstream = remaining
            upstream.request.make_ids_unique()
            # It has waited its turn once, and its client may have half a reply.
            upstream.request.max_wait_seconds = None
        self._give_up(plan.failures, delivery, upstream.request.model)

    async def _admit(self, key: ClientKey, upstream: UpstreamRequest, delivery: Delivery) -> None:
        """Raises RoutingError if the request is over a limit of its team."""
        headers: dict[str, str] = {}
        if delivery.exchange.path in paths.CHARGED:
            delivery.admission = admission = await self._core.admit_work(key, upstream.request)
            headers = admission.headers if admission else headers
        if headers := headers | self._core.keys.rate_headers(key):
            delivery.exchange.added_headers = delivery.limit_headers = header_lines(headers)

    async def _attempt(self, upstream: UpstreamRequest, plan: RetryPlan, delivery: Delivery) -> bool:
        """Returns False if the only ranks left are not worth trying."""
        core, exchange, context = self._core, delivery.exchange, delivery.context
        context.enter("queued")
        try:
            async with core.route(upstream.request, plan.avoid) as lease:
                placement = lease.placement
                if plan.is_futile(placement):
                    return False
                number = self._notes.placed(lease, plan, delivery)
                delivery.usage.placed_at = time.monotonic()
                if number == 1:
                    self._divergences.placed(upstream.request, context.record)
                # An engine refuses an id that is still in flight, as that of the attempt before may be.
                request_id = exchange.request_id + (f"-{number}" if number > 1 else "")
                with self._new_legs(lease, upstream, plan, delivery, request_id) as legs:
                    reply = await legs.open(placement.rank, placement.decode_rank)
                    try:
                        await self._deliver(reply, legs, lease, upstream, plan, delivery)
                    except BaseException:
                        lease.outcome = Outcome(False, None, delivery.usage.new_output(delivery.continuation))
                        raise
        except RoutingError as error:
            # A busy fleet is news to the client. That no other rank is left says less than the failure before it.
            if not plan.failures or (error.code != "no_instance" and not delivery.has_begun):
                raise
            return False
        return True

    async def _deliver(
        self,
        reply: EngineResponse,
        legs: Legs,
        lease: Lease,
        upstream: UpstreamRequest,
        plan: RetryPlan,
        delivery: Delivery,
    ) -> None:
        request, context, is_continuation = upstream.request, delivery.context, delivery.continuation is not None
        if status := reply.error_status():
            if is_continuation:
                raise LegFailure(reply.rank, "busy", f"the engine refused the continuation with {status}")
            if status == 405 and (path := delivery.exchange.path) in paths.BESIDE_RESPONSES:
                # The engine has taken the path's last part for the id of a response.
                raise ApiError(404, "not_found", f"the engine of model {request.model!r} does not have {path}")
            if status == 404 and request.response_id is not None and lease.request.only_instance is None:
                raise LegFailure(reply.rank, "not_held", "the instance does not hold that response", reply)
            await reply.wait_complete()
            said = error_events.message(sse.json_object(reply.held()))
            if unable := self._core.refused(request, legs.instance(reply.rank), said):
                plan.unable += unable
                raise LegFailure(reply.rank, "unsupported", "the engine lacks something that the request needs", reply)
            delivery.pass_on(reply)
            return
        if request.streamed:
            lease.prefill_done()
        elapsed = context.enter("decode")
        if response_id := request.api.response_id(reply.held()):
            self._core.response_stored(response_id, reply.rank, delivery.exchange.key)
        if request.streamed and context.first_token_seconds is None:
            context.first_token_seconds = elapsed
        if plan.suspects and not is_continuation:
            # A rank that fails at once looks idle and draws traffic, so this does not wait for a long reply to end.
            self._blame.served(reply.rank, plan.suspects)
        served_by = ServedBy(legs.instance(lease.placement.rank), legs.instance(reply.rank))
        usage = await delivery.send(reply, served_by, self._engines.open_calls)
        delivery.usage.is_complete = not context.record.status
        self._blame.served(reply.rank, plan.suspects)
        self._engines.succeeded(reply.rank)
        cached = await legs.cached_tokens(reply.rank, usage)
        # The conductor holds this count against the one prompt whose hashes it was given.
        comparable = cached if request.batch_size is None else None
        prompt_tokens = None if is_continuation else delivery.usage.meter.counts().prompt or None
        lease.outcome = Outcome(True, comparable, delivery.usage.new_output(delivery.continuation), prompt_tokens)
        if not is_continuation:
            context.record.reported_cached_tokens = cached and max(cached - context.record.sliced_tokens, 0)

    def _give_up(self, failures: list[LegFailure], delivery: Delivery, model: str) -> None:
        last = failures[-1]
        if delivery.has_begun:
            self._metrics.continued.labels("failed").inc()
            raise ApiError(502, "stream_broken", f"the reply broke off and no other rank could go on: {last.detail}")
        if reply := next((each.reply for each in reversed(failures) if each.reply and each.reply.complete), None):
            delivery.pass_on(reply)
        elif all(each.cause in ("refused", "down") for each in failures):
            raise no_instance(model)
        elif last.cause == "no_socket":
            raise ApiError(503, "overloaded", last.detail, retry_after_seconds=1)
        elif last.cause == "timeout":
            raise ApiError(504, "engine_timeout", last.detail)
        else:
            raise ApiError(502, "engine_failed", last.detail)
