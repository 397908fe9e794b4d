"""Runs long work on the event loop in short turns, so that streams flow between them."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable, Generator
from typing import Any, TypeVar

Result = TypeVar("Result")

TURN_SECONDS = 0.005


class Pacer:
    """Gives all its jobs together one turn in each pass of the loop. The job that has had least time goes first."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._jobs: list[tuple[float, int, Generator[None, None, Any], asyncio.Future[Any]]] = []
        self._serials = itertools.count()
        self._spent_seconds = 0.0
        self._next_turn_is_due = False

    async def run(self, steps: Generator[None, None, Result]) -> Result:
        """A job that fits in what is left of this turn ends without waiting."""
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._jobs, (0.0, next(self._serials), steps, result))
        try:
            self._work()
            return await result
        finally:
            # An error's traceback holds this frame. With the future in it, the body would wait for a full collection.
            del result

    def _work(self) -> None:
        while self._jobs and self._spent_seconds < TURN_SECONDS:
            self._step()
        if self._spent_seconds and not self._next_turn_is_due:
            self._next_turn_is_due = True
            asyncio.get_running_loop().call_soon(self._next_turn)

    def _next_turn(self) -> None:
        self._next_turn_is_due, self._spent_seconds = False, 0.0
        self._work()

    def _step(self) -> None:
        had_seconds, serial, steps, result = heapq.heappop(self._jobs)
        if result.cancelled():
            return
        began = self._clock()
        try:
            next(steps)
        except StopIteration as end:
            result.set_result(end.value)
        except Exception as error:
            result.set_exception(error)
        seconds = self._clock() - began
        self._spent_seconds += seconds
        if not result.done():
            heapq.heappush(self._jobs, (had_seconds + seconds, serial, steps, result))
        del result
