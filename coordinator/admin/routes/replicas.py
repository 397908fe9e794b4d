"""/replicas: the coordinators that share our conductor, and the settings on which they differ."""

from fastapi import APIRouter, HTTPException, Response
from msgspec import Struct

from coordinator.admin.documents import described, json_reply
from coordinator.ipc.conductor import SettingConflict
from coordinator.supervisor.runtime import Runtime


class ReplicaList(Struct):
    """Replicas are named by their host and process id."""

    this: str
    replicas: list[str]
    conflicts: list[SettingConflict]


def router(runtime: Runtime) -> APIRouter:
    routes = APIRouter()

    @routes.get("/replicas", **described(ReplicaList, 503))
    async def replicas() -> Response:
        await runtime.sync()
        if (agreement := runtime.replicas.agreement) is None:
            raise HTTPException(503, "no conductor of this release is answering, so the other replicas are not known")
        return json_reply(ReplicaList(runtime.replicas.name, agreement.replicas, agreement.conflicts))

    return routes
