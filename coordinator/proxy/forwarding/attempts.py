"""Takes one request through its attempts: place, call, relay; and after a failure, retry or continue."""

import logging
import time
from functools import lru_cache, partial
from urllib.parse import quote

import msgspec

from coordinator.core.fleet import Instance
from coordinator.core.placement import Outcome, Placement, PlacementRequest
from coordinator.core.records import AttemptRecord
from coordinator.proxy.errors import ApiError, no_instance
from coordinator.proxy.forwarding.delivery import Delivery
from coordinator.proxy.forwarding.engine_response import EngineResponse, LegFailure
from coordinator.proxy.forwarding.legs import Legs
from coordinator.proxy.forwarding.retries import RetryPlan
from coordinator.proxy.job import Job
from coordinator.proxy.shared import Shared
from coordinator.routing.conductor_client import Lease
from coordinator.routing.tenants import tenant_of
from coordinator.telemetry.metrics import Fallback
from coordinator.telemetry.request_log import RequestContext
from coordinator.tokenizer.prompt import Prompt
from engine_adapters import reply_fields

log = logging.getLogger(__name__)

_ROUTING = "x-kv-instance: %s\r\nx-kv-dp-rank: %d\r\n%s"
_HIT = "x-kv-predicted-cached-tokens: %d\r\nx-kv-reason: %s\r\n"
_in_header = lru_cache(4096)(partial(quote, safe=":[]/@+=,"))


class Attempts:
    def __init__(self, shared: Shared, entry: RequestContext, job: Job) -> None:
        self.output_tokens: int | None = None
        self._shared = shared
        self._entry = entry
        self._exchange = entry.exchange
        self._job = job
        """What is sent next: the client's request, or the continuation of its reply."""
        self._plan = RetryPlan(shared.config.retries, shared.retry_budget)
        self._delivery = Delivery(shared, entry, job)

    async def run(self) -> None:
        """Answers the client, or raises ApiError."""
        shared, plan = self._shared, self._plan
        shared.retry_budget.add(shared.config.retries.budget_share, self._exchange.received_at)
        self._delivery.prompts = await self._tokenize()
        while True:
            try:
                if await self._attempt():
                    return
                break
            except LegFailure as failure:
                self._note(failure)
                if (job := self._delivery.remaining_job()) is None:
                    return
                if not plan.allows_retry(failure, time.monotonic()):
                    break
                shared.metrics.retries.labels(failure.cause).inc()
            job.make_ids_unique()
            if job is not self._job:
                self._job = job
                await self._tokenize()
        self._give_up()

    async def _tokenize(self) -> dict[str, Prompt]:
        job, shared = self._job, self._shared
        if job.route == "other" or job.response_id is not None:
            return {}
        prompts, problem = await shared.prompts.add_keys(job, shared.layouts(job.model))
        if problem is not None:
            self._fall_back(problem.reason)
            log.debug("request %s is routed by load: %s", self._exchange.request_id, problem)
        return prompts

    async def _attempt(self) -> bool:
        """Returns False if the only ranks left are not worth trying."""
        shared, entry = self._shared, self._entry
        entry.enter("queued")
        with shared.placer.ticket(self._demand()) as ticket:
            try:
                placement = await shared.placer.place(ticket)
            except ApiError:
                if self._plan.failures:
                    return False
                shared.catalog.check_route(self._job.model, self._job.route)
                raise
            if self._plan.is_futile(placement):
                return False
            number = self._record(placement, ticket.demand)
            # An engine refuses an id that is still in flight, as that of the attempt before may be.
            request_id = self._exchange.request_id + (f"-{number}" if number > 1 else "")
            with Legs(shared, self._job, request_id, ticket.prefill_done) as legs:
                instance = shared.catalog.instances[placement.rank[0]]
                reply = await legs.open(placement.rank, placement.decode_rank)
                await self._deliver(reply, legs, ticket, instance)
        return True

    def _demand(self) -> PlacementRequest:
        demand = self._job.demand()
        if self._plan.failures:
            demand = msgspec.structs.replace(demand, avoid=self._plan.avoid)
        if (holder := self._shared.holder_of(self._job.response_id)) is not None:
            # The instance has the response, and the rank that made it has its blocks.
            siblings = [rank for rank in self._shared.catalog.pins if rank[0] == holder[0] and rank != holder]
            demand = msgspec.structs.replace(demand, only_instance=holder[0], avoid=demand.avoid or tuple(siblings))
        return demand

    async def _deliver(self, reply: EngineResponse, legs: Legs, ticket: Lease, instance: Instance) -> None:
        entry, job, continuation = self._entry, self._job, self._delivery.continuation
        if status := reply.error_status():
            if continuation is not None:
                raise LegFailure(reply.rank, "busy", f"the engine refused the continuation with {status}")
            if status == 404 and job.response_id is not None and ticket.demand.only_instance is None:
                raise LegFailure(reply.rank, "not_held", "the instance does not hold that response", reply)
            await reply.wait_complete()
            self._delivery.pass_on(reply)
            return
        if job.streamed:
            ticket.prefill_done()
        elapsed = entry.enter("decode")
        if job.route == "responses" and (response_id := reply_fields.response_id(reply.held())):
            self._shared.hold_response(response_id, reply.rank, tenant_of(self._exchange.key))
        if job.streamed and entry.first_token_seconds is None:
            entry.first_token_seconds = elapsed
        tail = await self._delivery.send(reply, instance)
        self._shared.engines.succeeded(reply.rank)
        cached = await legs.cached_tokens(tail)
        # The conductor holds this count against the one prompt whose hashes it was given.
        comparable = cached if job.batch_size is None else None
        ticket.outcome = Outcome(True, comparable, reply_fields.output_tokens(tail))
        if continuation is None:
            entry.record.reported_cached_tokens, self.output_tokens = cached, ticket.outcome.output_tokens

    def _give_up(self) -> None:
        failures = self._plan.failures
        last = failures[-1]
        if self._exchange.status is not None:
            self._shared.metrics.continued.labels("failed").inc()
            raise ApiError(502, "stream_broken", f"the reply broke off and no other rank could go on: {last.detail}")
        if reply := next((each.reply for each in reversed(failures) if each.reply and each.reply.complete), None):
            self._delivery.pass_on(reply)
        elif all(each.cause in ("refused", "down") for each in failures):
            raise no_instance(self._job.model)
        elif last.cause == "timeout":
            raise ApiError(504, "engine_timeout", last.detail)
        else:
            raise ApiError(502, "engine_failed", last.detail)

    def _record(self, placement: Placement, demand: PlacementRequest) -> int:
        """Returns the attempt's number."""
        shared, entry, record = self._shared, self._entry, self._entry.record
        entry.enter("prefill")
        (instance, dp_rank), decode = placement.rank, placement.decode_rank or (None, None)
        record.attempts.append(
            AttemptRecord(instance=instance, dp_rank=dp_rank, decode_instance=decode[0], decode_dp_rank=decode[1])
        )
        reason = "previous_response" if demand.only_instance else placement.reason
        series = shared.metrics.of(self._job.model)
        series.placements[reason].inc()
        series.queued.observe(placement.queued_seconds)
        if placement.reason == "no_conductor":
            self._fall_back("no_conductor")
        if self._delivery.continuation is None:
            record.reason, record.miss_cause, record.candidates = reason, placement.miss_cause, placement.candidates
            record.prompt_tokens, record.predicted_cached_tokens = self._job.prompt_tokens, placement.cached_tokens
            if shared.config.listen.routing_headers:
                hit = "" if shared.hides_hits else _HIT % (placement.cached_tokens, reason)
                entry.routing_headers = (_ROUTING % (_in_header(instance), dp_rank, hit)).encode()
        return len(record.attempts)

    def _fall_back(self, reason: Fallback) -> None:
        if self._entry.fallback != reason:
            self._entry.fallback = reason
            self._shared.metrics.fallbacks.labels(reason).inc()

    def _note(self, failure: LegFailure) -> None:
        self._entry.record.attempts[-1].error = f"{failure.rank[0]} rank {failure.rank[1]}: {failure.detail}"
        self._shared.engines.failed(failure)
