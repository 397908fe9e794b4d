"""MindIE-Motor's management routes, so that its controller and its probes work unchanged."""

from collections.abc import Iterator
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from msgspec import Meta, Struct
from msgspec.structs import replace

from coordinator.admin.documents import described, json_reply, read_json
from coordinator.admin.instances import FIRST_CONTACT_SECONDS, checked
from coordinator.admin.probes import Ok, probe_reply
from coordinator.config.errors import quoted
from coordinator.config.schema import InstanceConfig, RankRange, Role
from coordinator.config.urls import base_url
from coordinator.fleet.member import Wanted
from coordinator.supervisor.runtime import Runtime
from engine_adapters.discovery.addresses import host_port

SOURCE = "motor"

_ROLES: dict[str, Role] = {
    "prefill": "prefill",
    "decode": "decode",
    "union": "mixed",
    "both": "mixed",
    "mixed": "mixed",
}


class MotorEndpoint(Struct):
    id: Annotated[int, Meta(ge=0)] = 0
    address: str | None = None
    ip: str | None = None
    business_port: int | str | None = None


class MotorInstance(Struct):
    id: int
    role: str = "union"
    model_name: str | None = None
    endpoints: list[MotorEndpoint] | dict[str, dict[str, MotorEndpoint]] = []
    """A list; or, as Motor's controller sends them, by pod address and then by id."""


class Refresh(Struct):
    event: Literal["set", "add", "del"]
    instances: list[MotorInstance] = []


def _prefix(instance: MotorInstance) -> str:
    return f"{SOURCE}-{instance.id}-"


def _wanted(instance: MotorInstance) -> Iterator[Wanted]:
    """Each of Motor's endpoints is an HTTP address, and so one of our instances."""
    if (role := _ROLES.get(instance.role.lower())) is None:
        raise HTTPException(
            400, f"instance {instance.id}: role {quoted(instance.role)} is not one of {', '.join(_ROLES)}"
        )
    endpoints = instance.endpoints
    if isinstance(endpoints, dict):
        endpoints = [endpoint for pod in endpoints.values() for endpoint in pod.values()]
    for endpoint in endpoints:
        address = endpoint.address
        if address is None and endpoint.ip and str(endpoint.business_port).isdecimal():
            address = host_port(endpoint.ip, int(str(endpoint.business_port)[:6]))
        if not address:
            raise HTTPException(400, f"instance {instance.id}: endpoint {endpoint.id} has no address")
        config = InstanceConfig(
            url=address if "://" in address else f"http://{address}", id=f"{_prefix(instance)}{endpoint.id}", role=role
        )
        if len(endpoints) > 1:
            # In Motor, an instance with several endpoints has one for each rank, and the endpoint's id is the rank.
            rank = RankRange(first=endpoint.id, last=endpoint.id, first_pin=0)
            config = replace(config, dp_size=1, kv_events=replace(config.kv_events, ranks=(rank,)))
        yield checked(Wanted(config))


def router(runtime: Runtime) -> APIRouter:
    routes = APIRouter()
    membership = runtime.membership

    @routes.post("/instances/refresh", **described(Ok, 400, 409, 413, body=Refresh))
    async def refresh(request: Request) -> Response:
        """`set` replaces all that this route added before. Instances from other sources are left alone."""
        message = await read_json(request, Refresh)
        named = tuple(_prefix(instance) for instance in message.instances)
        ours = [one for one in membership.members.values() if one.source == SOURCE and not one.draining]
        kept = [] if message.event == "set" else [one.wanted for one in ours if not one.id.startswith(named)]
        added = [] if message.event == "del" else [one for instance in message.instances for one in _wanted(instance)]
        wanted = kept + added
        if len({one.instance.id for one in wanted}) < len(wanted):
            raise HTTPException(400, "an instance and endpoint id is given twice")
        taken = {base_url(one.wanted.instance.url) for one in membership.members.values() if one.source != SOURCE}
        if len({base_url(one.instance.url) for one in wanted}) < len(wanted):
            raise HTTPException(409, "two endpoints have the same address")
        # An engine that the config file lists as well is already served.
        refusals = membership.set_source(SOURCE, [one for one in wanted if base_url(one.instance.url) not in taken])
        await runtime.settle(
            [one for one in membership.members.values() if one.source == SOURCE], FIRST_CONTACT_SECONDS
        )
        if refusals:
            raise HTTPException(409, "; ".join(refusals[:5]))
        return json_reply(Ok())

    @routes.get("/startup", **described(Ok, 503))
    async def startup() -> Response:
        return probe_reply(None if runtime.started else "starting")

    @routes.get("/liveness", **described(Ok))
    async def liveness() -> Response:
        return probe_reply(None)

    @routes.get("/readiness", **described(Ok, 503))
    async def readiness() -> Response:
        return probe_reply(runtime.unready_reason())

    return routes
