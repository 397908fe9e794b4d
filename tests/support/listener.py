"""A stand-in's HTTP port, with the faults of a whole process: killed, frozen, restarted."""

import asyncio
import weakref

from aiohttp import web

from coordinator.demo.launch import free_ports
from tests.support.background import on_loop


class Listener:
    """`with` starts and kills it. `start()` after `kill()` is a restart on the same ports."""

    def __init__(self, host, tls):
        self.host = host
        self.port = free_ports()
        self.url_host = f"[{host}]" if ":" in host else host
        self.id = f"{self.url_host}:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.id}"
        self.closes_reused_connections = False
        """Close a keep-alive connection just as its second POST arrives."""
        self.closed_connections = 0
        self._tls = tls
        self._server = None
        self._used = weakref.WeakSet()
        self._thawed = asyncio.Event()

    @on_loop
    async def start(self):
        self._boot()
        self._thawed.set()
        self._protocols = web.Server(self._accept, handler_cancellation=True, access_log=None)
        self._server = await asyncio.get_running_loop().create_server(
            self._protocols, self.host, self.port, ssl=self._tls, backlog=1024
        )
        return self

    @on_loop
    async def kill(self):
        if self._server is None:
            return
        self._server.close()
        self._server = None
        for _ in range(3):  # Connections that were just accepted appear a turn or two later.
            for connection in self._protocols.connections:
                if connection.transport:
                    connection.transport.abort()
            await asyncio.sleep(0)
        self._halt()

    @on_loop
    def refuse_connections(self):
        """Only the HTTP port goes, so its events stay connected."""
        self._server.close()
        for connection in self._protocols.connections:
            if connection.transport:
                connection.transport.abort()

    @on_loop
    def freeze(self):
        """Like SIGSTOP: connections are accepted and nothing is answered."""
        self._thawed.clear()

    @on_loop
    def thaw(self):
        self._thawed.set()

    async def _accept(self, request):
        if request.method == "POST" and self.closes_reused_connections and request.transport in self._used:
            self.closed_connections += 1
            request.transport.close()
            return web.Response()
        self._used.add(request.transport)
        await self._thawed.wait()
        return await self._handle(request)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
