"""The supervisor's HTTP calls to one engine."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, Literal

import httpx

from engine_adapters.discovery import models
from engine_adapters.discovery.facts import EngineFacts
from engine_adapters.discovery.fields import section
from engine_adapters.discovery.load import LoadReading
from engine_adapters.discovery.polling import (
    MAX_REPLY_BYTES,
    OWN_PORT_STATUS,
    PROBE_HEADER,
    Answer,
    CannotConnect,
    Poller,
)
from engine_adapters.engines import DEFAULT_ENGINE, ENGINES, Engine, profile_of
from engine_adapters.engines.base import ClearRefusal, EngineAdapter, Replies
from engine_adapters.profile import RANK_HEADER, EngineProfile
from engine_adapters.tls import client_context

_REDIRECTS = (307, 308)
"""A mounted metrics app redirects to the same path with a slash."""

Failure = Literal["slow", "refused", "failed"]


class EngineError(Exception):
    """A call to an engine failed: it was `slow`, the connection was `refused`, or the answer was bad (`failed`)."""

    def __init__(self, failure: Failure, message: str) -> None:
        super().__init__(message)
        self.failure = failure


class EngineClient:
    """Asks one engine for its health, facts, load and token ids.

    Every call but `discover` raises EngineError. Proxies named in the environment are never used.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        ca_file: str | None = None,
        timeout_seconds: float = 5.0,
        probe_token: str | None = None,
    ) -> None:
        """`probe_token` goes with each poll, so that our own front ends can tell that it is ours."""
        self.url = url
        self.timeout_seconds = timeout_seconds
        self._ca_file = ca_file
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._poller = Poller(url, self._headers | ({PROBE_HEADER: probe_token} if probe_token else {}))
        self._adapter = ENGINES[DEFAULT_ENGINE]
        self._idle_health_route: str | None = None
        self._was_healthy = self._is_idle = False
        self._reconnections_at_discovery = 0

    @property
    def reconnections(self) -> int:
        """How often the engine has closed a connection that we kept for polling."""
        return self._poller.reconnections

    async def close(self) -> None:
        self._poller.close()

    async def check_health(self, in_use: bool = False) -> None:
        """Only /health notices a stuck scheduler, so it is spared only on an engine that is idle and in no doubt.

        `in_use` says that we have requests open there. A scheduler that froze while idle goes on reporting no load.
        """
        route = self._idle_health_route if self._was_healthy and self._is_idle and not in_use else None
        self._was_healthy = False
        status = 200 if route and (await self._poll(route)).status == 200 else (await self._poll("/health")).status
        self._was_healthy = status == 200
        if status == OWN_PORT_STATUS:
            raise EngineError("failed", "this is the coordinator's own port, so requests would loop; give an engine's")
        if status != 200:
            advice = {401: "; set api_key", 403: "; set api_key", 404: "; is this the engine's base URL?"}
            raise EngineError("failed", f"/health answered {status}{advice.get(status, '')}")

    async def discover(self, engine: Engine | None = None) -> EngineFacts:
        """`engine` says which routes to ask, for an engine that does not name itself."""
        facts = EngineFacts()
        self._reconnections_at_discovery = self._poller.reconnections
        replies = await self._collect(facts, [models.ROUTE])
        models.read_models(facts, replies.get(models.ROUTE, b""))
        self._adapter, own_replies = await self._identify(facts, engine or facts.engine)
        self._adapter.read_facts(facts, own_replies)
        self._idle_health_route = profile_of(self._adapter.name, facts.version).idle_health_route
        models.read_model_root(facts, replies.get(models.ROUTE, b""))
        return facts

    async def may_have_changed(self, facts: EngineFacts) -> bool:
        """Short of a restart, which would have cut our kept connections, only the list of models can change."""
        if self._poller.reconnections != self._reconnections_at_discovery or facts.unanswered:
            return True
        return await self.lists_other_models(facts)

    async def lists_other_models(self, facts: EngineFacts) -> bool:
        now = EngineFacts()
        models.read_models(now, (await self._poll(models.ROUTE, keep=False)).body)
        return now.served_names is not None and (now.served_names, now.adapters) != (facts.served_names, facts.adapters)

    async def read_load(self, route: str) -> LoadReading:
        """`route` is the facts' `load_route`."""
        try:
            reading = self._adapter.read_load(route, await self._load_page(route))
        except EngineError:
            # A stuck scheduler may be why it does not tell its load.
            self._is_idle = False
            raise
        self._is_idle = not any(rank.running or rank.waiting for rank in reading.ranks.values())
        return reading

    async def _load_page(self, route: str) -> bytes:
        status, body = await self._poll(route)
        if status in _REDIRECTS:
            status, body = await self._poll(f"{route}/")
        if status != 200:
            raise EngineError("failed", f"{route} answered {status}")
        return body

    async def tokenize(self, body: Mapping[str, Any]) -> list[int] | None:
        """None if the engine has no /tokenize, or none for a body like this."""
        status, reply = await self.request("/tokenize", body)
        if status in (408, 429, 502, 503, 504):
            raise EngineError("failed", f"/tokenize answered {status}")
        tokens = section(reply).get("tokens") if status == 200 else None
        return tokens if isinstance(tokens, list) and all(type(token) is int for token in tokens) else None

    async def try_completion(self, model: str, profile: EngineProfile, pin: int | None) -> None:
        """Asks one rank for one token. A refusal of the request itself (4xx) says nothing against the rank."""
        body: dict[str, Any] = {"model": model, "prompt": "ping", "max_tokens": 1}
        headers = {}
        if pin is not None and "completions" in profile.header_pinned:
            headers[RANK_HEADER] = str(pin)
        elif pin is not None and "completions" in profile.body_pinned:
            body[profile.pin_field] = pin
        status = (await self.request("/v1/completions", body, headers)).status
        if status >= 500:
            raise EngineError("failed", f"a one-token completion got {status}")

    async def clear_cache(self, engine: Engine) -> ClearRefusal | None:
        """None if the engine has emptied its prefix cache."""
        if (route := ENGINES[engine].clear_cache_route) is None:
            return ClearRefusal(f"{engine} has no route that clears its cache")
        return ENGINES[engine].read_clear_reply(*await self.request(route, {}))

    async def request(
        self, route: str, body: Mapping[str, Any] | None = None, headers: Mapping[str, str] | None = None
    ) -> Answer:
        """A GET, or a POST of `body` as JSON."""
        # Not httpx's client, which would write a line for every call to the log of a program that uses the library.
        async with self._calling(route), httpx.AsyncHTTPTransport(verify=client_context(self._ca_file)) as transport:
            method, all_headers = "GET" if body is None else "POST", {**self._headers, **(headers or {})}
            request = httpx.Request(method, self.url + route, json=body, headers=all_headers)
            async with contextlib.aclosing(await transport.handle_async_request(request)) as response:
                reply = bytearray()
                async for chunk in response.aiter_bytes():
                    reply += chunk
                    if len(reply) > MAX_REPLY_BYTES:
                        raise OSError(f"the reply is over {MAX_REPLY_BYTES >> 20} MiB")
                return Answer(response.status_code, bytes(reply))

    async def _poll(self, route: str, keep: bool = True) -> Answer:
        async with self._calling(route):
            return await self._poller.get(
                route, client_context(self._ca_file) if self.url.startswith("https") else None, keep
            )

    @contextlib.asynccontextmanager
    async def _calling(self, route: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.timeout_seconds):
                yield
        except TimeoutError:
            raise EngineError("slow", f"{route} did not answer in {self.timeout_seconds:g} s") from None
        except (httpx.ConnectError, CannotConnect) as error:
            advice = "; set ca_file" if "CERTIFICATE_VERIFY_FAILED" in str(error) else ""
            raise EngineError("refused", f"cannot connect: {str(error) or 'the handshake failed'}{advice}") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            raise EngineError("failed", f"{route} failed: {str(error) or type(error).__name__}") from None

    async def _identify(self, facts: EngineFacts, engine: Engine | None) -> tuple[EngineAdapter, Replies]:
        """The engine's adapter, and the replies to its discovery routes."""
        if engine is None:
            for adapter in ENGINES.values():
                if adapter.recognised_by and adapter.recognises(replies := await self._ask_as(adapter, facts)):
                    facts.learn(adapter.recognised_by, engine=adapter.name)
                    return adapter, replies
        adapter = ENGINES[engine or DEFAULT_ENGINE]
        return adapter, await self._ask_as(adapter, facts)

    async def _ask_as(self, adapter: EngineAdapter, facts: EngineFacts) -> Replies:
        replies = await self._collect(facts, adapter.discovery_routes)
        return replies | await self._collect(
            facts, [old for new, old in adapter.older_routes.items() if new not in replies]
        )

    async def _collect(self, facts: EngineFacts, routes: Iterable[str]) -> dict[str, bytes]:
        replies = {}

        async def ask(route: str) -> None:
            try:
                status, body = await self.request(route)
                if status in _REDIRECTS:
                    status, body = await self.request(f"{route}/")
            except EngineError:
                status, body = 503, b""
            if status == 200:
                replies[route] = body
            elif status in (401, 403) and route == models.ROUTE:
                facts.warnings.append(f"{route} answered {status}; set the instance's api_key to the engine's key")
            elif status in (408, 429) or (status >= 500 and status != 501):
                facts.unanswered.append(route)

        await asyncio.gather(*map(ask, routes))
        return replies
