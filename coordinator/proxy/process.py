"""The front-end process: it obeys its supervisor, listens on the inference port, and drains when told to stop."""

import asyncio
import contextlib
import logging
import signal
import socket
import ssl
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from coordinator.config.schema import Listen, Logging, Tls
from coordinator.ipc import front_end
from coordinator.ipc.channel import Channel, Reply
from coordinator.process.logs import configure_logging
from coordinator.proxy.assembly import Proxy
from coordinator.proxy.errors import ApiError
from coordinator.proxy.explain import explain
from coordinator.proxy.free_memory import FreeMemory
from coordinator.proxy.garbage import FullCollections, take_over_full_collections
from coordinator.proxy.http.tls_handshake import TlsHandshake
from coordinator.proxy.probe import probe
from coordinator.proxy.siblings import SiblingSockets
from engine_adapters.discovery.addresses import host_port
from engine_adapters.tls import renew_certificate, server_context

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
BACKLOG = 4096
FLUSH_SECONDS = 1.0
LINGER_SECONDS = 1.0
"""While it drains, a connection stays open until it has been idle this long, in case a request is on its way."""
REPLACED_LINGER_SECONDS = 30.0
"""The same after a takeover, when nobody is waiting for this process to end."""
CHECK_SECONDS = 0.02
SWITCH_SECONDS = 0.0005
"""While a tokenizer's thread runs Python, each callback of the event loop waits this long for the GIL."""


class FrontEnd:
    """A proxy in a process of its own, run by the supervisor."""

    def __init__(self, own: Sequence[socket.socket] = (), siblings: Sequence[socket.socket] = ()) -> None:
        """`own` are bound to the inference port, and need not be listening yet."""
        self._own_sockets = own
        self._siblings = SiblingSockets(siblings)
        self._proxy = Proxy()
        self._collections = FullCollections()
        self._free_memory = FreeMemory()
        self._stop = asyncio.Event()
        self._supervisor = Channel(front_end.to_front_end, self._obey, self._stop.set)
        self._listeners: list[asyncio.Server] = []
        self._tls: ssl.SSLContext | None = None
        self._logging: Logging | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._heartbeat_is_due = self._accepts = False
        self._linger_seconds = LINGER_SECONDS
        self._proxy.engines.on_failure = self._heartbeat_soon
        self._proxy.app.model_search.ask = lambda: self._supervisor.send(front_end.SearchModels())

    async def run(self, control_socket: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        await loop.create_connection(lambda: self._supervisor, sock=control_socket)
        take_over_full_collections()
        sys.setswitchinterval(SWITCH_SECONDS)
        self._tick()
        await self._stop.wait()
        await self._drain()
        await self._proxy.close()
        self._supervisor.close()

    def _obey(self, message: Any) -> None:
        send, proxy = self._supervisor.send, self._proxy
        match message:
            case front_end.Configure():
                self._configure(message)
            case front_end.Leaving(replaced=False):
                proxy.http.end_keep_alive()
            case front_end.Leaving():
                self._linger_seconds = REPLACED_LINGER_SECONDS
                self._stop.set()
            case front_end.ModelsSearched():
                proxy.app.model_search.done()
            case front_end.GetMetrics():
                proxy.requests.reporter.flush()
                send(front_end.Metrics(message.id, proxy.metrics.families()))
            case front_end.GetRequests():
                send(
                    front_end.Requests(
                        message.id, proxy.requests.find(message.request_id, message.open_only, message.limit)
                    )
                )
            case front_end.CancelRequest():
                send(front_end.Requests(message.id, proxy.requests.cancel(message.request_id)))
            case front_end.ExplainRequest():
                self._spawn(self._answer(explain(proxy.core, message)))
            case front_end.Tokenize():
                self._spawn(self._answer(proxy.core.prompts.sample(message, proxy.core.config.listen.max_json_depth)))
            case front_end.Probe():
                self._spawn(self._answer(probe(proxy.core, proxy.engines, proxy.callbacks, message)))

    def _configure(self, message: front_end.Configure) -> None:
        config = message.config
        is_first = self._logging is None
        if config.logging != self._logging:
            self._logging = config.logging
            configure_logging(f"front-end-{message.index}", config.logging)
        self._proxy.configure(message)
        if message.accepting and not self._accepts:
            self._accepts = True
            self._spawn(self._listen(config.listen))
        elif is_first:
            self._supervisor.send(front_end.Listening())
        elif self._tls is not None and config.listen.tls is not None:
            self._renew_certificate(self._tls, config.listen.tls)

    async def _listen(self, listen: Listen) -> None:
        try:
            self._tls = server_context(listen.tls.cert_file, listen.tls.key_file) if listen.tls else None
            for each in self._own_sockets:
                server = await asyncio.get_running_loop().create_server(self._protocol, sock=each, backlog=BACKLOG)
                self._listeners.append(server)
        except OSError as error:
            self._supervisor.send(
                front_end.Listening(f"cannot listen on {host_port(listen.host, listen.port)}: {error}")
            )
            self._stop.set()
        else:
            self._supervisor.send(front_end.Listening())

    def _protocol(self) -> asyncio.Protocol:
        http = self._proxy.http
        return http.protocol() if self._tls is None else TlsHandshake(http, self._tls)

    async def _adopt(self, connection: socket.socket) -> None:
        try:
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(self._protocol, connection)
        except OSError:
            connection.close()

    @staticmethod
    def _renew_certificate(live: ssl.SSLContext, tls: Tls) -> None:
        try:
            renew_certificate(live, tls.cert_file, tls.key_file)
        except OSError as error:
            log.warning("keeping the old certificate: %s", error)

    async def _answer(self, reply: Awaitable[Reply]) -> None:
        self._supervisor.send(await reply)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _tick(self) -> None:
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        self._proxy.sweep(time.monotonic())
        self._collections.tick(time.monotonic(), self._proxy.http.held_bytes)
        self._free_memory.tick(time.monotonic())
        self._heartbeat()
        for connection in self._siblings.take_waiting() if self._listeners else ():
            self._spawn(self._adopt(connection))

    def _heartbeat_soon(self) -> None:
        if not self._heartbeat_is_due:
            self._heartbeat_is_due = True
            asyncio.get_running_loop().call_later(0.01, self._heartbeat)

    def _heartbeat(self) -> None:
        self._heartbeat_is_due = False
        conductor = self._proxy.core.conductor
        activity = self._proxy.engines.take_activity(conductor.open_ranks())
        self._supervisor.send(
            front_end.Heartbeat(activity, conductor.links.channel is not None, conductor.gate.take_waiting())
        )

    async def _drain(self) -> None:
        self._siblings.close()
        for listener in self._listeners or self._own_sockets:
            listener.close()
        http, grace_seconds = self._proxy.http, self._proxy.core.config.listen.shutdown_grace_seconds
        deadline = time.monotonic() + grace_seconds
        http.end_keep_alive()
        # A connection that has just been accepted shows late, and with TLS only among the slots.
        await asyncio.sleep(CHECK_SECONDS)
        http.drain(self._linger_seconds)
        await _wait_until(lambda: http.slots.is_empty, min(LINGER_SECONDS, grace_seconds))
        await _wait_until(lambda: not http.connections, deadline - time.monotonic())
        http.drain(linger_seconds=0)
        for connection in list(http.connections):
            connection.interrupt(ApiError(503, "shutting_down", "the coordinator is shutting down", 1))
        await _wait_until(lambda: not http.connections, FLUSH_SECONDS)


async def _wait_until(condition: Callable[[], bool], timeout_seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            while not condition():
                await asyncio.sleep(CHECK_SECONDS)
