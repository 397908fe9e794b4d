"""A request that a gateway holds. The gateway has both connections: the client's and the engine's."""

import asyncio
from collections.abc import Callable, Sequence

from coordinator.ext_proc import messages
from coordinator.ext_proc.header_changes import HeaderChanges, HeaderPairs
from coordinator.ext_proc.messages import PIECE_BYTES, GatewayMessage, ProtocolError
from coordinator.ext_proc.stream import GatewayStream
from coordinator.proxy.forwarding.engine_response import EngineResponse
from coordinator.proxy.http.client import take_head
from coordinator.proxy.http.exchange import Exchange
from coordinator.proxy.http.sse import EventTooLarge

HEAD_SECONDS = 0.25
"""How long the headers of a whole reply wait for its body, which may change them. Some gateways send no body until
the headers have been answered."""


class _GatewaysConnection(asyncio.Transport):
    """Stands for the connection to the engine while a reply is coming over it."""

    def abort(self) -> None:
        """The gateway drops it when the client's reply ends."""


class GatewayExchange(Exchange):
    """Has the gateway send the request on, takes in the engine's reply, and tells it what to give the client."""

    def __init__(self, stream: GatewayStream, head: GatewayMessage) -> None:
        pseudo = dict(head.headers).get
        ordinary = [pair for pair in head.headers if not pair[0].startswith(b":")]
        super().__init__(pseudo(b":method", b""), pseudo(b":path", b""), ordinary)
        self.can_start = False
        self.subset = head.subset
        self.has_trailers = False
        self.on_served: Callable[[str], None] = lambda endpoint: None
        """Is told which endpoint has answered, if the gateway reports that."""
        self._stream = stream
        self._head = head
        self._reply: EngineResponse | None = None
        self._engine_headers: HeaderPairs = []
        self._engine_ended_with: messages.Phase | None = None
        self._sent_status: int | None = None
        """Set once the reply's headers have been answered, which can be before `start`."""
        self._head_timer: asyncio.TimerHandle | None = None
        self._wants_only_destination = False

    def announces_body(self) -> bool:
        return not self._head.is_last

    def send_on(self, endpoints: Sequence[str], headers: bytes, body: bytes, reply: EngineResponse) -> None:
        """`headers` replace the client's. What the engine answers goes into `reply`."""
        self._reply, reply.transport = reply, _GatewaysConnection()
        send = self._stream.send
        send(messages.request_head(HeaderChanges.between(self._head.headers, headers), endpoints))
        if self.announces_body():
            for start in range(0, max(len(body), 1), PIECE_BYTES):
                is_last = start + PIECE_BYTES >= len(body) and not self.has_trailers
                send(messages.body_piece("request_body", body[start : start + PIECE_BYTES], is_last))
        if self.has_trailers:
            send(messages.trailers("request_trailers"))
        if self._wants_only_destination:
            self._stream.close()

    def no_more_messages(self) -> None:
        """The gateway has closed its half of the call. It may still wait for the destination, unless it cancels."""
        if self.ended or self._engine_ended_with is not None:
            return
        if self._reply is None:
            self._wants_only_destination = True
        else:
            self._stream.close("the gateway gave the request up" if self._engine_headers else None)

    def receive(self, message: GatewayMessage) -> None:
        """Takes a part of the engine's reply. Raises ProtocolError."""
        if self.ended:
            return
        if (reply := self._reply) is None:
            # The gateway has given up by itself, as at a timeout, and this is its own reply to the client.
            self._stream.close()
            return
        if message.phase == "response_headers":
            self._receive_head(reply, message)
        elif not self._engine_headers:
            raise ProtocolError("the gateway's ext_proc filter must have response_header_mode: SEND")
        if message.is_last:
            self._engine_ended_with = message.phase
            self._stream.hold_reply()
        try:
            if message.body:
                reply.feed(message.body)
        except EventTooLarge as error:
            reply.fail("broken", str(error))
        if message.is_last:
            reply.finish()

    def _receive_head(self, reply: EngineResponse, head: GatewayMessage) -> None:
        status = dict(head.headers).get(b":status", b"")
        if not status.isdigit():
            raise ProtocolError("a reply's headers have no status")
        if head.served is not None:
            self.on_served(head.served)
        self._engine_headers, self.can_start = head.headers, not head.is_last
        take_head(reply, int(status), [pair for pair in head.headers if not pair[0].startswith(b":")])
        if head.is_last:
            return
        if reply.status == 200 and reply.is_event_stream and reply.on_comment is not None:
            # This starts the client's stream, as a keep-alive comment does.
            reply.on_comment(reply.headers, b"")
        else:
            loop = asyncio.get_running_loop()
            self._head_timer = loop.call_later(HEAD_SECONDS, self._send_head, reply.status, reply.headers)

    def _send_head(self, status: int, headers: bytes) -> None:
        if self._sent_status is None and not self.ended:
            self._sent_status = status
            lines = b":status: %d\r\n%b" % (status, self._reply_headers(headers))
            self._stream.send(messages.response_head(HeaderChanges.between(self._engine_headers, lines)))

    def detach(self) -> None:
        """For when the request has ended. These refer back to it, which would keep its body until a collection."""
        if self._head_timer is not None:
            self._head_timer.cancel()
        self.task = self._reply = self._head_timer = None
        self.on_served = lambda endpoint: None

    def respond(self, status: int, headers: bytes, body: bytes) -> None:
        if self._sent_status is not None and self._sent_status < 400 <= status:
            # Too late for the error's status, and its body must not pass for a reply.
            self.status = status
            self.abort()
        elif self._sent_status is not None or self._engine_ended_with in ("response_body", "response_trailers"):
            self.start(status, headers, is_event_stream=False)
            self.end(body)
        else:
            self.status, self.ended = status, True
            self._stream.send(messages.own_reply(status, HeaderChanges.between([], self._reply_headers(headers)), body))

    def start(self, status: int, headers: bytes, is_event_stream: bool) -> None:
        self.status, self.is_event_stream = status, is_event_stream
        self._send_head(status, headers)

    def write(self, data: bytes) -> None:
        self._stream.send_reply_body(data)

    def end(self, last: bytes = b"") -> None:
        self.ended = True
        if self._engine_ended_with != "response_headers":
            self._stream.send_reply_body(last)
            self._stream.end_reply(with_trailers=self._engine_ended_with == "response_trailers")

    def abort(self) -> None:
        self._stream.close("the engine's reply broke off")

    def gather(self) -> None:
        """The stream does this for every write."""

    def flush(self) -> None:
        """See `gather`."""
