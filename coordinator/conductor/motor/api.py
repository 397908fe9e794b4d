"""The HTTP routes."""

import asyncio
import codecs
import logging
import time
from typing import Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from coordinator.conductor.motor.metrics import MotorMetrics
from coordinator.conductor.motor.posted import apply_posted
from coordinator.conductor.motor.query import answer_query, list_workers
from coordinator.conductor.motor.registry import Registry
from coordinator.conductor.motor.wire import EventPost, HashQuery, MotorError, Registration, TokenQuery, Unregistration
from coordinator.conductor.server.link import key_matches

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 64 << 20
UPLOAD_SECONDS = 30.0
MAX_LISTED_ERRORS = 100
_EVENTS_PER_SLICE = 32

T = TypeVar("T")


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _is_msgpack(request: Request) -> bool:
    return _media_type(request) in ("application/msgpack", "application/x-msgpack")


async def _read_body(request: Request) -> bytearray:
    too_large = MotorError(413, f"the body is over the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise MotorError(408, f"the body did not arrive within {UPLOAD_SECONDS:g} s") from None
    return body


def _decode(request: Request, body: bytearray, shape: type[T], wrong_shape_status: int) -> T:
    try:
        if _is_msgpack(request):
            return msgspec.msgpack.decode(body, type=shape)
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=shape)
    except msgspec.ValidationError as error:
        raise MotorError(wrong_shape_status, str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError) as error:
        raise MotorError(400, str(error)) from None


async def _read_command(request: Request, shape: type[T]) -> T:
    # This also keeps a web page from posting a form to a conductor on its reader's machine.
    if not _is_msgpack(request) and not _media_type(request).endswith(("/json", "+json")):
        raise MotorError(415, "expected Content-Type: application/json")
    return _decode(request, await _read_body(request), shape, 422)


def create_app(registry: Registry, api_key: str | None) -> FastAPI:
    metrics = MotorMetrics(registry)
    totals = registry.ingest.shared.totals
    identified = registry.options.identity_mode == "v1"
    headers = {"X-KV-Identity-Protocol": "1"} if identified else None

    def reply(request: Request, status: int, document: Any) -> Response:
        if _is_msgpack(request):
            return Response(msgspec.msgpack.encode(document), status, headers, "application/msgpack")
        return Response(msgspec.json.encode(document), status, headers, "application/json")

    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if not key_matches(api_key, key.strip() if scheme.lower() == "bearer" else None):
            raise HTTPException(
                401, "send the conductor's key as Authorization: Bearer KEY", {"WWW-Authenticate": "Bearer"}
            )

    async def query(request: Request, shape: type[TokenQuery] | type[HashQuery]) -> Response:
        body, result = await _read_body(request), "error"
        try:
            with metrics.query_seconds.time():
                answer = answer_query(registry, _decode(request, body, shape, 400))
            result = "hit" if any(answer.values()) else "miss"
        finally:
            metrics.queries.labels("query" if shape is TokenQuery else "query_by_hash", result).inc()
        return reply(request, 200, answer)

    app = FastAPI(title="kv-conductor", openapi_url=None)
    routes = APIRouter(dependencies=[Depends(check_key)] if api_key else [])

    @app.exception_handler(MotorError)
    async def refuse(request: Request, error: MotorError) -> Response:
        return reply(request, error.status, {"error": str(error)})

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        response = reply(request, error.status_code, {"error": error.detail})
        response.headers.update(error.headers or {})
        return response

    @app.get("/health")
    async def health() -> Response:
        return PlainTextResponse("OK")

    @routes.post("/query")
    async def query_by_tokens(request: Request) -> Response:
        return await query(request, TokenQuery)

    @routes.post("/query_by_hash")
    async def query_by_hash(request: Request) -> Response:
        return await query(request, HashQuery)

    @routes.post("/register")
    async def register(request: Request) -> Response:
        registry.register(await _read_command(request, Registration))
        return reply(request, 201, {"status": "ok"})

    @routes.post("/unregister")
    async def unregister(request: Request) -> Response:
        worker = await _read_command(request, Unregistration)
        registry.unregister((worker.instance_id, worker.dp_rank))
        return reply(request, 200, {"status": "ok"})

    @routes.post("/events")
    async def events(request: Request) -> Response:
        if identified:
            raise MotorError(400, "posted events carry no cache identity, which --identity-mode v1 needs")
        post = await _read_command(request, EventPost)
        errors = []
        for count, event in enumerate(post.events, 1):
            if (error := apply_posted(registry, post, event, time.monotonic())) is not None:
                errors.append(error)
            if count % _EVENTS_PER_SLICE == 0:
                await asyncio.sleep(0)
        if post.shutdown:
            log.info("%s says that it is shutting down", post.instance_id)
        applied = len(post.events) - len(errors)
        totals.update(http_applied=applied, http_garbled=len(errors))
        if errors:
            partial = {"status": "partial", "events_applied": applied, "errors": errors[:MAX_LISTED_ERRORS]}
            return reply(request, 500, partial)
        return reply(request, 200, {"status": "ok", "events_applied": applied})

    @routes.get("/workers")
    async def workers(request: Request) -> Response:
        return reply(request, 200, list_workers(registry))

    @routes.get("/metrics")
    async def metrics_page() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    app.include_router(routes)
    return app
