"""Liveness and readiness."""

from fastapi import APIRouter, Response
from msgspec import Struct

from coordinator.admin.documents import described, error_reply, json_reply
from coordinator.supervisor.runtime import Runtime


class Ok(Struct):
    status: str = "ok"


def probe_reply(fault: str | None) -> Response:
    return json_reply(Ok()) if fault is None else error_reply(503, fault)


def router(runtime: Runtime) -> APIRouter:
    routes = APIRouter()

    @routes.get("/livez", **described(Ok))
    async def live() -> Response:
        """The supervisor is running. It restarts its own children, so their state is not part of this."""
        return probe_reply(None)

    @routes.get("/readyz", **described(Ok, 503))
    async def ready() -> Response:
        """A request sent now would be served."""
        return probe_reply(runtime.unready_reason())

    return routes
