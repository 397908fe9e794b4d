"""TLS handshakes that count as idle connections.

A listener that does its own handshakes shows a connection only once that is over. Until then nothing could close it,
and clients that never finish one could take every open file.
"""

import asyncio
import contextlib
import socket
import ssl
from typing import ClassVar, cast

from coordinator.proxy.http.server import HttpServer


class TlsHandshake(asyncio.Protocol):
    """Takes a connection from a plain listener, and gives it to the server once it is encrypted."""

    _running: ClassVar[set["asyncio.Task[None]"]] = set()

    def __init__(self, server: HttpServer, context: ssl.SSLContext) -> None:
        self._server = server
        self._context = context

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # `start_tls` would come too late: the plain transport reads before a task can run.
        try:
            self._socket = socket.socket(fileno=socket.dup(transport.get_extra_info("socket").fileno()))
        except OSError:
            return
        finally:
            cast(asyncio.Transport, transport).abort()
        self._server.slots.add(self)
        self._running.add(task := asyncio.create_task(self._shake_hands()))
        task.add_done_callback(self._running.discard)

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def _shake_hands(self) -> None:
        server = self._server
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                server.protocol,
                self._socket,
                ssl=self._context,
                ssl_handshake_timeout=server.limits.upload_timeout_seconds,
            )
        except OSError:
            self._socket.close()
        finally:
            server.slots.remove(self)
