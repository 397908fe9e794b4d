"""When to look at each rank again."""

import heapq
import math

from coordinator.core.fleet import RankId


class Timers:
    """One timer for each rank, set to the earliest time that was asked for."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, RankId]] = []
        self._times: dict[RankId, float] = {}

    def set(self, rank: RankId, when: float) -> None:
        if when < self._times.get(rank, math.inf):
            self._times[rank] = when
            heapq.heappush(self._heap, (when, rank))
            if len(self._heap) > 4 * len(self._times) + 16:
                self._heap = sorted((time, each) for each, time in self._times.items())

    def take_due(self, now: float) -> list[RankId]:
        due = []
        while self.earliest() <= now:
            due.append(heapq.heappop(self._heap)[1])
            del self._times[due[-1]]
        return due

    def earliest(self) -> float:
        while self._heap and self._times.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def clear(self) -> None:
        self._heap.clear()
        self._times.clear()
