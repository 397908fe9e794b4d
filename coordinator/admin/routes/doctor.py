"""The doctor on a running coordinator's admin port."""

import asyncio

from fastapi import APIRouter, HTTPException, Response

from coordinator.admin.documents import described, json_reply
from coordinator.doctor.examination import examine
from coordinator.doctor.findings import Report
from coordinator.supervisor.runtime import Runtime


def router(runtime: Runtime) -> APIRouter:
    routes = APIRouter()
    running = asyncio.Lock()

    @routes.post("/doctor", **described(Report, 409))
    async def doctor() -> Response:
        """Sends two short prompts to every rank, and reports whether affinity works there."""
        if running.locked():
            raise HTTPException(409, "an examination is already running")
        async with running:
            return json_reply(await examine(runtime))

    return routes
