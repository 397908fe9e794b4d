"""The HTTP/1.1 server of the inference port.

It is written on httptools directly, not on ASGI, so that a token costs one read and one write and wakes no task.
"""

import asyncio
import logging
import re
import socket
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, cast

import httptools

from coordinator.config.schema import Listen
from coordinator.proxy.errors import ApiError
from coordinator.proxy.http.connection_slots import ConnectionSlots
from coordinator.proxy.http.exchange import Exchange
from coordinator.proxy.http.http1_exchange import Http1Exchange
from coordinator.proxy.http.upload import Upload

log = logging.getLogger(__name__)

LINGER_SECONDS = 5.0
UPLOAD_BYTES_PER_SECOND = 256 << 10
"""An upload at least this fast never times out, however large it is."""
HELD_BODIES = 32
"""All bodies in memory together may be as large as this many of the largest, and at least MIN_HELD_BYTES."""
MIN_HELD_BYTES = 1 << 30
MAX_HEADERS = 256
MAX_CHUNKS = 1 << 18
SLICE_BYTES = 4096
"""The parser is fed this much at a time, apart from a body of known length, which costs it nothing to cross."""
STEPS_PER_TURN = 512
"""After this many slices and chunks, about a millisecond's work, a connection waits for its next turn."""
TURNS_PER_PASS = 4
"""How many such connections go on in each pass of the event loop."""

_NEVER = float("inf")
_NOTHING = memoryview(b"")
_head_end = re.compile(rb"\r\n\r\n").search


class HttpServer:
    """What the connections of one listening port share: limits, handlers and the bytes held in memory."""

    def __init__(
        self,
        limits: Listen,
        handle: Callable[[Exchange], Coroutine[Any, Any, None]],
        screen: Callable[[Exchange], object] = lambda exchange: None,
        on_refusal: Callable[[Exchange, ApiError], None] = lambda exchange, error: None,
    ) -> None:
        """`screen` sees a request before its body is read, and may raise ApiError."""
        self.limits = limits
        self.handle = handle
        self.screen = screen
        self.on_refusal = on_refusal
        self.connections: set[ClientConnection] = set()
        self.slots = ConnectionSlots()
        self.held_bytes = 0
        self.draining = False
        self._linger_seconds: float | None = None
        self._awaiting_turn: deque[ClientConnection] = deque()

    def protocol(self) -> "ClientConnection":
        return ClientConnection(self)

    def sweep(self, now: float) -> None:
        self.slots.read_file_limit()
        for connection in [each for each in self.connections if each.deadline < now or each.input_ended]:
            if connection.deadline < now:
                connection.time_out()
            else:
                connection.abort_if_gone()
        self._close_idle(now)

    def check_head(self, size: int) -> None:
        if size > (limit := self.limits.max_header_bytes):
            raise ApiError(431, "headers_too_large", f"the headers are over the limit of {limit} bytes")

    def check_body(self, size: int) -> None:
        if size > (limit := self.limits.max_body_bytes):
            raise ApiError(413, "body_too_large", f"the body is over the limit of {limit} bytes")

    def hold(self, piece_bytes: int, body_bytes: int) -> None:
        """Counts one more piece of a body in `held_bytes`, even if it then raises ApiError."""
        self.held_bytes += piece_bytes
        self.check_body(body_bytes)
        if self.held_bytes > max(HELD_BODIES * self.limits.max_body_bytes, MIN_HELD_BYTES):
            raise ApiError(503, "overloaded", "too many large requests are in progress", retry_after_seconds=1)

    def await_turn(self, connection: "ClientConnection") -> None:
        if not self._awaiting_turn:
            asyncio.get_running_loop().call_soon(self._give_turns)
        self._awaiting_turn.append(connection)

    def _give_turns(self) -> None:
        queue = self._awaiting_turn
        connections = [queue.popleft() for _ in range(min(len(queue), TURNS_PER_PASS))]
        if queue:
            asyncio.get_running_loop().call_soon(self._give_turns)
        for connection in connections:
            connection.take_turn()

    def end_keep_alive(self) -> None:
        """Every reply that has not begun tells its client that the connection closes after it."""
        self.draining = True
        for connection in self.connections:
            connection.end_keep_alive()

    def drain(self, linger_seconds: float) -> None:
        """Also closes connections once they have been idle this long. Until then a request may be on its way."""
        self.end_keep_alive()
        self._linger_seconds = linger_seconds
        self._close_idle(time.monotonic())

    def _close_idle(self, now: float) -> None:
        if self._linger_seconds is not None:
            for connection in list(self.connections):
                connection.close_if_idle_since(now - self._linger_seconds)


class ClientConnection(asyncio.Protocol):
    """Reads a client's requests within the limits, and has them answered one at a time."""

    def __init__(self, server: HttpServer) -> None:
        self._idle_since = time.monotonic()
        self.deadline = self._idle_since + server.limits.idle_timeout_seconds
        self.input_ended = False
        """The client will send no more, but may still be reading."""
        self._server = server
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._waiting: deque[Http1Exchange] = deque()
        self._active: Http1Exchange | None = None
        self._blocked = False
        self._reading = False
        self._incoming: Http1Exchange | None = None
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_bytes = self._body_bytes = self._content_length = self._chunks = 0
        self._bytes_without_progress = 0
        """Fed since a head or a request ended, or a body last grew: headers, trailers or chunk extensions."""
        self._body = Upload()
        self._unparsed = _NOTHING
        self._steps = 0
        self._awaits_turn = False
        self._refusal: ApiError | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)
        self._server.slots.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._server.slots.remove(self)
        self._parser = None
        self._drop_upload()
        while self._waiting:
            self._server.held_bytes -= len(self._waiting.pop().body)
        if self._active is not None:
            self._active.abandon()

    def pause_writing(self) -> None:
        self._set_blocked(True)

    def resume_writing(self) -> None:
        self._set_blocked(False)
        self._advance()

    def data_received(self, data: bytes) -> None:
        if self._parser is not None:
            self._unparsed = memoryview(bytes(self._unparsed) + data if self._unparsed else data)
            self._advance()

    def eof_received(self) -> bool:
        """A client that has left looks just like one that has closed only its sending half, until it is written to."""
        is_owed_a_reply = self._waiting or self._unparsed or (self._active is not None and not self._active.ended)
        if not is_owed_a_reply or not self._transport.can_write_eof():
            return False
        self.input_ended = True
        self.abort_if_gone()
        return True

    def abort_if_gone(self) -> None:
        """A closed socket answers any byte with a reset. One from afar is seen at the next sweep."""
        if self._transport.is_closing():
            return
        if self._active is not None:
            self._active.probe_client()
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.abort()

    def abort(self) -> None:
        self._transport.abort()

    def take_turn(self) -> None:
        self._awaits_turn, self._steps = False, 0
        self._advance()

    def _parse_some(self) -> None:
        """Stops at a request that has to wait for the one before, and when this turn's work is done."""
        while self._unparsed and self._parser is not None and not self._waiting and not self._awaits_turn:
            size = SLICE_BYTES + max(self._content_length - self._body_bytes, 0)
            if len(self._unparsed) > size and not self._reading and (end := _head_end(self._unparsed, 0, size)):
                # With its head fed apart, a body comes out of the parser in one piece.
                size = end.end()
            data, self._unparsed = self._unparsed[:size], self._unparsed[size:]
            self._steps += 1
            self._parse(self._parser, data)
            if self._steps >= STEPS_PER_TURN:
                self._awaits_turn = True
                self._server.await_turn(self)
        if not self._unparsed:
            self._unparsed = _NOTHING

    def _parse(self, parser: httptools.HttpRequestParser, data: memoryview) -> None:
        try:
            # The parser gathers an endless header or trailer by itself, without calling us.
            self._bytes_without_progress += len(data)
            parser.feed_data(data)
            self._server.check_head(self._bytes_without_progress)
        except httptools.HttpParserUpgrade as upgrade:
            if head := self._decline_upgrade(parser.get_method()):
                self._unparsed = memoryview(b"".join((head, data[upgrade.args[0] :], self._unparsed)))
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._refuse(cause if isinstance(cause, ApiError) else _bad_http(data, error))
        except ApiError as error:
            self._refuse(error)

    def on_message_begin(self) -> None:
        self._reading = True
        self._target = b""
        self._headers = []
        self._head_bytes = self._chunks = 0
        if self._active is None:
            self.deadline = time.monotonic() + self._server.limits.upload_timeout_seconds

    def on_url(self, url: bytes) -> None:
        self._target += url
        self._head_bytes += len(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + 4
        self._server.check_head(self._head_bytes)
        if self._incoming is None:
            self._headers.append((name.lower(), value.rstrip()))
            if len(self._headers) > MAX_HEADERS:
                raise ApiError(431, "headers_too_large", f"there are more than {MAX_HEADERS} headers")

    def on_headers_complete(self) -> None:
        parser = self._parser
        assert parser is not None
        self._server.check_head(self._head_bytes)
        self._bytes_without_progress = 0
        if parser.should_upgrade():
            return
        self._incoming = exchange = Http1Exchange(
            self._transport,
            parser.get_method(),
            self._target,
            self._headers,
            keep_alive=parser.should_keep_alive(),
            chunked=parser.get_http_version() == "1.1",
        )
        self._server.screen(exchange)
        self._content_length = int(exchange.header(b"content-length", b"0"))
        self._server.check_body(self._content_length)
        if not (slots := self._server.slots).mark_busy(self):
            message = f"{slots.busy_limit} requests are in progress, which is all that the limit on open files allows"
            raise ApiError(503, "overloaded", message, retry_after_seconds=1)
        if self._active is None and exchange.header(b"expect", b"").lower() == b"100-continue":
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_chunk_header(self) -> None:
        self._steps += 1
        self._chunks += 1
        if self._chunks > MAX_CHUNKS:
            raise ApiError(413, "body_too_large", f"the body comes in more than {MAX_CHUNKS} chunks")

    def on_body(self, piece: bytes) -> None:
        self._body.add(piece)
        self._bytes_without_progress = 0
        self._body_bytes += len(piece)
        self.deadline += len(piece) / UPLOAD_BYTES_PER_SECOND
        self._server.hold(len(piece), self._body_bytes)

    def on_message_complete(self) -> None:
        if (exchange := self._incoming) is None:
            return
        exchange.body = self._body.whole()
        exchange.received_at = time.monotonic()
        self._body = Upload()
        self._body_bytes = self._content_length = self._bytes_without_progress = 0
        self._incoming = None
        self._reading = False
        self._waiting.append(exchange)

    def time_out(self) -> None:
        if self._reading and self._parser is not None and not self._blocked:
            seconds = self._server.limits.upload_timeout_seconds
            self._refuse(ApiError(408, "upload_timeout", f"the request did not arrive within {seconds:g} seconds"))
            self._advance()
        else:
            self._transport.abort()

    def end_keep_alive(self) -> None:
        if self._active is not None and self._active.status is None:
            self._active.keep_alive = False

    def close_if_idle_since(self, moment: float) -> None:
        if self._active is None and not self._reading and self._idle_since <= moment:
            self._transport.close()

    def interrupt(self, error: ApiError) -> None:
        if self._active is not None:
            self._active.interrupt(error)

    def _decline_upgrade(self, method: bytes) -> bytes:
        """Java's client offers HTTP/2 on every request, and the parser stops before the body of such a one.

        Returns the head without the offer, for a new parser.
        """
        if method == b"CONNECT":
            self._refuse(ApiError(405, "method_not_allowed", "CONNECT is not supported"))
            return b""
        lines = b"".join(b"%b: %b\r\n" % header for header in self._headers if header[0] != b"upgrade")
        self._parser = httptools.HttpRequestParser(self)
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (method, self._target, lines)

    def _refuse(self, error: ApiError) -> None:
        self._parser = None
        self._refusal = error
        self._drop_upload()

    def _drop_upload(self) -> None:
        self._server.held_bytes -= self._body_bytes
        self._body_bytes = 0
        self._body = Upload()
        self._unparsed = _NOTHING

    def _advance(self) -> None:
        """Starts on whatever comes next. Replies go out in the order of their requests."""
        if self._transport.is_closing():
            return
        self._parse_some()
        if self._active is None:
            self._start_next()
        if self._waiting or self._unparsed or self._awaits_turn:
            self._transport.pause_reading()
        elif not self.input_ended:
            self._transport.resume_reading()
        elif self._active is None:
            self._transport.close()

    def _start_next(self) -> None:
        if self._blocked:
            self._server.slots.mark_idle(self)
        elif self._waiting:
            self._active = exchange = self._waiting.popleft()
            exchange.keep_alive &= not self._server.draining
            self.deadline = _NEVER
            self._server.slots.mark_busy(self)
            exchange.task = asyncio.create_task(self._server.handle(exchange))
            exchange.task.add_done_callback(self._finished)
            self._parse_some()
        elif (error := self._refusal) is not None:
            self._refusal = None
            exchange = self._incoming or Http1Exchange(self._transport, target=self._target[:200])
            exchange.keep_alive = False
            exchange.fail(error)
            self._server.slots.mark_idle(self)
            self._server.on_refusal(exchange, error)
            # Closing on unread data resets the connection, and the client would never see the reply.
            self.deadline = time.monotonic() + LINGER_SECONDS
            if self._transport.can_write_eof():
                self._transport.write_eof()

    def _finished(self, task: "asyncio.Task[None]") -> None:
        exchange, self._active = self._active, None
        assert exchange is not None
        exchange.task = None
        self._server.held_bytes -= len(exchange.body)
        if self._incoming is None:
            self._server.slots.mark_idle(self)
        limits, self._idle_since = self._server.limits, time.monotonic()
        self.deadline = self._idle_since + (
            limits.upload_timeout_seconds if self._reading else limits.idle_timeout_seconds
        )
        if task.cancelled():
            self._transport.close()
        elif (error := task.exception()) is not None:
            log.error("a request's handler failed", exc_info=error)
            self._transport.abort()
        elif exchange.keep_alive:
            self._advance()
        else:
            self._transport.close()

    def _set_blocked(self, blocked: bool) -> None:
        self._blocked = blocked
        if self._active is not None:
            self.deadline = time.monotonic() + self._server.limits.idle_timeout_seconds if blocked else _NEVER
            self._active.set_blocked(blocked)


def _bad_http(data: memoryview, error: Exception) -> ApiError:
    if bytes(data[:2]) == b"\x16\x03":
        return ApiError(400, "bad_http", "this port does not speak TLS; use http://, or set listen.tls")
    if bytes(data[:12]) == b"PRI * HTTP/2":
        return ApiError(400, "bad_http", "this port does not speak HTTP/2; use HTTP/1.1")
    return ApiError(400, "bad_http", f"bad HTTP: {error}")
