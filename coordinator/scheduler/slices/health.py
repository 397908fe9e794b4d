"""Whether slices work on an instance, judged by what its engine reports."""

import math
from dataclasses import dataclass
from typing import Literal

from coordinator.core.placement import SliceStatus

STRIKES = 3
"""One bad slice proves nothing: a connection can break, and blocks can be evicted while a request waits."""
FIRST_PAUSE_SECONDS = 300.0
MAX_PAUSE_SECONDS = 3600.0

Fault = Literal["failed", "not_reused"]


@dataclass(slots=True)
class SliceHealth:
    """One instance's counts, and its pause after several requests in a row have had a fault."""

    sent: int = 0
    failed: int = 0
    not_reused: int = 0
    paused_until: float = -math.inf
    no_overlap_until: float = -math.inf
    """Until then a slice is sent only when the one before has ended."""
    _fault: Fault | None = None
    _strikes: int = 0
    _pause_seconds: float = FIRST_PAUSE_SECONDS

    def reused(self) -> None:
        self._strikes, self._pause_seconds = 0, FIRST_PAUSE_SECONDS

    def strike(self, fault: Fault, now: float) -> None:
        """After a pause, one more fault starts the next, which is twice as long."""
        self.failed += fault == "failed"
        self.not_reused += fault == "not_reused"
        self._strikes += 1
        if self._strikes >= STRIKES and now >= self.paused_until:
            self._fault, self.paused_until = fault, now + self._pause_seconds
            self._pause_seconds = min(2 * self._pause_seconds, MAX_PAUSE_SECONDS)

    def status(self, instance: str, now: float) -> SliceStatus:
        paused = self._fault if now < self.paused_until else None
        return SliceStatus(instance, self.sent, self.failed, self.not_reused, paused)
