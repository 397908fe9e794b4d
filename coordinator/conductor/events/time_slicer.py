"""Runs background work in short slices, so that placements are served in between."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from time import perf_counter, thread_time

log = logging.getLogger(__name__)

SLICE_SECONDS = 0.0003
MAX_SLICE_SECONDS = 0.005
POSTPONE_SECONDS = 0.25
LONG_STEP_SECONDS = 0.1
REST_FACTOR = 4
"""A step that used more CPU than LONG_STEP_SECONDS waits this many times as long before it runs again."""

Step = Callable[[], bool]
"""Does a little work, and returns whether there is more."""


class TimeSlicer:
    """Runs steps of background work in turn, and returns to the event loop after each short slice."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ready: deque[Step] = deque()
        self._queued: set[Step] = set()
        self._budget_seconds = SLICE_SECONDS
        self._stopped_at = 0.0
        self._busy = False
        self._postponed: dict[Step, None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def postpone(self, step: Step) -> None:
        """Runs the step within POSTPONE_SECONDS, with other postponed ones: in a batch they cost far less CPU."""
        self._postponed[step] = None
        if self._timer is None:
            self._timer = self._loop.call_later(POSTPONE_SECONDS, self._wake_postponed)

    def flush(self, step: Step) -> None:
        """If it was postponed, it runs in the loop's next turn."""
        if step in self._postponed:
            del self._postponed[step]
            self._loop.call_soon(self.wake, step)

    def wake(self, step: Step) -> None:
        """With no backlog the step runs at once, which saves a turn of the loop."""
        if step not in self._queued:
            self._queued.add(step)
            self._ready.append(step)
            if not self._busy:
                # The budget refills while the loop does other work, so it runs out only if many steps wake at once.
                self._run(min(SLICE_SECONDS, self._budget_seconds + (perf_counter() - self._stopped_at) / 2))

    def _wake_postponed(self) -> None:
        steps, self._postponed, self._timer = self._postponed, {}, None
        for step in steps:
            self.wake(step)

    def _end_rest(self, step: Step) -> None:
        self._queued.remove(step)
        self.wake(step)

    def _run(self, seconds: float) -> None:
        self._busy = True
        ready = self._ready
        now, cpu_before = perf_counter(), thread_time()
        deadline = now + seconds
        while ready and now < deadline:
            step = ready.popleft()
            try:
                more = step()
            except Exception:
                log.exception("background work failed")
                more = False
            began, now = now, perf_counter()
            # The CPU clock tells a costly step from one during which the process was not running.
            if (
                more
                and now - began > LONG_STEP_SECONDS
                and (cpu_seconds := thread_time() - cpu_before) > LONG_STEP_SECONDS
            ):
                self._loop.call_later(REST_FACTOR * cpu_seconds, self._end_rest, step)
            elif more:
                ready.append(step)
            else:
                self._queued.remove(step)
        self._budget_seconds, self._stopped_at = max(deadline - now, -SLICE_SECONDS), now
        if ready:
            self._loop.call_soon(self._resume)
        else:
            self._busy = False

    def _resume(self) -> None:
        # When placements keep the loop busy, slices grow with them; otherwise the index would fall ever further behind.
        self._run(min(max(SLICE_SECONDS, (perf_counter() - self._stopped_at) / 2), MAX_SLICE_SECONDS))
