"""Gives the client its one reply, which after a break is pieced together from those of several attempts."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from coordinator.config.schema import Retries
from coordinator.proxy.continuation.begin import (
    AnyContinuation,
    ServedBy,
    continue_stream,
    continue_whole,
    may_continue,
)
from coordinator.proxy.continuation.eligibility import offers_tools
from coordinator.proxy.continuation.resume import WholeContinuation
from coordinator.proxy.continuation.stream_writer import NotContinuable
from coordinator.proxy.errors import ApiError
from coordinator.proxy.forwarding.call_hold import CallHold
from coordinator.proxy.forwarding.engine_response import EngineResponse, LegFailure
from coordinator.proxy.forwarding.keep_alive import KeepAlive
from coordinator.proxy.forwarding.relay import Relay
from coordinator.proxy.forwarding.request_usage import RequestUsage
from coordinator.proxy.forwarding.sliced_usage import SlicedUsage
from coordinator.proxy.http import sse
from coordinator.proxy.http.exchange import Exchange
from coordinator.proxy.upstream import UpstreamRequest
from coordinator.routing.body import JsonBody
from coordinator.routing.limits import Admission
from coordinator.routing.prompts import Prompts
from coordinator.telemetry.metrics import FrontEndMetrics
from coordinator.telemetry.request_log import RequestContext
from engine_adapters.apis import error_events


class Delivery:
    """What the client has been sent so far, and how to send it the rest."""

    def __init__(
        self,
        exchange: Exchange,
        context: RequestContext,
        upstream: UpstreamRequest,
        prompts: Prompts,
        metrics: FrontEndMetrics,
        retries: Retries,
    ) -> None:
        self.exchange = exchange
        self.context = context
        self.continuation: AnyContinuation | None = None
        self.has_begun = False
        """Whether the client has had any of an engine's reply, other than comments."""
        self.keep_alive = KeepAlive(exchange) if upstream.request.streamed else None
        self.sliced: SlicedUsage | None = None
        """For the attempt in progress."""
        self.usage = RequestUsage(upstream.request)
        self.admission: Admission | None = None
        self.limit_headers = b""
        self._upstream = upstream
        self._request = upstream.request
        self._prompts = prompts
        self._metrics = metrics
        self._retries = retries
        self._dead_end: str | None = None

    async def send(self, reply: EngineResponse, served_by: ServedBy, streams: int) -> bytes:
        """Returns the part of the engine's reply where its usage is. `streams` is how many are open.

        Raises LegFailure.
        """
        continuation = self.continuation
        if continuation is None:
            if self._closes_as_aborted(reply, reply.held):
                raise LegFailure(reply.rank, "aborted", "the engine aborted the request", reply)
            if not reply.is_event_stream and self.exchange.status is not None:
                await reply.wait_complete()
            if reply.is_event_stream or not reply.complete:
                return await self._relay(reply, served_by, streams)
            return self._send_whole(reply, served_by)
        if reply.is_event_stream == isinstance(continuation, WholeContinuation):
            raise LegFailure(reply.rank, "busy", "the engine did not answer the continuation in the form asked for")
        if not isinstance(continuation, WholeContinuation):
            relay = Relay(
                self.exchange, reply, streams, keep=False, translate=continuation.translate, sliced=self.sliced
            )
            await relay.run()
            tail = relay.tail()
        else:
            await reply.wait_complete()
            if continuation.absorb(sse.json_object(self._net_of_slices(tail := reply.held()))) is None:
                raise LegFailure(reply.rank, "busy", "the engine's reply to the continuation has no text")
            if reply.api.is_recomputed(tail):
                raise _given_back(reply)
        self._finish(continuation)
        return tail

    def pass_on(self, reply: EngineResponse) -> None:
        # An error that came as the first event of a 200 reply is logged and counted as that error.
        self.context.record.status = status = reply.error_status()
        exchange, body = self.exchange, self._net_of_slices(reply.held())
        if exchange.status is None:
            exchange.respond(reply.status, reply.headers, body)
        # A comment has already started the client's reply as a stream.
        elif reply.is_event_stream and reply.status == 200:
            exchange.end(body)
        elif status is None:
            exchange.end(sse.data_event(sse.json_object(body)) + sse.DONE)
        else:
            said = error_events.message(sse.json_object(body)) or f"the engine answered {status}"
            exchange.fail(ApiError(status, "engine_refused" if status < 500 else "engine_failed", said))

    def remaining_request(self) -> UpstreamRequest | None:
        """What to send after a failure; None if the reply turned out to be complete, and has been ended.

        Raises ApiError if the client has part of a reply that cannot be continued.
        """
        if self._dead_end is not None:
            self._metrics.continued.labels("unsafe").inc()
            raise ApiError(502, "stream_broken", self._dead_end)
        if (continuation := self.continuation) is None:
            return self._upstream
        try:
            fields = continuation.next_body()
        except NotContinuable as why:
            self._metrics.continued.labels("unsafe").inc()
            raise ApiError(502, "stream_broken", f"the reply broke off. It cannot be continued because {why}") from None
        if fields is None:
            self._finish(continuation)
            return None
        api = continuation.api
        edits = {key: value for key, value in self._request.edits.items() if key != "stream_options"}
        rest = replace(self._request, route=api.route, body=JsonBody.of(fields), edits=edits)
        if not api.is_chat:
            # A chat is placed by the original prompt, which its body may not spell out.
            rest.prompts, rest.keys = None, ()
        return replace(self._upstream, request=rest, target=api.path.encode(), edits_for=continuation.edits_for)

    async def _relay(self, reply: EngineResponse, served_by: ServedBy, streams: int) -> bytes:
        keep, hold = self._retries.continue_streams, self._new_hold(served_by)
        relay = Relay(self.exchange, reply, streams, keep, sliced=self.sliced, usage=self.usage, hold=hold)
        self.has_begun = True
        if self.keep_alive is not None:
            self.keep_alive.correct_headers()
        early_usage = reply.held() if reply.api.has_early_usage else b""
        # The head and the first events share a write, as does the end if it is already here.
        self.exchange.gather()
        try:
            await relay.run()
            if reply.is_event_stream and not relay.refusal_status:
                self._check_end(reply, relay)
            relay.release()
            self.exchange.end()
        except LegFailure as failure:
            if (transcript := relay.transcript()) == b"" and hold is not None and hold.held_bytes:
                self.has_begun = False
                self.usage.start_again()
                raise
            try:
                self.continuation = continue_stream(self._request, transcript, served_by, self._prompts)
            except NotContinuable as why:
                said = f" ({relay.error_message})" if relay.error_message else ""
                self._dead_end = f"the reply broke off: {failure.detail}{said}. It cannot be continued because {why}"
            raise
        finally:
            self.exchange.flush()
        self.context.record.status = relay.refusal_status
        return early_usage + relay.tail()

    def _new_hold(self, served_by: ServedBy) -> CallHold | None:
        request, seconds = self._request, self._retries.hold_tool_calls_seconds
        if not (offers_tools(request.body.fields) and request.api.call_hint and self._retries.continue_streams):
            return None
        return CallHold(request.api, seconds) if seconds and may_continue(request, served_by) else None

    def _net_of_slices(self, reply: bytes) -> bytes:
        return reply if self.sliced is None else self.sliced.in_reply(reply)

    def _check_end(self, reply: EngineResponse, relay: Relay) -> None:
        """Raises LegFailure for a stream that only looks complete."""
        request = self._request
        if self._closes_as_aborted(reply, relay.tail):
            raise LegFailure(reply.rank, "aborted", "the engine aborted the request")
        # A finish reason speaks for its own choice alone.
        if request.api.has_several_choices(request.body.fields) and not request.api.ends_stream(relay.tail()):
            raise LegFailure(reply.rank, "broken", "the engine's stream ended before its last event")

    def _closes_as_aborted(self, reply: EngineResponse, read: Callable[[], bytes]) -> bool:
        if (hint := reply.api.abort_hint(self._request.body.fields)) is None:
            return False
        if not reply.is_event_stream:
            return reply.api.closes_as_aborted(sse.json_object(read()))
        events = (event for event in sse.each_event(read()) if hint in event)
        return any(reply.api.closes_as_aborted(sse.payload(event)) for event in events)

    def _send_whole(self, reply: EngineResponse, served_by: ServedBy) -> bytes:
        body = reply.held()
        if reply.api.is_recomputed(body):
            # If it cannot be continued it simply starts again, since the client has seen nothing yet.
            with contextlib.suppress(NotContinuable):
                self.continuation = continue_whole(self._request, body, served_by, self._prompts)
            raise _given_back(reply)
        self.pass_on(reply)
        self.usage.meter.read_reply(body)
        return body

    def _finish(self, continuation: AnyContinuation) -> None:
        self.usage.is_complete = True
        if not isinstance(continuation, WholeContinuation):
            self._metrics.continued.labels("continued").inc()
            self.exchange.end(continuation.last_events())
        else:
            headers = b"content-type: application/json\r\n"
            self.exchange.respond(200, headers, continuation.whole_reply())


def _given_back(reply: EngineResponse) -> LegFailure:
    return LegFailure(reply.rank, "recomputed", "the decode instance gave the request back")
