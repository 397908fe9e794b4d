"""Virtual time."""

import heapq
import math
from collections.abc import Callable
from itertools import count
from typing import Any


class Clock:
    """Makes calls in the order of their virtual times."""

    def __init__(self) -> None:
        self.now = 0.0
        self._calls: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()

    def at(self, when: float, call: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._calls, (max(when, self.now), next(self._order), call, arguments))

    def after(self, seconds: float, call: Callable[..., None], *arguments: object) -> None:
        self.at(self.now + seconds, call, *arguments)

    def run(self, until: float = math.inf) -> None:
        while self._calls and self._calls[0][0] <= until:
            self.now, _, call, arguments = heapq.heappop(self._calls)
            call(*arguments)
