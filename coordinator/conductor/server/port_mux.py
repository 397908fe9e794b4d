"""One port for HTTP and for links: a connection's first bytes say which it is."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from coordinator.conductor.server.link import ClientLink
from coordinator.ipc.conductor import MAGIC
from engine_adapters.http_protocol import BoundedHttpProtocol

GREETING_SECONDS = 10.0
"""For a link to pass Hello, or an HTTP client to finish a request's headers."""


class PortMux(asyncio.Protocol):
    """Reads a connection's first bytes, and hands it over to a link or to the HTTP server."""

    def __init__(self, new_link: Callable[[], ClientLink], **uvicorn_arguments: Any) -> None:
        self._new_link = new_link
        self._uvicorn_arguments = uvicorn_arguments
        self._head = b""
        self._chosen: ClientLink | BoundedHttpProtocol | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(GREETING_SECONDS, self._check_greeting)

    def data_received(self, data: bytes) -> None:
        if self._chosen is not None:
            self._chosen.data_received(data)
            return
        head = self._head = self._head + data
        if head.startswith(MAGIC):
            self._chosen, head = self._new_link(), head[len(MAGIC) :]
        elif MAGIC.startswith(head):
            return
        else:
            self._timer.cancel()
            self._chosen = BoundedHttpProtocol(lambda: GREETING_SECONDS, **self._uvicorn_arguments)
        self._head = b""
        self._transport.set_protocol(self._chosen)
        self._chosen.connection_made(self._transport)
        self._chosen.data_received(head)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if self._chosen is not None:
            self._chosen.connection_lost(exc)

    def _check_greeting(self) -> None:
        if not (isinstance(self._chosen, ClientLink) and self._chosen.greeted):
            self._transport.abort()
