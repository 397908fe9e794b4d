"""Decides when a prefix has earned a copy on another rank.

No single request gains by recomputing a long prefix, so on its own the cost formula would let all of its users wait
on one rank. This is the rent-or-buy problem: buy the copy once the waiting that it would have saved equals its price.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable

MAX_PREFIXES = 4096
MEMORY_PRICES = 10.0
"""Waiting is forgotten over this many times the price, so a prefix that is seldom used never earns a copy."""


class HotPrefixes:
    """For each shared prefix, the waiting that a second copy would have saved."""

    def __init__(self) -> None:
        self._waited: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def earns_copy(self, prefix: Hashable, wait_seconds: float, price_seconds: float, now: float) -> bool:
        """Adds one request's avoidable wait to the prefix's total."""
        total, then = self._waited.pop(prefix, (0.0, now))
        total *= math.exp((then - now) / (MEMORY_PRICES * price_seconds))
        self._waited[prefix] = total + wait_seconds, now
        if len(self._waited) > MAX_PREFIXES:
            self._waited.popitem(last=False)
        return total >= price_seconds

    def copied(self, prefix: Hashable) -> None:
        del self._waited[prefix]
