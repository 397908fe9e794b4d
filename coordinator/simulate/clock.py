"""Virtual time."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._calls: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()

    def at(self, when: float, call: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._calls, (max(when, self.now), next(self._order), call, arguments))

    def after(self, seconds: float, call: Callable[..., None], *arguments: object) -> None:
        self.at(self.now + seconds, call, *arguments)

    def run(self) -> None:
        while self._calls:
            self.now, _, call, arguments = heapq.heappop(self._calls)
            call(*arguments)
