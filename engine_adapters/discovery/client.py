"""The supervisor's and the doctor's HTTP calls to one engine."""

import asyncio
import json
import ssl
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import httpx

from engine_adapters.discovery import models, sglang, vllm
from engine_adapters.discovery.facts import EngineFacts
from engine_adapters.discovery.fields import section
from engine_adapters.discovery.load import LoadReading, read_loads, read_metrics
from engine_adapters.profile import RANK_HEADER, Engine, EngineProfile

MAX_REPLY_BYTES = 64 << 20

Failure = Literal["slow", "refused", "failed"]


class EngineError(Exception):
    """`slow`: no answer in time. `refused`: no connection. `failed`: a broken or an unhealthy answer."""

    def __init__(self, failure: Failure, message: str) -> None:
        super().__init__(message)
        self.failure = failure


class Answer(NamedTuple):
    status: int
    body: bytes


@lru_cache(maxsize=64)
def _trust(ca_file: str | None, modified_ns: int) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)


class EngineClient:
    """Every call but `discover` raises EngineError. Proxies named in the environment are never used."""

    def __init__(
        self, url: str, api_key: str | None = None, ca_file: str | None = None, timeout_seconds: float = 5.0
    ) -> None:
        self.url = url
        self.timeout_seconds = timeout_seconds
        self._ca_file = ca_file
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._transport: httpx.AsyncHTTPTransport | None = None

    async def close(self) -> None:
        if self._transport is not None:
            await self._transport.aclose()

    async def check_health(self) -> None:
        status = (await self.request("/health")).status
        if status != 200:
            advice = {401: "; set api_key", 403: "; set api_key", 404: "; is this the engine's base URL?"}
            raise EngineError("failed", f"/health answered {status}{advice.get(status, '')}")

    async def discover(self, engine: Engine | None = None) -> EngineFacts:
        """`engine` says which routes to ask, for an engine that does not name itself."""
        facts = EngineFacts()
        replies = await self._collect(facts, [models.ROUTE])
        models.read_models(facts, replies.get(models.ROUTE, b""))
        engine = engine or facts.engine
        if engine in ("sglang", None):
            replies |= await self._collect(facts, sglang.ROUTES)
            replies |= await self._collect(
                facts, [old for new, old in sglang.OLDER_ROUTES.items() if new not in replies]
            )
            if engine or any(
                sglang.is_server_info(replies.get(route)) for route in ("/server_info", "/get_server_info")
            ):
                sglang.read(facts, replies)
                facts.learn("/server_info", engine=None if engine else "sglang")
                engine = "sglang"
        if engine != "sglang":
            extra = [vllm.WORKER_INFO] if engine == "npu_worker" else []
            vllm.read(facts, await self._collect(facts, [*vllm.ROUTES, *extra]))
        models.read_model_root(facts, replies.get(models.ROUTE, b""))
        return facts

    async def read_load(self, route: str) -> LoadReading:
        """`route` is the facts' `load_route`."""
        status, body = await self._get(route)
        if status != 200:
            raise EngineError("failed", f"{route} answered {status}")
        return read_metrics(body) if route == "/metrics" else read_loads(body)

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

    async def request(
        self, route: str, body: Mapping[str, Any] | None = None, headers: Mapping[str, str] | None = None
    ) -> Answer:
        """A GET, or a POST of `body` as JSON."""
        try:
            request = httpx.Request(
                "GET" if body is None else "POST",
                self.url + route,
                headers={**self._headers, **(headers or {}), **({"content-type": "application/json"} if body else {})},
                content=None if body is None else json.dumps(body).encode(),
            )
            async with asyncio.timeout(self.timeout_seconds):
                try:
                    return await self._send(request)
                except (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError):
                    # The engine may have closed an idle connection just as it was reused.
                    return await self._send(request)
        except TimeoutError:
            raise EngineError("slow", f"{route} did not answer in {self.timeout_seconds:g} s") from None
        except httpx.ConnectError as error:
            advice = "; set ca_file" if "CERTIFICATE_VERIFY_FAILED" in str(error) else ""
            reason = str(error).replace("All connection attempts failed", "nothing is listening")
            raise EngineError("refused", f"cannot connect: {reason or 'the handshake failed'}{advice}") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            raise EngineError("failed", f"{route} failed: {str(error) or type(error).__name__}") from None

    async def _get(self, route: str) -> Answer:
        answer = await self.request(route)
        # A mounted metrics app redirects to the same path with a slash.
        return await self.request(f"{route}/") if answer.status in (307, 308) else answer

    async def _send(self, request: httpx.Request) -> Answer:
        # A bare transport skips the client's cookies, redirects and logging, which these polls would pay for each time.
        if self._transport is None:
            modified_ns = Path(self._ca_file).stat().st_mtime_ns if self._ca_file else 0
            self._transport = httpx.AsyncHTTPTransport(verify=_trust(self._ca_file, modified_ns), trust_env=False)
        response = await self._transport.handle_async_request(request)
        try:
            body = bytearray()
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise EngineError("failed", f"{request.url.path} sent over {MAX_REPLY_BYTES >> 20} MiB")
            return Answer(response.status_code, bytes(body))
        finally:
            await response.aclose()

    async def _collect(self, facts: EngineFacts, routes: Iterable[str]) -> dict[str, bytes]:
        replies = {}

        async def ask(route: str) -> None:
            try:
                status, body = await self._get(route)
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
