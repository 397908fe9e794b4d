"""The allowance behind rate limits and the retry budget."""

import math

MAX_DEBT_SECONDS = 59
"""OpenAI's and Anthropic's clients ignore a Retry-After of more than 60, and soon use up their retries."""


class TokenBucket:
    """An allowance that refills at a steady rate, up to a size."""

    def __init__(self, rate: float, size: float) -> None:
        self.rate = rate
        self.size = size
        self.level = size
        self._updated = -math.inf

    def add(self, amount: float, now: float) -> None:
        """A negative amount may leave a debt, which delays the next `take` by MAX_DEBT_SECONDS at most."""
        refilled = min(self.level + self.rate * (now - self._updated), self.size)
        self.level = max(min(refilled + amount, self.size), min(1 - MAX_DEBT_SECONDS * self.rate, 0))
        self._updated = now

    def take(self, now: float) -> bool:
        self.add(0, now)
        if self.level < 1:
            return False
        self.level -= 1
        return True

    def seconds_until_next(self) -> float:
        return max(1 - self.level, 0) / self.rate
