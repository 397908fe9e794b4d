"""The page's files, which hold no data and need no key, and /status, which does."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from importlib.resources import files

from fastapi import APIRouter, Response
from msgspec import Struct

from coordinator.admin.documents import described, json_reply
from coordinator.admin.reports import InstanceReport, report_instances
from coordinator.admin.routes.requests import newest_first
from coordinator.admin.status_page.history import STEP_SECONDS, History, Point
from coordinator.core.records import RequestRecord
from coordinator.ipc.front_end import GetRequests, Requests
from coordinator.supervisor.runtime import Runtime

RECENT_REQUESTS = 15

_FILES = {
    "/": ("index.html", "text/html"),
    "/status.js": ("status.js", "text/javascript"),
    "/status.css": ("status.css", "text/css"),
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class StatusDocument(Struct):
    """Everything that the status page shows."""

    unready_reason: str | None
    policy: str
    conductors: dict[str, bool]
    instances: list[InstanceReport]
    history: list[Point]
    misses: dict[str, int]
    fallbacks: dict[str, int]
    requests: list[RequestRecord]


def router(runtime: Runtime) -> APIRouter:
    history = History()

    async def keep_history() -> None:
        while True:
            history.add(await runtime.front_ends.metrics(), time.time())
            await asyncio.sleep(STEP_SECONDS)

    @contextlib.asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        sampling = runtime.spawn(keep_history())
        yield
        sampling.cancel()

    routes = APIRouter(lifespan=lifespan)
    for path, (name, media_type) in _FILES.items():
        _add_file(routes, path, files(__package__).joinpath(name).read_bytes(), media_type)

    @routes.get("/status", **described(StatusDocument))
    async def status() -> Response:
        """What the status page shows. Its shape follows the page's needs, and may change."""
        instances, recent = await asyncio.gather(
            report_instances(runtime, runtime.membership.members.values()),
            runtime.front_ends.ask(GetRequests(0, limit=RECENT_REQUESTS), Requests),
        )
        document = StatusDocument(
            runtime.unready_reason(),
            runtime.config.scheduler.policy,
            {link.url: link.is_up for link in runtime.conductors.links},
            instances,
            list(history.points),
            dict(history.misses),
            dict(history.fallbacks),
            newest_first(recent)[:RECENT_REQUESTS],
        )
        return json_reply(document)

    return routes


def _add_file(routes: APIRouter, path: str, content: bytes, media_type: str) -> None:
    @routes.get(path, include_in_schema=False)
    async def serve_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)
