"""Gives the client its one reply, which after a break is pieced together from those of several attempts."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from coordinator.core.fleet import Instance
from coordinator.proxy.continuation.eligibility import obstacle
from coordinator.proxy.continuation.resume import StreamContinuation, WholeContinuation, with_sampling_defaults
from coordinator.proxy.continuation.stream_writer import NotContinuable, Original
from coordinator.proxy.errors import ApiError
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
from coordinator.routing.prompts import Prompts, Untokenized
from coordinator.telemetry.metrics import FrontEndMetrics
from coordinator.telemetry.request_log import RequestContext
from engine_adapters.apis import COMPLETIONS, error_events


class ServedBy(NamedTuple):
    """The instances behind a reply. They are the same unless the request was split."""

    prefill: Instance
    decode: Instance


class Delivery:
    """What the client has been sent so far, and how to send it the rest."""

    def __init__(
        self,
        exchange: Exchange,
        context: RequestContext,
        upstream: UpstreamRequest,
        prompts: Prompts,
        metrics: FrontEndMetrics,
        continues_streams: bool,
    ) -> None:
        self.exchange = exchange
        self.context = context
        self.continuation: StreamContinuation | WholeContinuation | None = None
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
        self._continues_streams = continues_streams
        self._max_model_len: int | None = None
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
        if reply.is_event_stream != isinstance(continuation, StreamContinuation):
            raise LegFailure(reply.rank, "busy", "the engine did not answer the continuation in the form asked for")
        if isinstance(continuation, StreamContinuation):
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
        if self.continuation is None:
            return self._upstream
        fields = self.continuation.next_body(self._request.streamed, self._max_model_len)
        if fields is None:
            self._finish(self.continuation)
            return None
        rest = replace(self._request, route=COMPLETIONS.route, body=JsonBody.of(fields), prompts=None, keys=())
        return replace(self._upstream, request=rest, target=COMPLETIONS.path.encode())

    async def _relay(self, reply: EngineResponse, served_by: ServedBy, streams: int) -> bytes:
        relay = Relay(self.exchange, reply, streams, keep=self._continues_streams, sliced=self.sliced, usage=self.usage)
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
            self.exchange.end()
        except LegFailure as failure:
            try:
                self._begin(StreamContinuation, relay.transcript(), served_by)
            except NotContinuable as why:
                said = f" ({relay.error_message})" if relay.error_message else ""
                self._dead_end = f"the reply broke off: {failure.detail}{said}. It cannot be continued because {why}"
            raise
        finally:
            self.exchange.flush()
        self.context.record.status = relay.refusal_status
        return early_usage + relay.tail()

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
                self._begin(WholeContinuation, body, served_by)
            raise _given_back(reply)
        self.pass_on(reply)
        self.usage.meter.read_reply(body)
        return body

    def _begin(
        self, kind: type[StreamContinuation | WholeContinuation], output: bytes | None, served_by: ServedBy
    ) -> None:
        request, prompt = self._request, (self._request.prompts or {}).get(served_by.prefill.dialect)
        if why := obstacle(request.api, request.body.fields, served_by.decode):
            raise NotContinuable(why)
        if output is None:
            raise NotContinuable("its beginning was not kept")
        try:
            tokenizer = self._prompts.tokenizer(request.model)
        except Untokenized:
            tokenizer = None
        if tokenizer is None or prompt is None or not prompt.complete or served_by.prefill.token_source != "local":
            raise NotContinuable("its prompt's token ids are not known")

        def encode(text: str) -> list[int]:
            # JSON can carry half of a surrogate pair, which no tokenizer takes.
            return tokenizer.encode_continuation(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))

        body = with_sampling_defaults(request.route, request.body.fields, served_by.decode, tokenizer.generation_config)
        original = Original(request.api, body, prompt.token_ids(), encode, served_by.decode.profile)
        self.continuation = kind(original, output)
        self._max_model_len = served_by.decode.max_model_len

    def _finish(self, continuation: StreamContinuation | WholeContinuation) -> None:
        self.usage.is_complete = True
        if isinstance(continuation, StreamContinuation):
            self._metrics.continued.labels("continued").inc()
            self.exchange.end(continuation.last_events())
        else:
            headers = b"content-type: application/json\r\n"
            self.exchange.respond(200, headers, continuation.whole_reply())


def _given_back(reply: EngineResponse) -> LegFailure:
    return LegFailure(reply.rank, "recomputed", "the decode instance gave the request back")
