"""An HTTP client that times a streamed completion and costs little CPU."""

import asyncio
import re
import time
from collections.abc import Callable

import httptools

from coordinator.config.schema import LOOPBACK

IDLE_CONNECTION_SECONDS = 2.0

_HEAD = b"POST %b HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
_OUTPUT_TOKENS = re.compile(rb'"completion_tokens":\s*(\d+)')
_has_token = re.compile(rb'"text"|"content":\s*"[^"]|"completion_tokens"').search


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.transport: asyncio.Transport
        self.idle_since = 0.0
        self._reply: asyncio.Future[tuple[int, bytes]] | None = None
        self._on_first_token: Callable[[], None] | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._tail = b""

    def ask(self, path: bytes, body: bytes, on_first_token: Callable[[], None]) -> asyncio.Future[tuple[int, bytes]]:
        """The status, which is 0 if the connection broke, and the end of the reply."""
        self._reply = asyncio.get_running_loop().create_future()
        self._on_first_token, self._tail = on_first_token, b""
        self.transport.write(_HEAD % (path, len(body)) + body)
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        self._tail = self._tail[-1024:] + chunk
        if self._on_first_token and _has_token(self._tail):
            self._on_first_token()
            self._on_first_token = None

    def on_message_complete(self) -> None:
        self._end(self._parser.get_status_code())

    def connection_lost(self, error: Exception | None) -> None:
        self._end(0)

    def _end(self, status: int) -> None:
        self.idle_since = time.perf_counter()
        if self._reply and not self._reply.done():
            self._reply.set_result((status, self._tail))


class Client:
    """Sends completions to one port, on as many connections as are needed at once."""

    def __init__(self, port: int, path: str = "/v1/completions") -> None:
        self._port = port
        self._path = path.encode()
        self._idle: list[_Connection] = []

    async def complete(self, body: bytes, output_tokens: int, on_first_token: Callable[[], None]) -> bool:
        """False if it was refused or cut short, and so should be tried again."""
        connection = await self._connection()
        try:
            status, tail = await connection.ask(self._path, body, on_first_token)
        except asyncio.CancelledError:
            connection.transport.abort()
            raise
        self._idle.append(connection)
        if status in (400, 404, 422):
            raise RuntimeError(f"the router answers {status}: {tail!r}")
        return status == 200 and output_tokens in map(int, _OUTPUT_TOKENS.findall(tail))

    def close(self) -> None:
        for connection in self._idle:
            connection.transport.close()

    async def _connection(self) -> _Connection:
        while self._idle:
            connection = self._idle.pop()
            fresh = time.perf_counter() - connection.idle_since < IDLE_CONNECTION_SECONDS
            if fresh and not connection.transport.is_closing():
                return connection
            connection.transport.close()
        transport, connection = await asyncio.get_running_loop().create_connection(_Connection, LOOPBACK, self._port)
        connection.transport = transport
        return connection
