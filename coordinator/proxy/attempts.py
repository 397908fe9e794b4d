"""Takes one request through its attempts: place, call, relay; and after a failure, retry or continue."""

import logging
import time
from dataclasses import replace
from urllib.parse import quote

import msgspec

from coordinator.control import AttemptRecord
from coordinator.fleet.view import Instance
from coordinator.proxy import sse
from coordinator.proxy.body import JsonBody
from coordinator.proxy.continuation import Continuation, StreamContinuation, WholeContinuation, obstacle
from coordinator.proxy.errors import ApiError, no_instance
from coordinator.proxy.job import Job
from coordinator.proxy.journal import Entry
from coordinator.proxy.legs import Legs
from coordinator.proxy.metrics import Fallback
from coordinator.proxy.placer import Ticket
from coordinator.proxy.prompts import Untokenized
from coordinator.proxy.relay import Relay
from coordinator.proxy.reply import LegFailure, Reply
from coordinator.proxy.retries import RetryPlan
from coordinator.proxy.shared import Shared
from coordinator.proxy.wrappers import NotContinuable
from coordinator.scheduler.types import Demand, Outcome, Placement
from coordinator.tokenizer.prompt import Prompt
from engine_adapters import reply_fields

log = logging.getLogger(__name__)

_ROUTING = "x-kv-instance: %s\r\nx-kv-dp-rank: %d\r\nx-kv-predicted-cached-tokens: %d\r\nx-kv-reason: %s\r\n"


class Attempts:
    def __init__(self, shared: Shared, entry: Entry, job: Job) -> None:
        self.output_tokens: int | None = None
        self._shared = shared
        self._entry = entry
        self._exchange = entry.exchange
        self._asked = job
        self._job = job
        """What is sent next: the client's request, or the continuation of its reply."""
        self._plan = RetryPlan(shared.config.retries, shared.retry_budget)
        self._prompts: dict[str, Prompt] = {}
        self._continuation: Continuation | None = None
        self._max_model_len: int | None = None

    async def run(self) -> None:
        """Answers the client, or raises ApiError."""
        shared, plan = self._shared, self._plan
        shared.retry_budget.add(shared.config.retries.budget_share, self._exchange.received_at)
        self._prompts = await self._tokenize()
        while True:
            try:
                if await self._attempt():
                    return
                break
            except LegFailure as failure:
                self._note(failure)
                if not await self._prepare_rest():
                    return
                if not plan.allows_retry(failure, time.monotonic()):
                    break
                shared.metrics.retries.labels(failure.cause).inc()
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

    def _demand(self) -> Demand:
        demand = self._job.demand()
        if self._plan.failures:
            demand = msgspec.structs.replace(demand, avoid=self._plan.avoid)
        if (holder := self._shared.holder_of(self._job.response_id)) is not None:
            # The instance has the response, and the rank that made it has its blocks.
            siblings = [rank for rank in self._shared.catalog.pins if rank[0] == holder[0] and rank != holder]
            demand = msgspec.structs.replace(demand, only_instance=holder[0], avoid=demand.avoid or tuple(siblings))
        return demand

    async def _deliver(self, reply: Reply, legs: Legs, ticket: Ticket, instance: Instance) -> None:
        entry, job, continuation = self._entry, self._job, self._continuation
        if status := reply.error_status():
            if continuation is not None:
                raise LegFailure(reply.rank, "busy", f"the engine refused the continuation with {status}")
            if status == 404 and job.response_id is not None and ticket.demand.only_instance is None:
                raise LegFailure(reply.rank, "not_held", "the instance does not hold that response", reply)
            await reply.wait_complete()
            self._pass_on(reply)
            return
        if job.streamed:
            ticket.prefill_done()
        elapsed = entry.enter("decode")
        if job.route == "responses" and (response_id := reply_fields.response_id(reply.held())):
            self._shared.hold_response(response_id, reply.rank)
        if job.streamed and entry.first_token_seconds is None:
            entry.first_token_seconds = elapsed
        if reply.is_event_stream or not reply.complete:
            tail = await self._relay_stream(reply, instance)
        else:
            tail = self._send_whole(reply, instance)
        self._shared.engines.succeeded(reply.rank)
        cached = legs.cached_tokens(tail)
        # The conductor holds this count against the one prompt whose hashes it was given.
        comparable = cached if job.batch_size is None else None
        ticket.outcome = Outcome(True, comparable, reply_fields.output_tokens(tail))
        if continuation is None:
            entry.record.reported_cached_tokens, self.output_tokens = cached, ticket.outcome.output_tokens

    async def _relay_stream(self, reply: Reply, instance: Instance) -> bytes:
        continuation = self._continuation
        if isinstance(continuation, StreamContinuation):
            relay = Relay(self._exchange, reply, keep=False, translate=continuation.translate)
            await relay.run(b"")
            self._finish_continuation()
            return relay.tail()
        relay = Relay(self._exchange, reply, keep=self._shared.config.retries.continue_streams)
        try:
            await relay.run(self._entry.routing_headers)
        except LegFailure as failure:
            try:
                self._begin_continuation(StreamContinuation, relay.transcript(), instance)
            except NotContinuable as why:
                self._note(failure)
                self._shared.metrics.continued.labels("unsafe").inc()
                said = f" ({relay.error_message})" if relay.error_message else ""
                message = f"the reply broke off: {failure.detail}{said}. It cannot be continued because {why}"
                raise ApiError(502, "stream_broken", message) from None
            raise
        self._exchange.end()
        return relay.tail()

    def _send_whole(self, reply: Reply, instance: Instance) -> bytes:
        body, continuation = reply.held(), self._continuation
        if continuation is not None:
            continuation.absorb(sse.json_object(body))
        if reply_fields.is_recomputed(body):
            try:
                if continuation is None:
                    self._begin_continuation(WholeContinuation, body, instance)
            except NotContinuable:
                pass  # The client has seen nothing yet, so the request can simply start again.
            raise LegFailure(reply.rank, "recomputed", "the decode instance gave the request back")
        if continuation is None:
            self._pass_on(reply)
        else:
            self._finish_continuation()
        return body

    def _pass_on(self, reply: Reply) -> None:
        self._exchange.respond(reply.status, reply.headers + self._entry.routing_headers, reply.held())

    def _begin_continuation(
        self, kind: type[StreamContinuation | WholeContinuation], output: bytes | None, instance: Instance
    ) -> None:
        job, prompt = self._asked, self._prompts.get(instance.dialect)
        if why := obstacle(job.route, job.body.fields, instance):
            raise NotContinuable(why)
        if output is None:
            raise NotContinuable("its beginning was not kept")
        try:
            tokenizer = self._shared.prompts.tokenizer(job.model)
        except Untokenized:
            tokenizer = None
        if tokenizer is None or prompt is None or not prompt.complete or instance.token_source != "local":
            raise NotContinuable("its prompt's token ids are not known")
        self._continuation = kind(job.route, job.body.fields, prompt.token_ids(), tokenizer.encode_continuation, output)
        self._max_model_len = instance.max_model_len

    async def _prepare_rest(self) -> bool:
        """Returns False if the reply turned out to be complete, and has been ended."""
        if self._continuation is None:
            return True
        fields = self._continuation.next_body(self._asked.streamed, self._max_model_len)
        if fields is None:
            self._finish_continuation()
            return False
        body = JsonBody.of(fields)
        self._job = replace(self._asked, route="completions", target=b"/v1/completions", body=body, keys=())
        await self._tokenize()
        return True

    def _finish_continuation(self) -> None:
        continuation = self._continuation
        if isinstance(continuation, StreamContinuation):
            self._shared.metrics.continued.labels("continued").inc()
            self._exchange.end(continuation.last_events())
        elif isinstance(continuation, WholeContinuation):
            headers = b"content-type: application/json\r\n" + self._entry.routing_headers
            self._exchange.respond(200, headers, continuation.whole_reply())

    def _give_up(self) -> None:
        failures = self._plan.failures
        last = failures[-1]
        if self._exchange.status is not None:
            self._shared.metrics.continued.labels("failed").inc()
            raise ApiError(502, "stream_broken", f"the reply broke off and no other rank could go on: {last.detail}")
        if reply := next((each.reply for each in reversed(failures) if each.reply and each.reply.complete), None):
            self._pass_on(reply)
        elif all(each.cause in ("refused", "down") for each in failures):
            raise no_instance(self._asked.model)
        elif last.cause == "timeout":
            raise ApiError(504, "engine_timeout", last.detail)
        else:
            raise ApiError(502, "engine_failed", last.detail)

    def _record(self, placement: Placement, demand: Demand) -> int:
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
        if self._continuation is None:
            record.reason, record.miss_cause, record.candidates = reason, placement.miss_cause, placement.candidates
            record.prompt_tokens, record.predicted_cached_tokens = self._job.prompt_tokens, placement.cached_tokens
            if shared.config.listen.routing_headers:
                name = quote(instance, safe=":[]/@+=,")
                entry.routing_headers = (_ROUTING % (name, dp_rank, placement.cached_tokens, reason)).encode()
        return len(record.attempts)

    def _fall_back(self, reason: Fallback) -> None:
        if self._entry.fallback != reason:
            self._entry.fallback = reason
            self._shared.metrics.fallbacks.labels(reason).inc()

    def _note(self, failure: LegFailure) -> None:
        self._entry.record.attempts[-1].error = f"{failure.rank[0]} rank {failure.rank[1]}: {failure.detail}"
        self._shared.engines.failed(failure)
