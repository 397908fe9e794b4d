"""uvicorn as the worker runs it, on its port or behind its link."""

from collections.abc import Awaitable, Callable
from functools import partial

from engine_adapters.asgi_server import AsgiServer
from engine_adapters.http_protocol import BoundedHttpProtocol
from engine_adapters.npu_worker.api.exchange import UPLOAD_SECONDS

_KEEP_ALIVE_SECONDS = 120


def worker_server(app: Callable[..., Awaitable[None]], graceful_seconds: int, backlog: int = 2048) -> AsgiServer:
    return AsgiServer(
        app,
        interface="asgi3",
        http=partial(BoundedHttpProtocol, lambda: UPLOAD_SECONDS),
        lifespan="off",
        ws="none",
        backlog=backlog,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=graceful_seconds,
    )
