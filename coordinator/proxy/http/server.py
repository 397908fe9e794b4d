"""The HTTP/1.1 server of the inference port.

It is written on httptools directly, not on ASGI, so that a token costs one read and one write and wakes no task.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, cast

import httptools

from coordinator.config.schema import Listen
from coordinator.proxy.errors import ApiError
from coordinator.proxy.http.exchange import Exchange

log = logging.getLogger(__name__)

LINGER_SECONDS = 5.0
UPLOAD_BYTES_PER_SECOND = 256 << 10
"""An upload at least this fast never times out, however large it is."""
HELD_BODIES = 32
"""All bodies in memory together may be as large as this many of the largest, and at least MIN_HELD_BYTES."""
MIN_HELD_BYTES = 1 << 30

_NEVER = float("inf")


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
        self.held_bytes = 0
        self.draining = False

    def protocol(self) -> "ClientConnection":
        return ClientConnection(self)

    def sweep(self, now: float) -> None:
        for connection in [each for each in self.connections if each.deadline < now]:
            connection.time_out()

    def drain(self) -> None:
        """Each connection closes once its request has been answered."""
        self.draining = True
        for connection in list(self.connections):
            connection.close_when_idle()


class ClientConnection(asyncio.Protocol):
    """Reads a client's requests within the limits, and has them answered one at a time."""

    def __init__(self, server: HttpServer) -> None:
        self.deadline = time.monotonic() + server.limits.idle_timeout_seconds
        self._server = server
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._waiting: deque[Exchange] = deque()
        self._active: Exchange | None = None
        self._blocked = False
        self._reading = False
        self._incoming: Exchange | None = None
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_bytes = self._fed_head_bytes = self._body_bytes = 0
        self._pieces: list[bytes] = []
        self._refusal: ApiError | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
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
        while data and self._parser is not None:
            data = self._parse(self._parser, data)
        self._advance()

    def _parse(self, parser: httptools.HttpRequestParser, data: bytes) -> bytes:
        """Returns what is still to be parsed."""
        try:
            parser.feed_data(data)
            if self._reading and self._incoming is None and not self._waiting:
                # The parser gathers one endless header by itself, without calling us.
                # A read that also ended the request before is not counted: it may be mostly that one's body.
                self._fed_head_bytes += len(data)
                self._check_head(self._fed_head_bytes)
        except httptools.HttpParserUpgrade as upgrade:
            return self._decline_upgrade(parser.get_method()) + data[upgrade.args[0] :]
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._refuse(cause if isinstance(cause, ApiError) else ApiError(400, "bad_http", f"bad HTTP: {error}"))
        except ApiError as error:
            self._refuse(error)
        return b""

    def on_message_begin(self) -> None:
        self._reading = True
        self._target = b""
        self._headers = []
        self._head_bytes = self._fed_head_bytes = 0
        if self._active is None:
            self.deadline = time.monotonic() + self._server.limits.upload_timeout_seconds

    def on_url(self, url: bytes) -> None:
        self._target += url
        self._head_bytes += len(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + 4
        self._check_head(self._head_bytes)
        if self._incoming is None:
            self._headers.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        parser = self._parser
        assert parser is not None
        self._check_head(self._head_bytes)
        if parser.should_upgrade():
            return
        self._incoming = exchange = Exchange(
            self._transport,
            parser.get_method(),
            self._target,
            self._headers,
            keep_alive=parser.should_keep_alive(),
            chunked=parser.get_http_version() == "1.1",
        )
        self._server.screen(exchange)
        self._check_body(int(exchange.header(b"content-length", b"0")))
        if self._active is None and exchange.header(b"expect", b"").lower() == b"100-continue":
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, piece: bytes) -> None:
        server = self._server
        self._pieces.append(piece)
        self._body_bytes += len(piece)
        server.held_bytes += len(piece)
        self.deadline += len(piece) / UPLOAD_BYTES_PER_SECOND
        self._check_body(self._body_bytes)
        if server.held_bytes > max(HELD_BODIES * server.limits.max_body_bytes, MIN_HELD_BYTES):
            raise ApiError(503, "overloaded", "too many large requests are in progress", retry_after_seconds=1)

    def on_message_complete(self) -> None:
        if (exchange := self._incoming) is None:
            return
        exchange.body = b"".join(self._pieces)
        exchange.received_at = time.monotonic()
        self._pieces.clear()
        self._body_bytes = 0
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

    def close_when_idle(self) -> None:
        if self._active is not None:
            self._active.keep_alive = False
        elif not self._reading:
            self._transport.close()

    def interrupt(self, error: ApiError) -> None:
        if self._active is not None:
            self._active.interrupt(error)

    def _check_head(self, size: int) -> None:
        if size > (limit := self._server.limits.max_header_bytes):
            raise ApiError(431, "headers_too_large", f"the headers are over the limit of {limit} bytes")

    def _check_body(self, size: int) -> None:
        if size > (limit := self._server.limits.max_body_bytes):
            raise ApiError(413, "body_too_large", f"the body is over the limit of {limit} bytes")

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
        self._pieces.clear()

    def _advance(self) -> None:
        """Starts on whatever comes next. Replies go out in the order of their requests."""
        if self._transport.is_closing():
            return
        if self._active is not None or self._blocked:
            if self._waiting:
                self._transport.pause_reading()
        elif self._waiting:
            self._active = exchange = self._waiting.popleft()
            exchange.keep_alive &= not self._server.draining
            self.deadline = _NEVER
            self._transport.resume_reading()
            exchange.task = asyncio.create_task(self._server.handle(exchange))
            exchange.task.add_done_callback(self._finished)
        elif (error := self._refusal) is not None:
            self._refusal = None
            exchange = self._incoming or Exchange(self._transport, target=self._target[:200])
            exchange.keep_alive = False
            exchange.fail(error)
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
        limits = self._server.limits
        self.deadline = time.monotonic() + (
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
