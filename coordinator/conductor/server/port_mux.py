"""One port for HTTP and for links: a connection's first bytes say which it is."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from coordinator.conductor.server.link import ClientLink
from coordinator.ipc.conductor import MAGIC

GREETING_SECONDS = 10.0
"""For a link to pass Hello, or an HTTP client to finish its first headers."""
MAX_HEADER_BYTES = 64 << 10


class _Http(HttpToolsProtocol):
    """uvicorn's protocol, with a bound on a request's headers."""

    greeted = False
    _header_bytes: int | None = 0

    def data_received(self, data: bytes) -> None:
        counting = self._header_bytes is not None
        super().data_received(data)
        if counting and self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response("The request's headers are too large.")

    def on_headers_complete(self) -> None:
        self.greeted, self._header_bytes = True, None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        # The read that ends one request must not be charged to the next one's headers.
        self.loop.call_soon(self._expect_headers, self.cycle)
        super().on_message_complete()

    def _expect_headers(self, finished: object) -> None:
        if self.cycle is finished:
            self._header_bytes = 0


class PortMux(asyncio.Protocol):
    """uvicorn makes one for each connection, with the arguments that its own protocol takes."""

    def __init__(self, new_link: Callable[[], ClientLink], **http_arguments: Any) -> None:
        self._new_link = new_link
        self._http_arguments = http_arguments
        self._head = b""
        self._heir: ClientLink | _Http | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(GREETING_SECONDS, self._check_greeting)

    def data_received(self, data: bytes) -> None:
        if self._heir is not None:
            self._heir.data_received(data)
            return
        head = self._head = self._head + data
        if head.startswith(MAGIC):
            self._heir, head = self._new_link(), head[len(MAGIC) :]
        elif MAGIC.startswith(head):
            return
        else:
            self._heir = _Http(**self._http_arguments)
        self._head = b""
        self._transport.set_protocol(self._heir)
        self._heir.connection_made(self._transport)
        self._heir.data_received(head)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if self._heir is not None:
            self._heir.connection_lost(exc)

    def _check_greeting(self) -> None:
        if self._heir is None or not self._heir.greeted:
            self._transport.abort()
