"""ZMQ sockets read straight from the event loop, and the limits that thousands of them need."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

import zmq

from engine_adapters.discovery.addresses import Endpoint

FILES_PER_RANK = 4
"""The connection, and a signal each for the socket and the two ends of its monitor."""
SPARE_FILES = 256
CONNECT_SECONDS = 3.0
MAX_MESSAGE_BYTES = 32 << 20
"""ZMQ drops a connection that brings more. A batch that stores a million tokens has about 6 MB."""

_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)


def new_context() -> zmq.Context[zmq.Socket[bytes]]:
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    context.setsockopt(zmq.LINGER, 0)
    return context


def check_endpoint(endpoint: str) -> None:
    """Raises ValueError."""
    if endpoint.startswith("ipc://") and len(endpoint) > len("ipc://"):
        return
    with contextlib.suppress(ValueError):
        address = urlsplit(endpoint)
        if address.scheme == "tcp" and address.hostname not in (None, "*") and address.port and not address.path:
            return
    raise ValueError(f"{endpoint!r} is not a ZMQ endpoint such as tcp://host:5557")


async def find_listener(endpoint: str) -> str:
    """The endpoint with a numeric address at which something listens. Raises OSError and ValueError.

    ZMQ would hide a refusal, try only a name's first address, and hold up every other socket while it asks DNS.
    """
    check_endpoint(endpoint)
    loop = asyncio.get_running_loop()
    address = urlsplit(endpoint)
    async with asyncio.timeout(CONNECT_SECONDS):
        if address.scheme == "ipc":
            path = endpoint.removeprefix("ipc://")
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                await loop.sock_connect(probe, "\0" + path[1:] if path.startswith("@") else path)
            return endpoint
        transport, _ = await loop.create_connection(asyncio.Protocol, address.hostname or "", address.port or 0)
    peer = transport.get_extra_info("peername")
    transport.close()
    if peer is None:
        raise ConnectionResetError("the connection closed at once")
    return str(Endpoint(*peer[:2]))


class Reader:
    """Reads a ZMQ socket from the event loop, and calls `on_readable` once each time that messages begin to wait."""

    def __init__(self, zmq_socket: zmq.Socket[bytes], on_readable: Callable[[], None]) -> None:
        self.socket = zmq_socket
        self._on_readable = on_readable
        self._loop = asyncio.get_running_loop()
        self._descriptor = zmq_socket.fileno()
        self._loop.add_reader(self._descriptor, self.poll)
        # Any call on the socket can swallow the descriptor's signal, and the caller has yet to set it up.
        self._loop.call_soon(self.poll)

    def attach(self, endpoint: str, queue_length: int, *, bind: bool = False) -> None:
        self.socket.set(zmq.IPV6, "[" in endpoint)
        self.socket.set(zmq.RCVHWM, queue_length)
        self.socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        # An idle engine sends nothing, so only keep-alive probes can tell that its machine is gone.
        self.socket.set(zmq.TCP_KEEPALIVE, 1)
        self.socket.set(zmq.TCP_KEEPALIVE_IDLE, 10)
        self.socket.set(zmq.TCP_KEEPALIVE_INTVL, 5)
        self.socket.set(zmq.TCP_KEEPALIVE_CNT, 3)
        (self.socket.bind if bind else self.socket.connect)(endpoint)

    def readable(self) -> bool:
        return self._descriptor >= 0 and bool(self.socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def poll(self) -> None:
        if self.readable():
            self._on_readable()

    def receive(self) -> list[bytes] | None:
        receive = self.socket.recv
        try:
            frame = receive(_NOBLOCK, copy=False)
        except zmq.Again:
            return None
        frames = [frame.bytes]
        while frame.more:
            frame = receive(_NOBLOCK, copy=False)
            frames.append(frame.bytes)
        return frames

    def close(self) -> None:
        if self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
            self._descriptor = -1
            self.socket.close()
