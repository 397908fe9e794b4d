"""Takes one request through its attempts: place, call, relay; and after a failure, retry or continue."""

import logging
import time
from collections.abc import Iterable

from coordinator.config.schema import Config
from coordinator.core.errors import RoutingError, no_instance
from coordinator.core.fleet import Instance
from coordinator.core.placement import Outcome
from coordinator.core.records import AttemptRecord, Fallback
from coordinator.proxy.errors import ApiError
from coordinator.proxy.forwarding.callbacks import Callbacks
from coordinator.proxy.forwarding.delivery import Delivery, ServedBy
from coordinator.proxy.forwarding.engine_response import EngineResponse, LegFailure
from coordinator.proxy.forwarding.engines import Engines
from coordinator.proxy.forwarding.legs import Legs
from coordinator.proxy.forwarding.retries import RetryPlan, new_budget
from coordinator.proxy.forwarding.routing_headers import RoutingHeaders
from coordinator.proxy.http.exchange import Exchange
from coordinator.proxy.upstream import UpstreamRequest
from coordinator.routing.conductor_client import Lease
from coordinator.routing.router import RoutingCore
from coordinator.telemetry.metrics import FrontEndMetrics
from coordinator.telemetry.request_log import RequestContext

log = logging.getLogger(__name__)


class Forwarder:
    """Has each request answered by an engine, in as many attempts as its retry plan allows."""

    def __init__(self, core: RoutingCore, engines: Engines, callbacks: Callbacks, metrics: FrontEndMetrics) -> None:
        self._core = core
        self._engines = engines
        self._callbacks = callbacks
        self._metrics = metrics
        self._budget = new_budget()
        self.configure(Config(), ())

    def configure(self, config: Config, instances: Iterable[Instance]) -> None:
        self._retries = config.retries
        self._headers = RoutingHeaders(config, instances)

    async def forward(self, exchange: Exchange, context: RequestContext, upstream: UpstreamRequest) -> None:
        """Answers the client, or raises ApiError or RoutingError."""
        self._budget.add(self._retries.budget_share, exchange.received_at)
        plan = RetryPlan(self._retries, self._budget)
        delivery = Delivery(
            exchange, context, upstream, self._core.prompts, self._metrics, self._retries.continue_streams
        )
        while True:
            if upstream.request.prompts is None and (problem := await self._core.tokenize(upstream.request)):
                self._fall_back(context, problem.reason)
                log.debug("request %s is routed by load: %s", exchange.request_id, problem)
            try:
                if await self._attempt(upstream, plan, delivery):
                    return
                break
            except LegFailure as failure:
                context.record.attempts[-1].error = f"{failure.rank[0]} rank {failure.rank[1]}: {failure.detail}"
                self._engines.failed(failure)
                if (remaining := delivery.remaining_request()) is None:
                    return
                if not plan.allows_retry(failure, time.monotonic()):
                    break
                self._metrics.retries.labels(failure.cause).inc()
            upstream = remaining
            upstream.request.make_ids_unique()
        self._give_up(plan.failures, delivery, upstream.request.model)

    async def _attempt(self, upstream: UpstreamRequest, plan: RetryPlan, delivery: Delivery) -> bool:
        """Returns False if the only ranks left are not worth trying."""
        core, exchange, context = self._core, delivery.exchange, delivery.context
        context.enter("queued")
        try:
            async with core.route(upstream.request, plan.avoid) as lease:
                placement = lease.placement
                if plan.is_futile(placement):
                    return False
                number = self._note_placement(lease, delivery)
                # An engine refuses an id that is still in flight, as that of the attempt before may be.
                request_id = exchange.request_id + (f"-{number}" if number > 1 else "")
                with Legs(
                    core.catalog, self._engines, self._callbacks, upstream, request_id, lease.prefill_done
                ) as legs:
                    reply = await legs.open(placement.rank, placement.decode_rank)
                    await self._deliver(reply, legs, lease, upstream, delivery)
        except RoutingError as error:
            # A busy fleet is news to the client. That no other rank is left says less than the failure before it.
            if not plan.failures or (error.code != "no_instance" and exchange.status is None):
                raise
            return False
        return True

    async def _deliver(
        self, reply: EngineResponse, legs: Legs, lease: Lease, upstream: UpstreamRequest, delivery: Delivery
    ) -> None:
        request, context, is_continuation = upstream.request, delivery.context, delivery.continuation is not None
        if status := reply.error_status():
            if is_continuation:
                raise LegFailure(reply.rank, "busy", f"the engine refused the continuation with {status}")
            if status == 404 and request.response_id is not None and lease.request.only_instance is None:
                raise LegFailure(reply.rank, "not_held", "the instance does not hold that response", reply)
            await reply.wait_complete()
            delivery.pass_on(reply)
            return
        if request.streamed:
            lease.prefill_done()
        elapsed = context.enter("decode")
        if response_id := request.api.response_id(reply.held()):
            self._core.response_stored(response_id, reply.rank, delivery.exchange.key)
        if request.streamed and context.first_token_seconds is None:
            context.first_token_seconds = elapsed
        served_by = ServedBy(legs.instance(lease.placement.rank), legs.instance(reply.rank))
        usage = await delivery.send(reply, served_by, self._engines.open_calls)
        self._engines.succeeded(reply.rank)
        cached = await legs.cached_tokens(reply.rank, usage)
        # The conductor holds this count against the one prompt whose hashes it was given.
        comparable = cached if request.batch_size is None else None
        lease.outcome = Outcome(True, comparable, request.api.output_tokens(usage))
        if not is_continuation:
            context.record.reported_cached_tokens, context.output_tokens = cached, lease.outcome.output_tokens

    def _give_up(self, failures: list[LegFailure], delivery: Delivery, model: str) -> None:
        last = failures[-1]
        if delivery.exchange.status is not None:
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

    def _note_placement(self, lease: Lease, delivery: Delivery) -> int:
        """Puts the placement in the metrics, the request's record and the reply's headers. Returns its number."""
        placement, request, context = lease.placement, lease.request, delivery.context
        record = context.record
        context.enter("prefill")
        (instance, dp_rank), decode = placement.rank, placement.decode_rank or (None, None)
        record.attempts.append(
            AttemptRecord(instance=instance, dp_rank=dp_rank, decode_instance=decode[0], decode_dp_rank=decode[1])
        )
        reason = self._core.catalog.reason_for(request, placement)
        series = self._metrics.of(request.model)
        series.placements[reason].inc()
        series.queued.observe(placement.queued_seconds)
        if placement.reason == "no_conductor":
            self._fall_back(context, "no_conductor")
        if delivery.continuation is None:
            record.reason, record.miss_cause, record.candidates = reason, placement.miss_cause, placement.candidates
            record.prompt_tokens, record.predicted_cached_tokens = request.prompt_tokens, placement.cached_tokens
            delivery.exchange.added_headers = self._headers.lines(placement.rank, placement.cached_tokens, reason)
        return len(record.attempts)

    def _fall_back(self, context: RequestContext, reason: Fallback) -> None:
        if context.fallback != reason:
            context.fallback = reason
            self._metrics.fallbacks.labels(reason).inc()
