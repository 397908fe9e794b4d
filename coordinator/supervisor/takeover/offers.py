"""The running `serve`'s side of a takeover."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
from collections.abc import Callable

import msgspec

from coordinator.config.reload import keys_set
from coordinator.config.schema import Listen
from coordinator.fleet.membership import ADMIN_SOURCE
from coordinator.supervisor.runtime import Runtime
from coordinator.supervisor.takeover import protocol
from coordinator.supervisor.takeover.protocol import AddedInstance, Offer, Peer, Request

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 4096
AFTER_ERROR_SECONDS = 0.5


def listen_for_successors(listen: Listen) -> socket.socket | None:
    if sys.platform != "linux":
        return None
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(protocol.socket_name(listen))
        listener.listen()
    except OSError as error:
        log.warning("no later serve will be able to take over the ports: %s", error)
        listener.close()
        return None
    return listener


class Offers:
    """Gives our listening sockets to one successor at a time, and calls `on_replaced` once that one serves."""

    def __init__(
        self, runtime: Runtime, listener: socket.socket, admin_socket: socket.socket, on_replaced: Callable[[], None]
    ) -> None:
        self._runtime = runtime
        self._listener = listener
        self._admin_socket = admin_socket
        self._on_replaced = on_replaced
        self._successor: Peer | None = None

    async def run(self) -> None:
        """Cancel it when we have been replaced, since the successor then accepts on the same socket."""
        self._listener.setblocking(False)
        # A caller is told the process that last did this, which for an inherited socket is not yet us.
        self._listener.listen()
        with self._listener:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                except OSError:
                    await asyncio.sleep(AFTER_ERROR_SECONDS)
                    continue
                if (peer := Peer.of(connection)).is_same_user:
                    self._runtime.spawn(self._answer(connection, peer))
                else:
                    connection.close()

    async def _answer(self, connection: socket.socket, peer: Peer) -> None:
        loop = asyncio.get_running_loop()
        with connection, contextlib.suppress(OSError, msgspec.DecodeError):
            async with asyncio.timeout(protocol.ANSWER_SECONDS):
                request = msgspec.json.decode(await loop.sock_recv(connection, MAX_REQUEST_BYTES), type=Request)
            if refusal := self._refusal(request):
                await loop.sock_sendall(connection, protocol.line(Offer(refusal=refusal)))
                return
            self._successor = peer
            try:
                await self._hand_over(connection, peer)
            finally:
                self._successor = None

    def _refusal(self, request: Request) -> str | None:
        if self._successor is not None:
            return f"the port is already in use, and process {self._successor.pid} is taking it over"
        if not request.take_over and not self._runtime.stopping:
            return (
                f"the port is already in use by another serve (process {os.getpid()}); "
                "change listen.port (--port), or replace that one with --take-over"
            )
        return None

    async def _hand_over(self, connection: socket.socket, peer: Peer) -> None:
        loop = asyncio.get_running_loop()
        sockets = [self._listener, self._admin_socket]
        sockets += [each for front_end in self._runtime.front_ends.all for each in front_end.sockets]
        descriptors = [each.fileno() for each in sockets if each.fileno() >= 0]
        for start in range(0, len(descriptors), protocol.SOCKETS_AT_ONCE):
            socket.send_fds(connection, [protocol.WITH_SOCKETS], descriptors[start : start + protocol.SOCKETS_AT_ONCE])
        await loop.sock_sendall(connection, protocol.line(self._offer()))
        log.info("process %d is starting, and will take over the ports when it is ready", peer.pid)
        if await loop.sock_recv(connection, len(protocol.GO)) == protocol.GO:
            log.info("process %d has taken over the ports", peer.pid)
            self._on_replaced()
        else:
            log.warning("process %d ended without taking over the ports", peer.pid)

    def _offer(self) -> Offer:
        members = [member for member in self._runtime.membership.members.values() if not member.draining]
        return Offer(
            stopping=self._runtime.stopping,
            serving_models=sorted({each.model for each in members if each.model and each.state == "serving"}),
            added=[
                AddedInstance(each.wanted.instance, each.wanted.model)
                for each in members
                if each.source == ADMIN_SOURCE
            ],
            overrides=self._runtime.membership.overrides.entries(),
            keys_set=keys_set(self._runtime.config),
        )
