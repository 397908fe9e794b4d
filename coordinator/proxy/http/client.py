"""Keep-alive connections to one instance."""

import asyncio
import errno
import socket
import time
from collections.abc import Callable
from typing import cast
from urllib.parse import urlsplit

import httptools

from coordinator.core.fleet import EngineAccess, RankId
from coordinator.proxy.forwarding.engine_response import EngineResponse, LegFailure
from coordinator.proxy.http.sse import EventTooLarge
from engine_adapters.tls import client_context

IDLE_SECONDS = 4.0
"""The engines' servers drop a connection that has been idle for five."""
MAX_HEAD_BYTES = 256 << 10
COPIED_BODY_BYTES = 16 << 10
"""Up to this size, joining a body to its head is cheaper than writing the two."""
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

Request = tuple[bytes, ...]

HOP_HEADERS = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization te trailer transfer-encoding upgrade "
    b"content-length x-request-id request-id".split()
)


class ConnectionPool:
    """The address of one instance, and the idle connections to it."""

    def __init__(self, url: str, access: EngineAccess) -> None:
        self.url = url
        self.access = access
        address = urlsplit(url)
        self._secure = address.scheme == "https"
        self.host = address.hostname or ""
        self._port = address.port or (443 if self._secure else 80)
        self._prefix = address.path.rstrip("/").encode()
        self.key_header = b"" if access.api_key is None else b"authorization: Bearer %b\r\n" % access.api_key.encode()
        self._headers = b"host: %b\r\n%b" % (address.netloc.encode(), self.key_header)
        self.idle: dict[EngineConnection, float] = {}
        """When each became idle, oldest first."""
        self.closed = False

    def request(self, method: bytes, target: bytes, headers: bytes, body: bytes) -> Request:
        parts = (method, self._prefix, target, self._headers, headers, len(body))
        head = b"%b %b%b HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n" % parts
        return (head + body,) if len(body) <= COPIED_BODY_BYTES else (head, body)

    def take_idle(self) -> "EngineConnection | None":
        while self.idle:
            connection, _ = self.idle.popitem()
            if not connection.transport.is_closing():
                return connection
        return None

    async def connect(self, rank: RankId, timeout_seconds: float) -> "EngineConnection":
        try:
            tls = client_context(self.access.ca_file) if self._secure else None
            async with asyncio.timeout(timeout_seconds):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: EngineConnection(self), self.host, self._port, ssl=tls
                )
        except OSError as error:
            if shortage := _own_shortage(error):
                raise LegFailure(rank, "no_socket", f"the coordinator cannot open a socket: {shortage}") from None
            raise LegFailure(rank, "refused", f"cannot connect: {str(error) or 'timed out'}") from None
        return connection

    def close_idle(self, now: float) -> None:
        for connection, since in list(self.idle.items()):
            if now - since < IDLE_SECONDS:
                break
            del self.idle[connection]
            connection.transport.close()

    def close(self) -> None:
        self.closed = True
        self.close_idle(float("inf"))


class EngineConnection(asyncio.Protocol):
    """A connection to an instance, which carries one request and its reply at a time."""

    def __init__(self, pool: ConnectionPool) -> None:
        self.answered = False
        """Whether any byte of the current reply has come."""
        self._pool = pool
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._reply: EngineResponse | None = None
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_bytes = 0
        self._has_length = False
        self._complete = False
        self._keep_alive = False
        self._shortcut: Callable[[bytes], bool] | None = None
        """The reply's, while the parser stands between two chunks and no event is half read."""

    def send(self, request: Request, reply: EngineResponse) -> None:
        self.answered = self._complete = False
        self._head_bytes = 0
        self._reply = reply
        reply.transport = self.transport
        if self.transport.is_closing():
            reply.fail("broken", "the engine closed the connection")
        else:
            self.transport.writelines(request)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if (shortcut := self._shortcut) is not None and shortcut(data):
            return
        self._shortcut = None
        reply, parser, pieces = self._reply, self._parser, self._pieces
        if reply is None or parser is None:
            self.transport.abort()
            return
        try:
            parser.feed_data(data)
            if pieces:
                body = pieces[0] if len(pieces) == 1 else b"".join(pieces)
                pieces.clear()
                reply.feed(body)
                # A line end that follows the body's last bytes, and is not among them, has closed a chunk.
                if data.endswith(b"\n\n\r\n") and body.endswith(b"\n\n") and not self._complete:
                    self._shortcut = reply.shortcut
            elif not reply.status:
                self.answered = True
                self._head_bytes += len(data)
                if self._head_bytes > MAX_HEAD_BYTES:
                    reply.fail("broken", "the reply's headers are too large")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade, EventTooLarge) as error:
            self.answered = True
            reply.fail("broken", f"the reply is not valid HTTP: {error}")
        if self._complete:
            self._reply = None
            # An engine can answer before it has read the whole request; the rest would corrupt the next one.
            reusable = (
                self._keep_alive and not self.transport.is_closing() and not self.transport.get_write_buffer_size()
            )
            if reusable and not self._pool.closed:
                self.transport.resume_reading()
                self._pool.idle[self] = time.monotonic()
            else:
                self.transport.close()
            reply.finish()

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.idle.pop(self, None)
        self._parser = self._shortcut = None
        reply, self._reply = self._reply, None
        if reply is None:
            return
        if reply.status and not self._has_length and exc is None:
            reply.finish(by_close=True)
        else:
            reply.fail("broken", "the engine closed the connection")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None and self._reply is not None
        headers, self._headers = self._headers, []
        status = self._parser.get_status_code()
        self.answered = True
        if status < 200:
            return
        by_name = take_head(self._reply, status, headers)
        self._has_length = b"content-length" in by_name or b"transfer-encoding" in by_name
        self._keep_alive = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._headers.clear()
        self._complete = self._reply is not None and self._reply.status != 0


def take_head(reply: EngineResponse, status: int, headers: list[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Gives the reply its status, and the headers that its client may see. Returns all the headers by name."""
    by_name = dict(headers)
    reply.status = status
    reply.is_event_stream = by_name.get(b"content-type", b"").lower().startswith(b"text/event-stream")
    reply.headers = b"".join(
        [b"%b: %b\r\n" % pair for pair in headers if pair[0] not in HOP_HEADERS and pair[0][:5] != b"x-kv-"]
    )
    return by_name


def _own_shortage(error: OSError) -> str | None:
    """Why a failure to connect is this machine's fault. The error of a name's look-up does not say, so we try."""
    if error.errno not in _SHORTAGES:
        try:
            socket.socket().close()
        except OSError as own:
            error = own
    return error.strerror if error.errno in _SHORTAGES else None
