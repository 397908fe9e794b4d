"""Finds an adapter that an engine loaded a moment ago, without letting unknown names flood the engines with calls."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from coordinator.core.errors import RoutingError

if TYPE_CHECKING:
    # The supervisor reads the constants below, and has no use for the tokenizers that this would load.
    from coordinator.routing.router import RoutingCore

SEARCH_INTERVAL_SECONDS = 2.0
"""The least time between two searches, however many unknown names clients send."""
SEARCH_SECONDS = 1.5
"""How long a search waits for a slow engine."""


class ModelSearch:
    """Holds a request for an unknown model while the engines are asked again what they serve."""

    def __init__(self) -> None:
        self.ask: Callable[[], None] | None = None
        """Set by whoever watches the fleet. It starts a search, and calls `done` afterwards."""
        self._running: asyncio.Event | None = None
        self._quiet_until = -math.inf
        self._asked_meanwhile = False

    async def may_have_found(self, error: RoutingError, core: "RoutingCore") -> bool:
        """Whether a request that was refused with this error is worth reading again."""
        before = core.catalog
        if error.code == "model_not_found":
            await self.wait()
        return core.catalog is not before

    async def wait(self) -> None:
        """Returns at once just after a search, so that a stream of wrong names is refused quickly."""
        if self.ask is None:
            return
        now = time.monotonic()
        if now >= self._quiet_until:
            self._running, self._quiet_until = asyncio.Event(), now + SEARCH_SECONDS + 2 * SEARCH_INTERVAL_SECONDS
            self._asked_meanwhile = False
            self.ask()
        elif not self._asked_meanwhile:
            # This name may have been loaded since the last search began. The next one finds it for the retry.
            self._asked_meanwhile = True
            self.ask()
        if self._running is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SEARCH_SECONDS + SEARCH_INTERVAL_SECONDS):
                    await self._running.wait()

    def done(self) -> None:
        if self._running is not None:
            self._running.set()
        self._running, self._asked_meanwhile = None, False
        self._quiet_until = time.monotonic() + SEARCH_INTERVAL_SECONDS
