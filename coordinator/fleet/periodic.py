"""A periodic check that can be brought forward."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

MIN_REPEAT_SECONDS = 0.2
MAX_REPEAT_SECONDS = 3600.0
AFTER_ERROR_SECONDS = 5.0


class PeriodicCheck:
    """Repeats a step, which returns the seconds from its start to its next run. `wake` brings that forward."""

    def __init__(self, step: Callable[[], Awaitable[float]]) -> None:
        self._step = step
        self._woken = asyncio.Event()
        self.wake = self._woken.set

    async def run(self) -> None:
        while True:
            self._woken.clear()
            began = time.monotonic()
            try:
                interval_seconds = await self._step()
            except Exception:
                log.exception("a check on an instance failed; it will be tried again")
                interval_seconds = AFTER_ERROR_SECONDS
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(began + interval_seconds - time.monotonic(), MAX_REPEAT_SECONDS)):
                    await self._woken.wait()
            if (early_seconds := began + min(interval_seconds, MIN_REPEAT_SECONDS) - time.monotonic()) > 0:
                await asyncio.sleep(early_seconds)
