"""The admin API. Each module in ROUTERS has a `router(runtime)` with its routes."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import Match

from coordinator.admin.documents import error_reply, named_schemas
from coordinator.admin.guard import Guard
from coordinator.admin.routes import (
    doctor,
    explain,
    instances,
    metrics,
    models,
    motor,
    probes,
    replicas,
    requests,
    speeds,
    worker_link,
)
from coordinator.admin.status_page import route as status_page
from coordinator.supervisor.runtime import Runtime

ROUTERS = (
    probes,
    metrics,
    motor,
    instances,
    models,
    replicas,
    explain,
    requests,
    speeds,
    worker_link,
    doctor,
    status_page,
)
_METHODS = ("GET", "POST", "PATCH", "DELETE")


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"] = {"schemas": named_schemas()}
        for operations in document["paths"].values():
            for operation in operations.values():
                operation["responses"].pop("422", None)
        return document


def create_app(runtime: Runtime) -> FastAPI:
    # The interactive docs are off because they load their scripts from another site.
    app = _App(title="kv-coordinator admin", version=version("kv-coordinator"), docs_url=None, redoc_url=None)
    app.router.redirect_slashes = False
    for module in ROUTERS:
        app.include_router(module.router(runtime))
    app.add_middleware(Guard, config=lambda: runtime.config)

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        headers = dict(error.headers or {})
        if error.status_code == 405:
            # Starlette names the methods of only the first route with this path.
            scopes = [{**request.scope, "method": method} for method in _METHODS]
            allowed = [one["method"] for one in scopes if any(r.matches(one)[0] == Match.FULL for r in app.routes)]
            headers["Allow"] = ", ".join(allowed)
        return error_reply(error.status_code, error.detail, headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return error_reply(400, "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors()))

    return app
