"""Writes the reply to one request on a client's HTTP/1 connection."""

import asyncio
from http import HTTPStatus

from coordinator.proxy.http.exchange import Exchange

_STATUS_LINES = {int(status): f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_START_OF_ANY_REPLY = b"HTTP/1.1 "


class Http1Exchange(Exchange):
    """A request that came to the inference port."""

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
        super().__init__(method, target, headers or [])
        self.keep_alive = keep_alive
        self._transport = transport
        self._chunked = chunked
        self._probes_sent = 0
        self._gathered: list[bytes] | None = None

    def respond(self, status: int, headers: bytes, body: bytes) -> None:
        head = self._head(status, b"%bcontent-length: %d\r\n" % (headers, len(body)))
        self.ended = True
        self._send(head if self.method == b"HEAD" else head + body)

    def start(self, status: int, headers: bytes, is_event_stream: bool) -> None:
        self.is_event_stream = is_event_stream
        if self._chunked:
            headers += b"transfer-encoding: chunked\r\n"
        else:
            self.keep_alive = False
        self._send(self._head(status, headers))

    def write(self, data: bytes) -> None:
        self._send(self._framed(data))

    def gather(self) -> None:
        self._gathered = []

    def flush(self) -> None:
        gathered, self._gathered = self._gathered, None
        if gathered:
            self._send(b"".join(gathered))

    def chunk_transport(self) -> asyncio.Transport | None:
        return self._transport if self._chunked else None

    def end(self, last: bytes = b"") -> None:
        self.ended = True
        self._send(self._framed(last) + (b"0\r\n\r\n" if self._chunked else b""))

    def abort(self) -> None:
        self._transport.abort()

    def probe_client(self) -> None:
        """Writes something that changes nothing: the reply's next byte, or a comment between events."""
        if self.ended or self._probes_sent == len(_START_OF_ANY_REPLY):
            return
        if self.status is None:
            self._send(_START_OF_ANY_REPLY[self._probes_sent : self._probes_sent + 1])
        elif self.is_event_stream and not self._probes_sent:
            self.write(b":\n\n")
        self._probes_sent += 1

    def _head(self, status: int, headers: bytes) -> bytes:
        self.status = status
        line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        connection = b"connection: close\r\n" if not self.keep_alive else b""
        if self.keep_alive and not self._chunked:
            connection = b"connection: keep-alive\r\n"
        return b"%b%b%b\r\n" % (line[self._probes_sent :], self._reply_headers(headers), connection)

    def _framed(self, data: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(data), data) if data and self._chunked else data

    def _send(self, data: bytes) -> None:
        if self._gathered is not None:
            self._gathered.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)
