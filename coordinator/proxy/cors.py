"""Lets web pages call the inference port, if the config or the engines allow their origin."""

import asyncio
import re
import time
from collections.abc import Iterable

from coordinator.core.errors import no_instance
from coordinator.proxy.errors import ApiError
from coordinator.proxy.forwarding.engine_response import EngineResponse, LegFailure
from coordinator.proxy.forwarding.engines import Engines
from coordinator.proxy.http.exchange import CORS_LINES, Exchange
from coordinator.routing.request import EngineBody
from coordinator.routing.router import RoutingCore
from engine_adapters.apis import COMPLETIONS, PASS_THROUGH

ASK_SECONDS = 2.0
INSTANCES_ASKED = 3
REMEMBER_SECONDS = 60.0
REMEMBERED_ORIGINS = 256

_METHODS = b"GET, HEAD, POST, DELETE, OPTIONS"
_EXPOSED = (
    b"access-control-expose-headers: retry-after, x-request-id, request-id, x-kv-instance, x-kv-dp-rank, "
    b"x-kv-predicted-cached-tokens, x-kv-reason, x-kv-rendering-differs\r\nvary: origin\r\n"
)
_ASKING = (b"origin", b"access-control-request-method", b"access-control-request-headers")
_granting_lines = re.compile(rb"^access-control-allow-(?:origin|credentials):.*\n", re.MULTILINE).findall


class Cors:
    """Answers browsers' preflights, and marks every reply to an allowed origin, our own errors included."""

    def __init__(self, core: RoutingCore, engines: Engines) -> None:
        self._core = core
        self._engines = engines
        self._origins: frozenset[bytes] = frozenset()
        self._granted: dict[bytes, tuple[float, bytes]] = {}
        """By origin, when an engine was asked and the header lines with which it allowed it, if it did."""

    def configure(self, origins: Iterable[str]) -> None:
        self._origins = frozenset(origin.lower().rstrip("/").encode() for origin in origins)

    def mark(self, exchange: Exchange, origin: bytes) -> None:
        """By what is known so far."""
        if self._is_listed(origin):
            granted = b"access-control-allow-origin: %b\r\n" % origin
        else:
            _, granted = self._granted.get(origin, (0.0, b""))
        exchange.cors_headers = granted and granted + _EXPOSED

    async def learn(self, exchange: Exchange, origin: bytes) -> None:
        """Marks the exchange, after asking an engine about an origin that is new."""
        asked_at, _ = self._granted.get(origin, (-REMEMBER_SECONDS, b""))
        if not self._is_listed(origin) and time.monotonic() - asked_at >= REMEMBER_SECONDS:
            self._remember(origin, await self._ask(b"origin: %b\r\naccess-control-request-method: POST\r\n" % origin))
            self.mark(exchange, origin)

    async def answer_options(self, exchange: Exchange) -> None:
        """Raises ApiError or RoutingError."""
        origin = exchange.header(b"origin")
        if origin is None or exchange.header(b"access-control-request-method") is None:
            exchange.respond(200, b"allow: %b\r\n" % _METHODS, b"")
            return
        if self._is_listed(origin):
            allowed = b"access-control-allow-methods: %b\r\naccess-control-max-age: 600\r\n" % _METHODS
            if wanted := exchange.header(b"access-control-request-headers"):
                allowed += b"access-control-allow-headers: %b\r\n" % wanted
            exchange.cors_headers += allowed
        else:
            reply = await self._ask(b"".join(b"%b: %b\r\n" % pair for pair in exchange.headers if pair[0] in _ASKING))
            if reply is None:
                raise no_instance(None)
            if not _grant_of(reply):
                raise ApiError(403, "origin_not_allowed", "neither listen.cors_origins nor the engine allows this page")
            self._remember(origin, reply)
            exchange.cors_headers = b"".join(CORS_LINES.findall(reply.headers)) + b"vary: origin\r\n"
        exchange.respond(200, b"", b"")

    def _is_listed(self, origin: bytes) -> bool:
        return b"*" in self._origins or origin.lower() in self._origins

    def _remember(self, origin: bytes, reply: EngineResponse | None) -> None:
        self._granted.pop(origin, None)
        self._granted[origin] = time.monotonic(), b"" if reply is None else _grant_of(reply)
        if len(self._granted) > REMEMBERED_ORIGINS:
            del self._granted[next(iter(self._granted))]

    async def _ask(self, headers: bytes) -> EngineResponse | None:
        """A preflight names no model, so any instance speaks for the fleet. Engines answer alike on every path."""
        serving = [each for each in self._core.catalog.instances.values() if each.state == "serving"]
        for instance in serving[:INSTANCES_ASKED]:
            rank = instance.id, instance.ranks[0].dp_rank
            try:
                path, body = COMPLETIONS.path.encode(), EngineBody(b"", None)
                request = self._engines.request(rank, b"OPTIONS", path, headers, body, b"")
                async with asyncio.timeout(ASK_SECONDS):
                    reply = await self._engines.call(rank, request, PASS_THROUGH, streamed=False)
            except (LegFailure, TimeoutError):
                continue
            self._engines.close(reply)
            return reply
        return None


def _grant_of(reply: EngineResponse) -> bytes:
    lines = b"".join(_granting_lines(reply.headers))
    return lines if reply.status < 300 and b"allow-origin" in lines else b""
