"""Serves the admin app inside the supervisor's event loop."""

import asyncio
import logging
import socket
from functools import partial

from coordinator.admin.app import create_app
from coordinator.admin.connections import BoundedListener
from coordinator.supervisor.runtime import Runtime
from engine_adapters.asgi_server import AsgiServer
from engine_adapters.http_protocol import BoundedHttpProtocol
from engine_adapters.npu_worker.link.frames import MAX_MESSAGE_BYTES
from engine_adapters.tls import renew_certificate

log = logging.getLogger(__name__)


class AdminServer(AsgiServer):
    """The HTTP server of the admin port."""

    def __init__(self, runtime: Runtime, listener: socket.socket) -> None:
        tls = self._tls = runtime.config.admin.tls
        self._protocol = partial(BoundedHttpProtocol, lambda: runtime.config.listen.upload_timeout_seconds)
        super().__init__(
            create_app(runtime),
            http=self._protocol,
            date_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=1,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            # Workers' links have their own heartbeats.
            ws_ping_interval=None,
            ssl_certfile=tls.cert_file if tls else None,
            ssl_keyfile=tls.key_file if tls else None,
        )
        self._listener = listener

    async def serve_until_stopped(self) -> None:
        await self.serve(sockets=[])

    async def main_loop(self) -> None:
        new_protocol = partial(
            self._protocol, config=self.config, server_state=self.server_state, app_state=self.lifespan.state
        )
        with self._listener:
            async with asyncio.TaskGroup() as tasks:
                accepting = tasks.create_task(BoundedListener(new_protocol, self.config.ssl).run(self._listener))
                await super().main_loop()
                accepting.cancel()

    def renew_certificate(self) -> None:
        if self._tls is not None and self.config.loaded and self.config.ssl is not None:
            try:
                renew_certificate(self.config.ssl, self._tls.cert_file, self._tls.key_file)
            except OSError as error:
                log.warning("the admin certificate was not renewed: %s", error)
