"""uvicorn as one task among others, in a process that has its own log format and handles its own signals."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn


class AsgiServer(uvicorn.Server):
    """A uvicorn server that leaves logging and signals to the process that runs it."""

    def __init__(self, app: Callable[..., Any], **options: Any) -> None:
        """`options` are those of `uvicorn.Config`."""
        super().__init__(
            uvicorn.Config(app, log_config=None, access_log=False, proxy_headers=False, server_header=False, **options)
        )
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        """`serve` returns once the open requests have ended, or have had their time."""
        self.should_exit = True
        self._stopping.set()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, for which the Date header is the only reason left."""
        await (super().main_loop() if self.config.date_header else self._stopping.wait())

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
