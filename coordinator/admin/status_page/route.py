"""The page's files, which hold no data and need no key, and /status, which does."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from importlib.resources import files

from fastapi import APIRouter, Response
from msgspec import Struct

from coordinator.admin.documents import described, json_reply
from coordinator.admin.reports import InstanceReport, report_instances
from coordinator.admin.routes.requests import newest_first
from coordinator.admin.status_page.advice import Trouble, fleet_troubles
from coordinator.admin.status_page.history import POINTS, STEP_SECONDS, History, Point, RankShare
from coordinator.core.fleet import RankId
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
    troubles: list[Trouble]
    recent: Point | None
    recent_seconds: float
    rank_shares: list[RankShare]


def router(runtime: Runtime) -> APIRouter:
    history = History()

    async def keep_history() -> None:
        front_ends, lost = runtime.front_ends, runtime.membership.lost
        steps_lost: dict[str, int] = {}
        while True:
            history.add(await front_ends.metrics(), time.time(), front_ends.finished, front_ends.seen_open)
            front_ends.finished, front_ends.seen_open = Counter(), Counter()
            # A lost worker is shown for as long as the charts reach back.
            steps_lost = {name: steps_lost.get(name, 0) + 1 for name in lost}
            for name in [name for name, steps in steps_lost.items() if steps > POINTS]:
                del lost[name]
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
            [
                *fleet_troubles(runtime.membership.view().models, instances, runtime.membership.lost),
                *_process_troubles(runtime),
            ],
            history.recent(),
            history.recent_seconds,
            history.rank_shares(_peers(instances)),
        )
        return json_reply(document)

    return routes


def _peers(instances: list[InstanceReport]) -> list[list[RankId]]:
    groups: dict[object, list[RankId]] = {}
    for each in instances:
        groups.setdefault((each.model, each.role), []).extend((each.id, rank.dp_rank) for rank in each.ranks)
    return list(groups.values())


def _process_troubles(runtime: Runtime) -> Iterator[Trouble]:
    for link in runtime.conductors.links:
        if not link.is_up:
            detail = f"The conductor at {link.url} does not answer. With none, requests go by load; see the log."
            yield Trouble("a conductor does not answer", detail)
    if runtime.started and (missing := len(runtime.front_ends.all) - runtime.front_ends.listening):
        summary = f"{missing} of {len(runtime.front_ends.all)} front ends not answering"
        yield Trouble(summary, f"{summary}. They are restarted by themselves; the log has the cause.")
    if runtime.reload_failed:
        yield Trouble("the last reload was refused", "The old settings still apply. The log names the line to fix.")


def _add_file(routes: APIRouter, path: str, content: bytes, media_type: str) -> None:
    @routes.get(path, include_in_schema=False)
    async def serve_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)
