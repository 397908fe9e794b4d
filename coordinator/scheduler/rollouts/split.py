"""Shares out new conversations between canaries and the other instances."""

import math
from collections.abc import Sequence

from coordinator.core.fleet import Instance

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
"""Its multiples spread evenly over the fractions from 0 to 1, and fall in step with no pattern in the traffic."""


class Split:
    """Takes turns, so that a canary's share holds over a few dozen conversations and not only on average."""

    def __init__(self) -> None:
        self._position = 0.5

    def choose(self, instances: Sequence[Instance], remember: bool) -> Sequence[Instance]:
        """One canary, or else all the others. One that is draining is chosen only if all of them are."""
        instances = [each for each in instances if each.drain_ends is None] or instances
        stable = [each for each in instances if each.traffic_share is None]
        total = sum(each.traffic_share or 0.0 for each in instances)
        if not total:
            return stable or instances
        point = self._position * (max(total, 1.0) if stable else total)
        if remember:
            self._position = (self._position + GOLDEN_RATIO) % 1
        for each in instances:
            point -= each.traffic_share or 0.0
            if point < 0:
                return [each]
        return stable or instances
