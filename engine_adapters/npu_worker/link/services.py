"""The worker's own sockets, to which the link joins the coordinator's streams. No others can be reached through it."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from engine_adapters.npu_worker.api.server import worker_server
from engine_adapters.npu_worker.link.frames import Open
from engine_adapters.npu_worker.link.tunnel import Stream

log = logging.getLogger(__name__)

App = Callable[[Any, Any, Any], Awaitable[None]]
EventSource = tuple[str, str | None]
"""A rank's ZMQ event and replay addresses."""

CONNECT_SECONDS = 10.0
_BACKLOG = 4096


class Services:
    """Connects the link's streams to the worker's HTTP server and event sockets."""

    def __init__(self, app: App, event_sources: Sequence[EventSource], folder: str) -> None:
        """`folder` is for the app's Unix socket, and must be closed to other users."""
        self.coordinator: tuple[str, int] | None = None
        """Shown to the app as each request's client."""
        self._app = app
        self._http_path = f"{folder}/http"
        self._addresses: dict[tuple[str, int], str | None] = {("http", 0): f"ipc://{self._http_path}"}
        for rank, (events, replay) in enumerate(event_sources):
            self._addresses |= {("events", rank): events, ("replay", rank): replay}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._http_path)
            listener.listen(_BACKLOG)
            server = worker_server(self._serve, graceful_seconds=1, backlog=_BACKLOG)
            serving = asyncio.create_task(server.serve([listener]))
            try:
                yield
            finally:
                server.stop()
                await serving

    async def join(self, stream: Stream, wanted: Open) -> None:
        """ZMQ speaks the same bytes over TCP and Unix sockets, so a subscriber cannot tell that it is tunnelled."""
        loop = asyncio.get_running_loop()
        scheme, _, place = (self._addresses.get((wanted.service, wanted.rank)) or "").partition("://")
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                if scheme == "ipc":
                    await loop.create_unix_connection(lambda: stream, place)
                elif scheme == "tcp":
                    host, _, port = place.rpartition(":")
                    await loop.create_connection(lambda: stream, host.strip("[]").replace("*", "localhost"), int(port))
                else:
                    raise OSError("there is no such socket")
        except OSError as error:
            log.warning("cannot join the link to %s of rank %d: %s", wanted.service, wanted.rank, error)
            stream.connection_lost(error)

    async def _serve(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["path"] == "/kv_event_sources":
            # Our own addresses mean nothing at the far end, where the coordinator names its ports itself.
            await send({"type": "http.response.start", "status": 404, "headers": [(b"content-length", b"0")]})
            await send({"type": "http.response.body"})
        else:
            await self._app(scope | {"client": self.coordinator}, receive, send)
