"""The waiters that have a limit of their own on waiting, by when it runs out."""

import heapq
import math
from collections.abc import Hashable, Mapping
from itertools import count

from coordinator.scheduler.queue.waiter import Waiter


class Deadlines:
    """A deadline ends when its waiter leaves the queue or is sent a slice."""

    def __init__(self, waiters: Mapping[Hashable, Waiter]) -> None:
        self._waiters = waiters
        self._heap: list[tuple[float, int, Waiter]] = []
        self._serial = count()

    def add(self, waiter: Waiter, when: float) -> None:
        heapq.heappush(self._heap, (when, next(self._serial), waiter))
        if len(self._heap) > 2 * len(self._waiters) + 16:
            self._heap = sorted(entry for entry in self._heap if self._stands(entry[2]))

    def earliest(self) -> float:
        while self._heap and not self._stands(self._heap[0][2]):
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def take_due(self, now: float) -> Waiter | None:
        return heapq.heappop(self._heap)[2] if self.earliest() <= now else None

    def _stands(self, waiter: Waiter) -> bool:
        return self._waiters.get(waiter.key) is waiter and not waiter.begun
