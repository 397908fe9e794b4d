"""Listing, adding, changing, cordoning, draining and resynchronising instances."""

import time
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from coordinator.admin.documents import described, json_reply, read_json
from coordinator.admin.reports import InstanceReport, report_instances
from coordinator.admin.routes.probes import Ok
from coordinator.config.canaries import labels_fault
from coordinator.config.checks import instance_problems
from coordinator.config.errors import quoted
from coordinator.config.schema import InstanceConfig, Share, Text
from coordinator.fleet.member import Member, Wanted
from coordinator.fleet.membership import ADMIN_SOURCE, Conflict
from coordinator.fleet.shares import BadShare
from coordinator.supervisor.runtime import Runtime

FIRST_CONTACT_SECONDS = 2.0
MAX_DRAIN_SECONDS = 86_400


class NewInstance(InstanceConfig, frozen=True, kw_only=True):
    """An instance to add: the keys of an instance in the config file, and its model."""

    model: Text | None = None


class InstanceChange(Struct, forbid_unknown_fields=True):
    """What to change in an instance. A key that is left out stays as it is, and null removes its value."""

    traffic_share: Share | UnsetType | None = UNSET
    labels: dict[str, str] | UnsetType | None = UNSET


class InstanceList(Struct):
    """Every instance of the fleet."""

    instances: list[InstanceReport]


def checked(wanted: Wanted) -> Wanted:
    faults = [problem.describe() for problem in instance_problems(wanted.instance) if problem.fatal]
    if wanted.model is not None and not (wanted.model.isprintable() and len(wanted.model) <= 1024):
        faults.append("model: must be up to 1024 printable characters")
    if faults:
        raise HTTPException(400, "; ".join(faults[:5]))
    return wanted


def router(runtime: Runtime) -> APIRouter:
    routes = APIRouter()
    membership = runtime.membership

    def find(name: str) -> Member:
        if name not in membership.members:
            raise HTTPException(404, f"no instance has the id {quoted(name)}")
        return membership.members[name]

    async def reply(member: Member, status: int = 200) -> Response:
        await runtime.sync()
        return json_reply((await report_instances(runtime, [member]))[0], status)

    @routes.get("/instances", **described(InstanceList))
    async def list_instances() -> Response:
        return json_reply(InstanceList(await report_instances(runtime, membership.members.values())))

    @routes.post("/instances", **described(InstanceReport, 400, 409, 413, status=201, body=NewInstance))
    async def add_instance(request: Request) -> Response:
        """Takes the keys of an instance in the config file, and `model`. An engine that is down joins later."""
        keys = asdict(await read_json(request, NewInstance))
        model = keys.pop("model")
        try:
            member = membership.add(ADMIN_SOURCE, checked(Wanted(InstanceConfig(**keys), model)))
        except Conflict as conflict:
            raise HTTPException(409, str(conflict)) from None
        except BadShare as fault:
            raise HTTPException(400, f"traffic_share: {fault}") from None
        await runtime.settle([member], FIRST_CONTACT_SECONDS)
        return await reply(member, 201)

    @routes.post("/instances/{id:path}/cordon", **described(InstanceReport, 404))
    async def cordon(id: str) -> Response:
        """It takes no new requests, and keeps its index."""
        membership.cordon(member := find(id), True, time.time())
        return await reply(member)

    @routes.post("/instances/{id:path}/uncordon", **described(InstanceReport, 404))
    async def uncordon(id: str) -> Response:
        membership.cordon(member := find(id), False, time.time())
        return await reply(member)

    @routes.post("/instances/{id:path}/ranks/{rank}/resync", **described(Ok, 400, 404, 409, 503))
    async def resync(id: str, rank: int) -> Response:
        """Drops the rank's blocks from the index and rebuilds them from the engine's replay buffer."""
        if rank not in find(id).dp_ranks:
            raise HTTPException(404, f"{id} has no rank {rank}")
        answers = await runtime.conductors.resync((id, rank))
        if not answers:
            raise HTTPException(503, "no conductor answered")
        if error := next((answer.error for answer in answers if answer.error), None):
            raise HTTPException(409, error)
        return json_reply(Ok())

    @routes.get("/instances/{id:path}", **described(InstanceReport, 404))
    async def get_instance(id: str) -> Response:
        return await reply(find(id))

    @routes.patch("/instances/{id:path}", **described(InstanceReport, 400, 404, 413, body=InstanceChange))
    async def change_instance(id: str, request: Request) -> Response:
        """Sets its `traffic_share`, or replaces its `labels`, on every replica."""
        change = await read_json(request, InstanceChange)
        member = find(id)
        if change.labels is not UNSET and (bad_labels := labels_fault(change.labels or {})):
            raise HTTPException(400, f"labels: {bad_labels}")
        if change.traffic_share is not UNSET:
            try:
                membership.set_share(member, change.traffic_share, time.time())
            except BadShare as fault:
                raise HTTPException(400, f"traffic_share: {fault}") from None
        if change.labels is not UNSET:
            membership.set_labels(member, change.labels or {}, time.time())
        return await reply(member)

    @routes.delete("/instances/{id:path}", **described(InstanceReport, 400, 404, status=202))
    async def drain(
        id: str, over_seconds: Annotated[float, Query(ge=0, le=MAX_DRAIN_SECONDS, allow_inf_nan=False)] = 0
    ) -> Response:
        """It takes no new requests, and is removed when its open ones have ended.

        Before that, for `over_seconds`, it takes no new conversations and those that it holds move away evenly.
        """
        member, now = find(id), time.time()
        if over_seconds or member.drain_ends is not None:
            membership.drain_gradually(member, now + over_seconds, now)
            membership.end_drains(now)
        else:
            membership.drain(member)
        return await reply(member, 202)

    return routes
