"""MindIE-Motor's management routes, so that its controller and its probes work unchanged."""

import time
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from msgspec import Struct

from coordinator.admin.documents import described, error_reply, json_reply, read_json
from coordinator.admin.routes.instances import FIRST_CONTACT_SECONDS, checked
from coordinator.admin.routes.probes import Ok
from coordinator.config.urls import base_url
from coordinator.fleet.member import Member, Wanted
from coordinator.fleet.membership import Membership
from coordinator.fleet.sources.motor import SOURCE, Refresh, instances_of
from coordinator.supervisor.runtime import Runtime


class Refreshed(Struct):
    """The reply that Motor's controller expects to a change of the fleet."""

    data: dict[str, Any]
    request_id: str = "refresh_request"
    status: str = "success"
    message: str = "applied"


class Readiness(Struct):
    """Whether requests would be served, in Motor's form."""

    ready: bool
    message: str
    status: str = "ok"


def _ours(membership: Membership) -> list[Member]:
    return [member for member in membership.members.values() if member.source == SOURCE and not member.draining]


def _apply(membership: Membership, message: Refresh) -> None:
    named = tuple(instance.prefix for instance in message.instances)
    if message.event in ("pause", "resume"):
        for member in _ours(membership):
            if member.id.startswith(named):
                membership.cordon(member, message.event == "pause", time.time())
        return
    wanted = [] if message.event == "set" else [one.wanted for one in _ours(membership) if not one.id.startswith(named)]
    try:
        for instance in message.instances if message.event != "del" else ():
            wanted += [checked(Wanted(one)) for one in instances_of(instance, membership.config.motor_instances)]
    except ValueError as error:
        raise HTTPException(400, str(error)) from None
    if len({one.instance.id for one in wanted}) < len(wanted):
        raise HTTPException(400, "an instance or one of its endpoints is given twice")
    if len({base_url(one.instance.url) for one in wanted}) < len(wanted):
        raise HTTPException(409, "two endpoints have the same address")
    # An engine that another source lists as well is already served.
    others = [one for one in membership.members.values() if one.source != SOURCE and not one.draining]
    taken = {base_url(one.wanted.instance.url) for one in others}
    if refusals := membership.set_source(SOURCE, [one for one in wanted if base_url(one.instance.url) not in taken]):
        raise HTTPException(409, "; ".join(refusals[:5]))


def router(runtime: Runtime) -> APIRouter:
    routes = APIRouter()

    @routes.post("/instances/refresh", **described(Refreshed, 400, 409, 413, body=Refresh))
    async def refresh(request: Request) -> Response:
        """`set` replaces all that this route added before. Instances from other sources are left alone."""
        message = await read_json(request, Refresh)
        _apply(runtime.membership, message)
        await runtime.settle(
            [member for member in _ours(runtime.membership) if not member.settled], FIRST_CONTACT_SECONDS
        )
        return json_reply(Refreshed({"event_type": message.event, "instance_count": len(message.instances)}))

    @routes.get("/startup", **described(Ok))
    async def startup() -> Response:
        return json_reply(Ok())

    @routes.get("/liveness", **described(Ok))
    async def liveness() -> Response:
        return json_reply(Ok())

    @routes.get("/readiness", **described(Readiness, 503))
    async def readiness() -> Response:
        """As in Motor, an empty fleet is a 200 with `ready` false: the controller must get through to fill it."""
        reason = runtime.unready_reason()
        if reason is not None and runtime.stopping:
            return error_reply(503, reason)
        return json_reply(Readiness(reason is None, reason or "ready"))

    return routes
