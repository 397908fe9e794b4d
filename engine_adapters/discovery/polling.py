"""GETs over kept connections, for the routes that are polled. `bench.polling` shows what httpx would cost here."""

import asyncio
import ssl
from collections.abc import Mapping
from typing import NamedTuple, cast
from urllib.parse import urlsplit

import httptools

MAX_REPLY_BYTES = 64 << 20
PROBE_HEADER = "x-kv-probe"
OWN_PORT_STATUS = 508
"""A front end's answer to a health probe from its own supervisor."""


class Answer(NamedTuple):
    """The status and whole body of an HTTP reply."""

    status: int
    body: bytes


class CannotConnect(OSError):
    """No connection to the engine could be opened."""


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._answer: asyncio.Future[Answer] | None = None

    def ask(self, head: bytes) -> asyncio.Future[Answer]:
        self._parser = httptools.HttpResponseParser(self)
        self._body, self._received_bytes = bytearray(), 0
        self._has_length = self._ends_with_connection = False
        self._answer = asyncio.get_running_loop().create_future()
        self.transport.write(head)
        return self._answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._answer is None or self._answer.done():
            return self.transport.abort()
        self._received_bytes += len(data)
        if self._received_bytes > MAX_REPLY_BYTES:
            return self._finish(OSError(f"the reply is over {MAX_REPLY_BYTES >> 20} MiB"))
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._finish(OSError("the reply is not HTTP"))

    def connection_lost(self, exc: Exception | None) -> None:
        complete = self._answer is not None and self._ends_with_connection and exc is None
        self._finish(None if complete else ConnectionResetError("the engine closed the connection"))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._has_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self._ends_with_connection = not self._has_length

    def on_body(self, chunk: bytes) -> None:
        self._body += chunk

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() >= 200:
            self._finish(None)
            if not self._parser.should_keep_alive():
                self.transport.abort()

    def _finish(self, error: OSError | None) -> None:
        if self._answer is None or self._answer.done():
            return
        if error is None:
            self._answer.set_result(Answer(self._parser.get_status_code(), bytes(self._body)))
        else:
            self._answer.set_exception(error)
        self._body = bytearray()


class Poller:
    """Sends GETs to one engine over connections that it keeps open."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._address = urlsplit(url)
        self._headers = "".join(
            f"{name}: {value}\r\n" for name, value in {"host": self._address.netloc, **headers}.items()
        )
        self._kept: dict[str, _Connection] = {}
        self.reconnections = 0
        """A connection that lasts proves that the engine has not restarted."""

    async def get(self, route: str, tls: ssl.SSLContext | None, keep: bool = True) -> Answer:
        """Raises OSError. The caller sets the time limit."""
        if (kept := self._kept.pop(route, None)) is not None:
            try:
                if not kept.transport.is_closing():
                    return await self._ask(kept, route, keep)
            except ConnectionResetError:
                pass  # The engine may have closed it, idle, just as it was reused.
            self.reconnections += 1
        host, port = self._address.hostname or "", self._address.port or (443 if tls else 80)
        try:
            _, connection = await asyncio.get_running_loop().create_connection(_Connection, host, port, ssl=tls)
        except OSError as error:
            reason = "nothing is listening" if isinstance(error, ConnectionRefusedError) else str(error)
            raise CannotConnect(reason) from None
        return await self._ask(connection, route, keep)

    def close(self) -> None:
        while self._kept:
            self._kept.popitem()[1].transport.abort()

    async def _ask(self, connection: _Connection, route: str, keep: bool) -> Answer:
        try:
            answer = await connection.ask(f"GET {self._address.path}{route} HTTP/1.1\r\n{self._headers}\r\n".encode())
        except BaseException:
            connection.transport.abort()
            raise
        if not keep or self._kept.setdefault(route, connection) is not connection:
            connection.transport.abort()
        return answer
