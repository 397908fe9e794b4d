"""The status page's routes: its files, and /status with all that it shows."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator

from fastapi import APIRouter, HTTPException, Request, Response
from msgspec import Struct

from coordinator.admin.documents import described, json_reply, read_json
from coordinator.admin.reports import InstanceReport, reports_from
from coordinator.admin.routes.requests import gather_records, newest_first
from coordinator.admin.status_page import tables
from coordinator.admin.status_page.advice import Trouble, failure_troubles, fleet_troubles, hold_troubles
from coordinator.admin.status_page.history import POINTS, RECENT_STEPS, STEP_SECONDS, History, Point, RankShare
from coordinator.admin.status_page.recent_counts import RecentCounts
from coordinator.admin.status_page.static_files import add_files
from coordinator.core.fleet import RankId
from coordinator.core.records import RequestRecord
from coordinator.ipc.front_end import GetRequests, Requests
from coordinator.supervisor.runtime import Runtime

RECENT_REQUESTS = 15
FAILURE_STEPS = 6
"""Failed requests count against the header for this many steps, so that it soon shows a recovery."""


class Lookup(Struct):
    """What was typed as a request's id. It may be a prompt or a key, so it is kept out of the URL."""

    request_id: str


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
    recent_misses: dict[str, float]
    """With the fallbacks."""
    divergences: list[tables.DivergenceRow]
    queues: list[tables.QueueRow]
    teams: list[tables.TeamRow]
    canaries: list[tables.CanaryRow]


def router(runtime: Runtime) -> APIRouter:
    history, counts, latest_counts = History(), RecentCounts(RECENT_STEPS), RecentCounts(FAILURE_STEPS)

    async def keep_history() -> None:
        front_ends, lost = runtime.front_ends, runtime.membership.lost
        steps_lost: dict[str, int] = {}
        while True:
            counts.add(families := await front_ends.metrics())
            latest_counts.add(families)
            history.add(families, time.time(), front_ends.finished, front_ends.seen_open)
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
    add_files(routes)

    @routes.get("/status", **described(StatusDocument))
    async def status() -> Response:
        """What the status page shows. Its shape follows the page's needs, and may change."""
        conductor, recent = await asyncio.gather(
            runtime.conductors.status(),
            runtime.front_ends.ask(GetRequests(0, limit=RECENT_REQUESTS), Requests),
        )
        instances, increases = reports_from(runtime, runtime.membership.members.values(), conductor), counts.increases
        teams, working_sets = (conductor.teams, conductor.working_sets) if conductor else ([], [])
        misses = increases.by("cache_misses_total", "cause") | increases.by("fallbacks_total", "reason")
        waiting = sum((Counter(one.waiting) for one in runtime.front_ends.all), Counter[str]())
        outcomes = latest_counts.increases.by("requests_total", "model", "status")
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
                *hold_troubles(runtime.holds, waiting, time.time()),
                *fleet_troubles(runtime.membership.view().models, instances, runtime.membership.lost, waiting),
                *failure_troubles(outcomes, FAILURE_STEPS * STEP_SECONDS),
                *_process_troubles(runtime),
            ],
            history.recent(),
            history.recent_seconds,
            history.rank_shares(_peers(instances)),
            {cause: times for (cause,), times in misses.items()},
            tables.divergence_rows(increases),
            list(tables.queue_rows(instances, teams, working_sets, increases)),
            tables.team_rows(teams, increases),
            list(tables.canary_rows(instances, increases)),
        )
        return json_reply(document)

    @routes.post("/status/request", **described(RequestRecord, 400, 404, 503, body=Lookup))
    async def look_up(request: Request) -> Response:
        """As GET /requests/{request_id}, for the status page. It may change with the page."""
        records = await gather_records(runtime, GetRequests(0, (await read_json(request, Lookup)).request_id))
        if not records:
            raise HTTPException(404, "That is neither a JSON body nor the id of a recent request.")
        return json_reply(records[0])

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
    for member in runtime.membership.members.values():
        if member.serves_another_model:
            summary = f"{member.id} serves another model"
            yield Trouble(summary, f"{summary}, and takes no requests. Restart it with {member.model}.")
    for model, source in runtime.pods.sources.items():
        if source.follower.was_tried and not source.follower.is_current:
            detail = (
                f"The pods of {model} cannot be followed, so its instances stay as they are. The log has the cause."
            )
            yield Trouble(f"the pods of {model} cannot be followed", detail)
    for conflict in runtime.replicas.conflicts:
        yield Trouble(f"replicas differ on {conflict.setting}", f"The {conflict.describe()}. Give them one config.")
    if runtime.reload_failed:
        yield Trouble("the last reload was refused", "The old settings still apply. The log names the line to fix.")
