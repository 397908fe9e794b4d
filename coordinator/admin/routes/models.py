"""Holding and resuming a model's traffic, and clearing its caches."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from msgspec import Struct

from coordinator.admin.documents import ErrorDetail, described, json_reply
from coordinator.admin.routes.probes import Ok
from coordinator.config.errors import quoted
from coordinator.supervisor.model_control import Cleared, ControlError, ModelControl
from coordinator.supervisor.runtime import Runtime

HOLD_SECONDS = 300.0
WAIT_SECONDS = 60.0
MAX_SECONDS = 3600.0
NAMED_REFUSALS = 10

HoldSeconds = Annotated[float, Query(gt=0, le=MAX_SECONDS)]
WaitSeconds = Annotated[float, Query(ge=0, le=MAX_SECONDS)]


class ClearReport(Struct, omit_defaults=True):
    """What became of each instance's cache, with an error if any was not cleared."""

    instances: list[Cleared]
    error: ErrorDetail | None = None


def router(runtime: Runtime) -> APIRouter:
    routes = APIRouter()
    control = ModelControl(runtime)

    async def check(request: Request, model: str, *parameters: str) -> None:
        """A misspelt limit must not pass for the default."""
        if model not in (known := runtime.membership.view().models):
            raise HTTPException(404, f"no model has the name {quoted(model)}; these do: {', '.join(sorted(known))}")
        allowed = " and ".join(parameters) or "no parameter"
        if unknown := sorted(request.query_params.keys() - parameters):
            raise HTTPException(400, f"unknown parameter {quoted(unknown[0])}; this route takes {allowed}")
        if (await request.body()).strip() not in (b"", b"{}"):
            raise HTTPException(400, f"this route takes no body, and {allowed} in its query")

    @routes.post("/models/{model:path}/hold", **described(Ok, 400, 404, 409))
    async def hold(
        request: Request, model: str, seconds: HoldSeconds = HOLD_SECONDS, wait_seconds: WaitSeconds = WAIT_SECONDS
    ) -> Response:
        """New requests wait. It answers when the open ones have ended, and the hold ends `seconds` after that."""
        await check(request, model, "seconds", "wait_seconds")
        try:
            await control.hold(model, seconds, wait_seconds)
        except ControlError as error:
            raise HTTPException(409, str(error)) from None
        return json_reply(Ok())

    @routes.post("/models/{model:path}/resume", **described(Ok, 400, 404))
    async def resume(request: Request, model: str) -> Response:
        await check(request, model)
        await control.resume(model)
        return json_reply(Ok())

    @routes.post("/models/{model:path}/clear-cache", **described(ClearReport, 400, 404, 409))
    async def clear_cache(request: Request, model: str, wait_seconds: WaitSeconds = WAIT_SECONDS) -> Response:
        """New requests wait while the open ones end and every engine of the model empties its prefix cache."""
        await check(request, model, "wait_seconds")
        try:
            results = await control.clear_caches(model, wait_seconds)
        except ControlError as error:
            raise HTTPException(409, str(error)) from None
        if refusals := [f"{each.id}: {each.error}" for each in results if not each.cleared]:
            message = f"{len(refusals)} of {len(results)} instances did not clear their cache. "
            return json_reply(
                ClearReport(results, ErrorDetail(message + ". ".join(refusals[:NAMED_REFUSALS]), 409)), 409
            )
        return json_reply(ClearReport(results))

    return routes
