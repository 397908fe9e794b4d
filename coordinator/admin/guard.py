"""What every admin request passes first: the key, the checks against other sites' pages, and the body's bounds."""

import asyncio
import hmac
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator.admin.documents import error_reply
from coordinator.admin.status_page.static_files import FILES
from coordinator.config.schema import Admin, Config
from engine_adapters.discovery.addresses import is_address

OPEN_PATHS = frozenset({"/livez", "/readyz", "/startup", "/liveness", "/readiness", *FILES})
"""Served without the key: the probes, since a kubelet has none, and the status page's files, which hold no data."""
MOTOR_KEY_HEADER = "x-motor-management-key"
MAX_BODY_BYTES = 4 << 20


class Guard:
    """Checks each HTTP request's key, origin and size; WebSocket routes make their own checks."""

    def __init__(self, app: ASGIApp, config: Callable[[], Config]) -> None:
        self._app = app
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        config, headers = self._config(), Headers(scope=scope)
        limit_bytes = config.listen.max_body_bytes if scope["path"] == "/explain" else MAX_BODY_BYTES
        try:
            check_site(config.admin, headers, changes=scope["method"] not in ("GET", "HEAD"))
            check_key(config.admin, headers)
            body = await _read_body(receive, headers, limit_bytes, config.listen.upload_timeout_seconds)
        except HTTPException as refusal:
            return await error_reply(refusal.status_code, refusal.detail, refusal.headers)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)


def check_key(settings: Admin, headers: Headers) -> None:
    if settings.api_key is None:
        return
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = (token.strip() if scheme.lower() == "bearer" else "", headers.get(MOTOR_KEY_HEADER, ""))
    if any(hmac.compare_digest(offer.encode(), settings.api_key.encode()) for offer in offers):
        return
    if MOTOR_KEY_HEADER in headers:
        raise HTTPException(403, "the management key is wrong")
    raise HTTPException(401, 'send the admin key as "Authorization: Bearer KEY"', {"WWW-Authenticate": "Bearer"})


def check_site(settings: Admin, headers: Headers, changes: bool) -> None:
    """A browser on this machine reaches a loopback port on behalf of any page that it has open."""
    if settings.api_key is not None:
        # A page cannot know the key, and behind a proxy our own origin is not the Host that we see.
        return
    host, origin = headers.get("host", ""), headers.get("origin")
    foreign = origin is not None and origin.partition("://")[2].lower() != host.lower()
    if changes and (foreign or headers.get("sec-fetch-site", "none") not in ("same-origin", "none")):
        raise HTTPException(403, "requests from another site's pages are refused")
    if host and not settings.allow_unauthenticated and not _is_local_name(host):
        # Another site's name can be made to resolve to 127.0.0.1, and its pages then look like our own.
        raise HTTPException(403, "with no admin.api_key, this port answers only to localhost or an IP address")


def _is_local_name(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return name == "localhost" or name.endswith(".localhost") or is_address(name)


async def _read_body(receive: Receive, headers: Headers, limit_bytes: int, timeout_seconds: float) -> bytes:
    too_large = HTTPException(413, f"the body is over the limit of {limit_bytes} bytes")
    if int(headers.get("content-length", 0)) > limit_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(timeout_seconds):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > limit_bytes:
                    raise too_large
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive in {timeout_seconds:g} s", {"Connection": "close"}) from None
    raise HTTPException(400, "the connection closed before the body's end")
