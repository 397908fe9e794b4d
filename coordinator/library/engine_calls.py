"""The library's own calls to engines, and the headers of those that its caller makes."""

import asyncio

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
        self._clients: dict[str | None, httpx.AsyncClient] = {}
        """By the file of certificates that they trust."""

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
        client, headers = self._client(self.fleet.access[instance.id].ca_file), self.headers(instance.id, body)
        try:
            async with asyncio.timeout(self._timeout_seconds):
                reply = await client.post(instance.url + path, content=body.content, headers=headers)
            return reply.raise_for_status().content
        except httpx.HTTPError as error:
            raise ConnectionError(str(error)) from None

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].aclose()

    def _client(self, ca_file: str | None) -> httpx.AsyncClient:
        if ca_file not in self._clients:
            # No limit on connections here: each call belongs to an open request, and waiting for one would idle a rank.
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=IDLE_SECONDS)
            self._clients[ca_file] = httpx.AsyncClient(
                verify=client_context(ca_file), limits=limits, timeout=None, trust_env=False
            )
        return self._clients[ca_file]
