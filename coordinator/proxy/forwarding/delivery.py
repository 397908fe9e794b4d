"""Gives the client its one reply, which after a break is pieced together from those of several attempts."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from coordinator.core.fleet import Instance
from coordinator.proxy.continuation.resume import StreamContinuation, WholeContinuation, obstacle
from coordinator.proxy.continuation.stream_writers import NotContinuable
from coordinator.proxy.errors import ApiError
from coordinator.proxy.forwarding.engine_response import EngineResponse, LegFailure
from coordinator.proxy.forwarding.relay import Relay
from coordinator.proxy.http import sse
from coordinator.proxy.job import Job
from coordinator.proxy.shared import Shared
from coordinator.routing.body import JsonBody
from coordinator.routing.prompts import Untokenized
from coordinator.telemetry.request_log import RequestContext
from coordinator.tokenizer.prompt import Prompt
from engine_adapters import reply_fields, request_fields


class Delivery:
    def __init__(self, shared: Shared, entry: RequestContext, job: Job) -> None:
        self.prompts: dict[str, Prompt] = {}
        """The client's prompt, by dialect."""
        self.continuation: StreamContinuation | WholeContinuation | None = None
        self._shared = shared
        self._entry = entry
        self._exchange = entry.exchange
        self._job = job
        self._max_model_len: int | None = None
        self._dead_end: str | None = None

    async def send(self, reply: EngineResponse, instance: Instance) -> bytes:
        """Returns the end of the engine's reply, where its usage is. Raises LegFailure."""
        continuation = self.continuation
        if continuation is None:
            if self._closes_as_aborted(reply, reply.held):
                raise LegFailure(reply.rank, "aborted", "the engine aborted the request", reply)
            if reply.is_event_stream or not reply.complete:
                return await self._relay(reply, instance)
            return self._send_whole(reply, instance)
        if reply.is_event_stream != isinstance(continuation, StreamContinuation):
            raise LegFailure(reply.rank, "busy", "the engine did not answer the continuation in the form asked for")
        if isinstance(continuation, StreamContinuation):
            relay = Relay(
                self._exchange, reply, len(self._shared.journal.open), keep=False, translate=continuation.translate
            )
            await relay.run(b"")
            tail = relay.tail()
        else:
            await reply.wait_complete()
            if continuation.absorb(sse.json_object(tail := reply.held())) is None:
                raise LegFailure(reply.rank, "busy", "the engine's reply to the continuation has no text")
            if reply_fields.is_recomputed("completions", tail):
                raise _given_back(reply)
        self._finish(continuation)
        return tail

    def pass_on(self, reply: EngineResponse) -> None:
        # An error that came as the first event of a 200 reply is logged and counted as that error.
        self._entry.record.status = reply.error_status()
        self._exchange.respond(reply.status, reply.headers + self._entry.routing_headers, reply.held())

    def remaining_job(self) -> Job | None:
        """What to send after a failure; None if the reply turned out to be complete, and has been ended.

        Raises ApiError if the client has part of a reply that cannot be continued.
        """
        if self._dead_end is not None:
            self._shared.metrics.continued.labels("unsafe").inc()
            raise ApiError(502, "stream_broken", self._dead_end)
        if self.continuation is None:
            return self._job
        fields = self.continuation.next_body(self._job.streamed, self._max_model_len)
        if fields is None:
            self._finish(self.continuation)
            return None
        return replace(self._job, route="completions", target=b"/v1/completions", body=JsonBody.of(fields), keys=())

    async def _relay(self, reply: EngineResponse, instance: Instance) -> bytes:
        relay = Relay(
            self._exchange, reply, len(self._shared.journal.open), keep=self._shared.config.retries.continue_streams
        )
        try:
            await relay.run(self._entry.routing_headers)
            if reply.is_event_stream and not relay.refusal_status:
                self._check_end(reply, relay)
        except LegFailure as failure:
            try:
                self._begin(StreamContinuation, relay.transcript(), instance)
            except NotContinuable as why:
                said = f" ({relay.error_message})" if relay.error_message else ""
                self._dead_end = f"the reply broke off: {failure.detail}{said}. It cannot be continued because {why}"
            raise
        self._entry.record.status = relay.refusal_status
        self._exchange.end()
        return relay.tail()

    def _check_end(self, reply: EngineResponse, relay: Relay) -> None:
        """Raises LegFailure for a stream that only looks complete."""
        job = self._job
        if self._closes_as_aborted(reply, relay.tail):
            raise LegFailure(reply.rank, "aborted", "the engine aborted the request")
        # A finish reason speaks for its own choice alone.
        several = job.route != "other" and request_fields.has_several_choices(job.route, job.body.fields)
        if several and not reply_fields.ends_stream(relay.tail()):
            raise LegFailure(reply.rank, "broken", "the engine's stream ended before its last event")

    def _closes_as_aborted(self, reply: EngineResponse, read: Callable[[], bytes]) -> bool:
        # A background response can be cancelled by its own client.
        if self._job.route not in ("messages", "responses") or self._job.body.fields.get("background"):
            return False
        if not reply.is_event_stream:
            return reply_fields.closes_as_aborted(sse.json_object(read()))
        events = filter(reply_fields.may_close_as_aborted, sse.each_event(read()))
        return any(reply_fields.closes_as_aborted(sse.payload(event)) for event in events)

    def _send_whole(self, reply: EngineResponse, instance: Instance) -> bytes:
        body = reply.held()
        if reply_fields.is_recomputed(self._job.route, body):
            # If it cannot be continued it simply starts again, since the client has seen nothing yet.
            with contextlib.suppress(NotContinuable):
                self._begin(WholeContinuation, body, instance)
            raise _given_back(reply)
        self.pass_on(reply)
        return body

    def _begin(
        self, kind: type[StreamContinuation | WholeContinuation], output: bytes | None, instance: Instance
    ) -> None:
        job, prompt = self._job, self.prompts.get(instance.dialect)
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

        def encode(text: str) -> list[int]:
            # JSON can carry half of a surrogate pair, which no tokenizer takes.
            return tokenizer.encode_continuation(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))

        self.continuation = kind(job.route, job.body.fields, prompt.token_ids(), encode, output)
        self._max_model_len = instance.max_model_len

    def _finish(self, continuation: StreamContinuation | WholeContinuation) -> None:
        if isinstance(continuation, StreamContinuation):
            self._shared.metrics.continued.labels("continued").inc()
            self._exchange.end(continuation.last_events())
        else:
            headers = b"content-type: application/json\r\n" + self._entry.routing_headers
            self._exchange.respond(200, headers, continuation.whole_reply())


def _given_back(reply: EngineResponse) -> LegFailure:
    return LegFailure(reply.rank, "recomputed", "the decode instance gave the request back")
