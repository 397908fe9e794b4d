"""A bound on the admin port's connections, which share the supervisor's file descriptors.

Anyone can open a connection, with no key. If those used up the descriptors, the supervisor could neither probe an
engine nor restart a child.
"""

import asyncio
import contextlib
import resource
import socket
import ssl
from collections.abc import Callable

from engine_adapters.http_protocol import BoundedHttpProtocol

MAX_CONNECTIONS = 512
SHARE_OF_FILE_LIMIT = 8
AFTER_ERROR_SECONDS = 0.1


def connection_limit() -> int:
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_CONNECTIONS if open_files < 0 else min(MAX_CONNECTIONS, open_files // SHARE_OF_FILE_LIMIT)


class BoundedListener:
    """Accepts connections, and past the limit closes the oldest idle one, so that a probe always gets through.

    It does its own accepting because a connection that never finishes its TLS handshake never reaches a protocol.
    Workers' links have shown their key, and do not count.
    """

    def __init__(self, new_protocol: Callable[[], BoundedHttpProtocol], tls: ssl.SSLContext | None) -> None:
        self._new_protocol = new_protocol
        self._tls = tls
        self._limit = connection_limit()
        self._open: dict[socket.socket, BoundedHttpProtocol] = {}
        """The oldest first."""

    async def run(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        async with asyncio.TaskGroup() as handshakes:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:
                    await asyncio.sleep(AFTER_ERROR_SECONDS)
                    continue
                self._make_room()
                protocol = self._open[connection] = self._new_protocol()
                handshakes.create_task(self._connect(connection, protocol))
                # A connection that was shut down gives its descriptor back only when the loop has turned.
                await asyncio.sleep(0)

    async def _connect(self, connection: socket.socket, protocol: BoundedHttpProtocol) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, connection, ssl=self._tls)
        except OSError:
            connection.close()

    def _make_room(self) -> None:
        if len(self._open) < self._limit:
            return
        self._open = {each: http for each, http in self._open.items() if each.fileno() >= 0 and not http.is_upgraded}
        if len(self._open) >= self._limit:
            oldest = min(self._open, key=lambda each: self._open[each].is_answering)
            del self._open[oldest]
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
