"""The listener on which decode instances ask for a layerwise prefill.

Each front end has a port of its own, so a callback always reaches the process that holds its request.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Iterator

from msgspec.structs import replace

from coordinator.config.schema import Listen
from coordinator.core.errors import RoutingError
from coordinator.process.listening import listening_socket
from coordinator.proxy.errors import ApiError
from coordinator.proxy.http.exchange import Exchange
from coordinator.proxy.http.server import HttpServer
from coordinator.routing.body import JsonBody
from engine_adapters.discovery.addresses import host_port, is_wildcard
from engine_adapters.handoff import callback_request_id

PATH = "/v1/metaserver"
MAX_CALLBACK_BYTES = 16 << 20


class Callbacks:
    """Matches each callback from a decode instance to the request that is waiting for it."""

    def __init__(self) -> None:
        self.server = HttpServer(Listen(), self._handle)
        self._expected: dict[str, asyncio.Future[bytes]] = {}
        self._listener: asyncio.Server | None = None
        self._starting = asyncio.Lock()
        self._port = 0

    def configure(self, listen: Listen, index: int) -> None:
        self.server.limits = replace(listen, max_body_bytes=MAX_CALLBACK_BYTES)
        self._port = listen.callback_port and listen.callback_port + index

    async def url(self, local_address: str) -> str:
        """The port is opened when it is first needed. Raises OSError if it cannot be."""
        limits = self.server.limits
        async with self._starting:
            if self._listener is None:
                bound = listening_socket(limits.host, self._port)
                self._listener = await asyncio.get_running_loop().create_server(self.server.protocol, sock=bound)
        address, port = self._listener.sockets[0].getsockname()[:2]
        host = limits.callback_host or (local_address if is_wildcard(address) else address)
        return f"http://{host_port(host, port)}{PATH}"

    @contextlib.contextmanager
    def expect(self) -> Iterator[tuple[str, "asyncio.Future[bytes]"]]:
        """A request id for both legs, and its callback. The id is fresh and secret, so only the decode knows it."""
        request_id = secrets.token_hex(16)
        self._expected[request_id] = callback = asyncio.get_running_loop().create_future()
        try:
            yield request_id, callback
        finally:
            del self._expected[request_id]

    async def _handle(self, exchange: Exchange) -> None:
        try:
            if (exchange.method, exchange.path) != (b"POST", PATH):
                raise ApiError(404, "not_found", f"this port serves only POST {PATH}")
            body = JsonBody.parse(exchange.body, self.server.limits.max_json_depth)
            callback = self._expected.get(callback_request_id(body.fields) or "")
            if callback is None:
                raise ApiError(404, "unknown_request", "no request with this id is waiting")
        except RoutingError as error:
            exchange.fail(ApiError.of(error))
            return
        except ApiError as error:
            exchange.fail(error)
            return
        # The engine repeats a callback that it thinks was lost.
        if not callback.done():
            callback.set_result(body.raw)
        exchange.respond(200, b"content-type: application/json\r\n", b"{}")
