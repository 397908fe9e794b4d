"""One client request and the writing of its reply."""

import asyncio
import re
import secrets
import time
from http import HTTPStatus
from typing import Protocol

from coordinator.config.schema import ClientKey
from coordinator.proxy.errors import ApiError

_STATUS_LINES = {int(status): f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_MAX_REQUEST_ID_BYTES = 128
_origin_of_target = re.compile(rb"^https?://[^/]*", re.IGNORECASE)

CORS_LINES = re.compile(rb"^access-control-.*\n", re.MULTILINE)
_START_OF_ANY_REPLY = b"HTTP/1.1 "


class Pausable(Protocol):
    """A source of bytes that can be held back."""

    moved: bool
    """Whether it has given any output lately."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class Exchange:
    """One request on a client's connection, and the means to answer it."""

    def __init__(
        self,
        transport: asyncio.Transport,
        method: bytes = b"",
        target: bytes = b"",
        headers: list[tuple[bytes, bytes]] | None = None,
        *,
        keep_alive: bool = False,
        chunked: bool = True,
    ) -> None:
        self.method = method
        self.target = target
        self.path = target.partition(b"?")[0].decode("latin-1")
        self.headers = headers or []
        """With lower-case names."""
        self.header = dict(self.headers).get
        self.body = b""
        self.key: ClientKey | None = None
        self.keep_alive = keep_alive
        self.received_at = time.monotonic()
        self.request_id = _request_id(self.header(b"x-request-id", b""))
        self.added_headers = b""
        """Header lines for whatever reply is given."""
        self.cors_headers = b""
        """These too; they replace an engine's."""
        self.status: int | None = None
        """Set once the reply has begun."""
        self.ended = False
        """Set once all of it has been written."""
        self.is_event_stream = False
        self.source: Pausable | None = None
        """What to hold back while the client is not reading."""
        self.blocked = False
        self.task: asyncio.Task[None] | None = None
        self.interruption: ApiError | None = None
        self._transport = transport
        self._chunked = chunked
        self._probes_sent = 0
        self._gathered: list[bytes] | None = None

    def normalize_target(self) -> None:
        """Takes a whole URL, as sent to a proxy, and the slashes that joining a base URL to a path leaves over."""
        path, mark, query = self.target.partition(b"?")
        if path != b"*":
            path = b"/" + b"/".join(filter(None, _origin_of_target.sub(b"", path).split(b"/")))
            self.target, self.path = path + mark + query, path.decode("latin-1")

    def announces_body(self) -> bool:
        return self.header(b"content-length", b"0") != b"0" or self.header(b"transfer-encoding") is not None

    def respond(self, status: int, headers: bytes, body: bytes) -> None:
        head = self._head(status, b"%bcontent-length: %d\r\n" % (headers, len(body)))
        self.ended = True
        self._send(head if self.method == b"HEAD" else head + body)

    def start(self, status: int, headers: bytes, is_event_stream: bool) -> None:
        """Begins a reply of unknown length."""
        self.is_event_stream = is_event_stream
        if self._chunked:
            headers += b"transfer-encoding: chunked\r\n"
        else:
            self.keep_alive = False
        self._send(self._head(status, headers))

    def write(self, data: bytes) -> None:
        self._send(self._framed(data))

    def gather(self) -> None:
        """Until `flush`, what is written is kept, to go out in one system call. Nothing may be awaited in between."""
        self._gathered = []

    def flush(self) -> None:
        gathered, self._gathered = self._gathered, None
        if gathered:
            self._send(b"".join(gathered))

    def chunk_transport(self) -> asyncio.Transport | None:
        """For one who has whole chunks to write; None if the client takes none."""
        return self._transport if self._chunked else None

    def end(self, last: bytes = b"") -> None:
        self.ended = True
        self._send(self._framed(last) + (b"0\r\n\r\n" if self._chunked else b""))

    def fail(self, error: ApiError) -> None:
        """Tells the client in the best way that is still possible."""
        if self.status is None:
            self.respond(error.status, error.headers(), error.body(self.path))
        elif self.is_event_stream:
            self.end(error.last_events(self.path))
        else:
            self._transport.abort()

    def interrupt(self, error: ApiError) -> None:
        """Stops the work on this request from outside, and gives the client `error`."""
        self.interruption = error
        self.abandon()

    def abandon(self) -> None:
        """A request that has had its whole reply is left to finish its logging."""
        if self.task is not None and not self.ended:
            self.task.cancel()

    def probe_client(self) -> None:
        """Writes something that changes nothing: the reply's next byte, or a comment between events."""
        if self.ended or self._probes_sent == len(_START_OF_ANY_REPLY):
            return
        if self.status is None:
            self._send(_START_OF_ANY_REPLY[self._probes_sent : self._probes_sent + 1])
        elif self.is_event_stream and not self._probes_sent:
            self.write(b":\n\n")
        self._probes_sent += 1

    def set_blocked(self, blocked: bool) -> None:
        self.blocked = blocked
        if self.source is not None:
            (self.source.pause if blocked else self.source.resume)()

    def _head(self, status: int, headers: bytes) -> bytes:
        self.status = status
        if self.cors_headers:
            headers = CORS_LINES.sub(b"", headers) + self.cors_headers
        line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        connection = b"connection: close\r\n" if not self.keep_alive else b""
        if self.keep_alive and not self._chunked:
            connection = b"connection: keep-alive\r\n"
        return b"%b%b%bx-request-id: %b\r\n%b\r\n" % (
            line[self._probes_sent :],
            headers,
            self.added_headers,
            self.request_id.encode(),
            connection,
        )

    def _framed(self, data: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(data), data) if data and self._chunked else data

    def _send(self, data: bytes) -> None:
        if self._gathered is not None:
            self._gathered.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)


def _request_id(given: bytes) -> str:
    if 0 < len(given) <= _MAX_REQUEST_ID_BYTES and given.isascii() and (text := given.decode()).isprintable():
        return text
    return secrets.token_hex(16)
