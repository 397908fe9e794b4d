"""Requests in flight and recently finished."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from msgspec import Struct

from coordinator.admin.documents import described, json_reply
from coordinator.core.records import RequestRecord
from coordinator.ipc.channel import Call
from coordinator.ipc.front_end import CancelRequest, GetRequests, Requests
from coordinator.supervisor.runtime import Runtime


class RequestList(Struct):
    """Requests, the newest first."""

    requests: list[RequestRecord]


def newest_first(replies: list[Requests]) -> list[RequestRecord]:
    return sorted((record for reply in replies for record in reply.records), key=lambda record: -record.started_at)


async def gather_records(runtime: Runtime, call: Call) -> list[RequestRecord]:
    replies = await runtime.front_ends.ask(call, Requests)
    if not replies:
        raise HTTPException(503, "no front end answered")
    return newest_first(replies)


def router(runtime: Runtime) -> APIRouter:
    routes = APIRouter()

    @routes.get("/requests", **described(RequestList, 400, 503))
    async def list_requests(
        open_only: Annotated[bool, Query(alias="open")] = False, limit: Annotated[int, Query(ge=1, le=10_000)] = 100
    ) -> Response:
        """The newest requests; with `open=true`, only those in flight."""
        records = await gather_records(runtime, GetRequests(0, None, open_only, limit))
        return json_reply(RequestList(records[:limit]))

    @routes.get("/requests/{request_id:path}", **described(RequestRecord, 404, 503))
    async def get_request(request_id: str) -> Response:
        """The newest request with this x-request-id."""
        records = await gather_records(runtime, GetRequests(0, request_id)) if request_id else []
        if not records:
            raise HTTPException(404, "no recent request has this id")
        return json_reply(records[0])

    @routes.delete("/requests/{request_id:path}", **described(RequestList, 404, 503))
    async def cancel_request(request_id: str) -> Response:
        """Cancels every request in flight with this x-request-id."""
        records = await gather_records(runtime, CancelRequest(0, request_id)) if request_id else []
        if not records:
            raise HTTPException(404, "no request in flight has this id")
        return json_reply(RequestList(records))

    return routes
