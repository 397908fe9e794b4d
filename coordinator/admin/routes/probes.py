"""Liveness and readiness."""

from fastapi import APIRouter, Response
from msgspec import Struct

from coordinator.admin.documents import described, error_reply, json_reply
from coordinator.supervisor.runtime import Runtime


class Ok(Struct):
    """A success with nothing more to report."""

    status: str = "ok"


def router(runtime: Runtime) -> APIRouter:
    routes = APIRouter()

    @routes.get("/livez", **described(Ok))
    async def live() -> Response:
        """The supervisor is running. It restarts its own children, so their state is not part of this."""
        return json_reply(Ok())

    @routes.get("/readyz", **described(Ok, 503))
    async def ready() -> Response:
        """A request sent now would be served."""
        reason = runtime.unready_reason()
        return json_reply(Ok()) if reason is None else error_reply(503, reason)

    return routes
