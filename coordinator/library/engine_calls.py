"""The library's own calls to engines, and the headers of those that its caller makes."""

import asyncio
import contextlib

import httpx

from coordinator.core.fleet import RankId
from coordinator.fleet.view import FleetView
from coordinator.routing.request import EngineBody
from engine_adapters.profile import RANK_HEADER
from engine_adapters.tls import client_context

IDLE_SECONDS = 4.0
"""The engines' servers drop a connection that has been idle for five."""


class HttpxCalls:
    """Sends the routing core's /tokenize calls and slices with httpx."""

    def __init__(self, timeout_seconds: float) -> None:
        self.fleet = FleetView()
        self._timeout_seconds = timeout_seconds
        self._transports: dict[str | None, httpx.AsyncHTTPTransport] = {}
        """By the file of certificates that they trust. Unlike httpx's client, they do not log each request."""

    def headers(self, instance: str, body: EngineBody) -> dict[str, str]:
        headers = {"content-type": "application/json"}
        if body.header_pin is not None:
            headers[RANK_HEADER] = str(body.header_pin)
        if (api_key := self.fleet.access[instance].api_key) is not None:
            headers["authorization"] = f"Bearer {api_key}"
        return headers

    async def post(self, rank: RankId, path: str, body: EngineBody, credentials: bytes) -> bytes:
        if (instance := self.fleet.instances.get(rank[0])) is None:
            raise ConnectionError("the instance has left the fleet")
        transport, headers = self._transport(self.fleet.access[instance.id].ca_file), self.headers(instance.id, body)
        request = httpx.Request("POST", instance.url + path, content=body.content, headers=headers)
        try:
            async with asyncio.timeout(self._timeout_seconds):
                async with contextlib.aclosing(await transport.handle_async_request(request)) as reply:
                    content = await reply.aread()
        except httpx.HTTPError as error:
            raise ConnectionError(str(error)) from None
        if reply.status_code != 200:
            raise ConnectionError(f"the engine answered {reply.status_code}")
        return content

    async def close(self) -> None:
        while self._transports:
            await self._transports.popitem()[1].aclose()

    def _transport(self, ca_file: str | None) -> httpx.AsyncHTTPTransport:
        if ca_file not in self._transports:
            # No limit on connections here: each call belongs to an open request, and waiting for one would idle a rank.
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=IDLE_SECONDS)
            self._transports[ca_file] = httpx.AsyncHTTPTransport(verify=client_context(ca_file), limits=limits)
        return self._transports[ca_file]
