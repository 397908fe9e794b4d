"""Whether an engine is alive, judged from health probes and from signs of work."""

import math
from dataclasses import dataclass
from typing import Literal

from coordinator.config.schema import Health
from engine_adapters.discovery.client import Failure

REFUSED_RETRY_SECONDS = 0.25
FIRST_DOWN_RETRY_SECONDS = 0.5
FIRST_DOWN_RETRIES = 60
MIN_PROGRESS_WINDOW_SECONDS = 1.0
IN_USE_SECONDS = 1.0
"""Several of a front end's heartbeats."""


@dataclass
class Liveness:
    """Whether one engine is up, going by its recent health probes."""

    state: Literal["up", "failing", "down"] = "down"
    """`failing`: it fails its probes but still produces tokens, as an engine does while it shuts down."""
    failures: int = 0
    last_failure: Failure | None = None
    progressed_at: float = -math.inf
    in_use_at: float = -math.inf
    """When a front end last said that it had a request open there."""

    def is_in_use(self, now: float) -> bool:
        return now - self.in_use_at <= IN_USE_SECONDS

    def passed(self) -> None:
        self.state, self.failures, self.last_failure = "up", 0, None

    def failed(self, failure: Failure, began: float, now: float, settings: Health) -> None:
        if failure == "slow" and self.state == "up" and self.progressed_at >= began:
            self.failures = 0
            return
        self.failures += 1
        self.last_failure = failure
        if self.failures >= settings.failures and self.state != "down":
            window_seconds = max(settings.interval_seconds, MIN_PROGRESS_WINDOW_SECONDS)
            self.state = "failing" if now - self.progressed_at <= window_seconds else "down"

    def probe_interval_seconds(self, settings: Health) -> float:
        """A refusal is cheap to confirm, and an engine that has only just gone is likely to be back soon."""
        if self.state != "down" and self.last_failure == "refused":
            return min(settings.interval_seconds, REFUSED_RETRY_SECONDS)
        if self.state == "down" and self.failures <= FIRST_DOWN_RETRIES:
            return min(settings.interval_seconds, FIRST_DOWN_RETRY_SECONDS)
        return settings.interval_seconds
