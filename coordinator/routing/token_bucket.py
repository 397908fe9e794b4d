"""The allowance behind rate limits and the retry budget."""

import math


class TokenBucket:
    """An allowance that refills at a steady rate, up to a size."""

    def __init__(self, rate: float, size: float) -> None:
        self.rate = rate
        self.size = size
        self.level = size
        self._updated = -math.inf

    def add(self, amount: float, now: float) -> None:
        """A negative amount may leave a debt, of at most a minute's worth."""
        refilled = min(self.level + self.rate * (now - self._updated), self.size)
        self.level = max(min(refilled + amount, self.size), -60 * self.rate)
        self._updated = now

    def take(self, now: float) -> bool:
        self.add(0, now)
        if self.level < 1:
            return False
        self.level -= 1
        return True

    def seconds_until_next(self) -> float:
        return max(1 - self.level, 0) / self.rate
