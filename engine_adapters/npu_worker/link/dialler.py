"""Keeps one WebSocket open to the coordinator's admin port, and serves what arrives on it."""

import asyncio
import contextlib
import logging
import os
import random
import re
import secrets
import socket
import time
from collections.abc import Sequence
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from engine_adapters.npu_worker.link import frames
from engine_adapters.npu_worker.link.frames import Drain, Frame, LinkError, Open, Refused, Register, Registered
from engine_adapters.npu_worker.link.services import App, EventSource, Services
from engine_adapters.npu_worker.link.tunnel import Tunnel

log = logging.getLogger(__name__)

KEY_VARIABLE = "KV_COORDINATOR_ADMIN_KEY"
FIRST_RETRY_SECONDS = 0.25
MAX_RETRY_SECONDS = 10.0

_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}


class Link:
    """The worker's connection to a coordinator, which it dials again whenever it breaks."""

    def __init__(
        self,
        url: str,
        app: App,
        event_sources: Sequence[EventSource],
        folder: str,
        name: str | None = None,
        api_key: str | None = None,
    ) -> None:
        self._url = link_url(url)
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not key.isascii() or not key.isprintable():
            raise LinkError(f"{KEY_VARIABLE} must be printable ASCII")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        if api_key and not re.match(frames.API_KEY_PATTERN, api_key):
            raise LinkError("with --coordinator, --api-key must be at most 1024 characters of printable ASCII")
        if len(event_sources) > frames.MAX_RANKS:
            raise LinkError(f"with --coordinator, --dp-size is at most {frames.MAX_RANKS}")
        replay = all(replay for _, replay in event_sources)
        self._register = frames.encode(
            [Register(frames.VERSION, name or _default_name(), len(event_sources), replay, api_key or None)]
        )
        self._services = Services(app, event_sources, folder)
        self._joining: set[asyncio.Task[None]] = set()
        self._tunnel: Tunnel | None = None
        self._draining = False
        self._unlinked = asyncio.Event()

    async def run(self) -> None:
        """Until it is cancelled or drained."""
        async with self._services.running():
            retry_seconds, last_reason = FIRST_RETRY_SECONDS, None
            while not self._draining:
                started = time.monotonic()
                reason = await self._failure_of_one_link()
                if self._draining:
                    return
                # The pause is reset only after a link that lasted, so one that keeps failing is not dialled in a loop.
                if self._unlinked.is_set() and time.monotonic() - started > MAX_RETRY_SECONDS:
                    retry_seconds, last_reason = FIRST_RETRY_SECONDS, None
                level = logging.DEBUG if reason == last_reason else logging.WARNING
                log.log(level, "no link to %s: %s; trying again", self._url, reason)
                # Jitter keeps a fleet that lost its coordinator from coming back all at once.
                await asyncio.sleep(retry_seconds * random.uniform(0.5, 1))
                retry_seconds, last_reason = min(2 * retry_seconds, MAX_RETRY_SECONDS), reason

    async def drain(self, timeout_seconds: float) -> None:
        """Leaves the fleet, and returns once the coordinator has seen the end of every request that it sent."""
        self._draining = True
        if self._tunnel is not None:
            self._tunnel.send(Drain())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._unlinked.wait(), timeout_seconds)

    async def _failure_of_one_link(self) -> str:
        try:
            await self._serve_once()
        except (OSError, LinkError, WebSocketException) as error:
            return _reason(error)
        except Exception:
            log.exception("the link failed")
        return "internal error"

    async def _serve_once(self) -> None:
        self._unlinked.clear()
        async with connect(
            self._url,
            additional_headers=self._headers,
            compression=None,
            proxy=None,
            open_timeout=frames.REGISTER_SECONDS,
            close_timeout=1,
            ping_interval=None,
            max_size=frames.MAX_MESSAGE_BYTES,
        ) as websocket:
            instance = await self._registered_as(websocket)
            if self._draining:
                raise LinkError("the worker is stopping")
            log.info("linked to %s as %s", self._url, instance)
            self._services.coordinator = websocket.remote_address[:2]
            self._tunnel = Tunnel(self._on_frame)
            try:
                await self._tunnel.run(websocket.send, websocket.recv)
            finally:
                self._tunnel = None
                self._unlinked.set()

    async def _registered_as(self, websocket: ClientConnection) -> str:
        async with asyncio.timeout(frames.REGISTER_SECONDS):
            await websocket.send(self._register)
            match frames.decode(await websocket.recv()):
                case [Registered(instance)]:
                    return instance
                case [Refused(reason)]:
                    raise LinkError(reason)
        raise LinkError("the coordinator did not answer the registration")

    def _on_frame(self, frame: Frame) -> None:
        tunnel = self._tunnel
        if tunnel is None or not isinstance(frame, Open) or frame.stream in tunnel.streams:
            raise LinkError(f"the coordinator sent an unexpected {type(frame).__name__}")
        stream = tunnel.add(frame.stream)
        if stream.id not in tunnel.streams:
            raise LinkError("the coordinator opened too many streams")
        joining = asyncio.create_task(self._services.join(stream, frame))
        self._joining.add(joining)
        joining.add_done_callback(self._joining.discard)


def link_url(text: str) -> str:
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        usable = parts.hostname and parts.port != 0 and parts.scheme in _SCHEMES and not re.search(r"[\s?#@]", text)
        (parts.hostname or "").encode("idna")
    except ValueError:
        usable = False
    if not usable:
        raise LinkError(
            f"--coordinator takes an admin address such as http://coordinator:8081; its key goes in {KEY_VARIABLE}"
        )
    return f"{_SCHEMES[parts.scheme]}://{parts.netloc}{parts.path.rstrip('/').removesuffix(frames.PATH)}{frames.PATH}"


def _default_name() -> str:
    host = re.sub(r"[^A-Za-z0-9]+", "-", socket.gethostname().partition(".")[0]).strip("-")[:63]
    return f"{host or 'worker'}-{secrets.token_hex(4)}"


def _reason(error: Exception) -> str:
    if isinstance(error, ConnectionClosed):
        return "the connection closed"
    if not isinstance(error, InvalidStatus):
        return str(error) or type(error).__name__
    status = error.response.status_code
    if status in (401, 403):
        return f"it answered {status}; set {KEY_VARIABLE} to the coordinator's admin key"
    return f"it answered {status}; --coordinator takes the admin port, not the inference port"
