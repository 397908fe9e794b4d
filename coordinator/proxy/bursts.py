"""Spreads a burst of requests over several passes of the event loop, so that streams flow between them.

Reading and tokenizing a small request is done in one go, in up to a few milliseconds. Hundreds can arrive at once.
"""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable

LATE_SECONDS = 0.02
"""A request that has waited less since it arrived is not behind a burst, and need not ask for a turn."""
TURN_SECONDS = 0.01
WOKEN_AT_ONCE = 64


class Bursts:
    """Lets late requests go on for one turn in a pass of the loop, the oldest first."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._serials = itertools.count()
        self._turn_ends_at: float | None = None
        self._turned_away_at: float | None = None
        """When the last turn ended, if any request had to wait."""
        self._wake_is_due = False

    async def wait_turn(self, received_at: float) -> None:
        while True:
            now = self._clock()
            if self._turn_ends_at is None:
                # When streams keep the loop busy, turns grow with them, or new requests would hardly be served.
                others_seconds = 0.0 if self._turned_away_at is None else now - self._turned_away_at
                self._turn_ends_at, self._turned_away_at = now + max(TURN_SECONDS, others_seconds / 2), None
                self._wake_soon()
            if now < self._turn_ends_at:
                return
            self._turned_away_at = now
            turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiting, (received_at, next(self._serials), turn))
            await turn

    def _wake_soon(self) -> None:
        if not self._wake_is_due:
            self._wake_is_due = True
            asyncio.get_running_loop().call_soon(self._wake)

    def _wake(self) -> None:
        self._wake_is_due, self._turn_ends_at = False, None
        woken = [heapq.heappop(self._waiting)[2] for _ in range(min(len(self._waiting), WOKEN_AT_ONCE))]
        woken = [turn for turn in woken if not turn.cancelled()]
        for turn in woken:
            turn.set_result(None)
        if self._waiting:
            # It runs after those that were woken, even if they all leave first.
            self._wake_soon()
        elif not woken:
            self._turned_away_at = None
