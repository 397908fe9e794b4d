"""uvicorn as the worker runs it."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator

import uvicorn

_KEEP_ALIVE_SECONDS = 120


class HttpServer(uvicorn.Server):
    def __init__(self, app: Callable[..., Awaitable[None]], graceful_seconds: int) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=graceful_seconds,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # There may be several servers in the process, and a link to drain.
