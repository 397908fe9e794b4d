"""A request in the queue."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from coordinator.core.placement import PlacementRequest
from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.load.rank_state import RankState
from coordinator.scheduler.policies.base import ScoredChoice


@dataclass(slots=True, eq=False)
class Waiter:
    """A request that has no placement yet, with what was known when it was last matched."""

    key: Hashable
    request: PlacementRequest
    arrived: float
    ageing_since: float
    """The time from which its wait counts in the order. A retry after a refusal keeps that of its first try."""
    progressed: float
    """When it arrived or was last sent a slice. `max_queue_seconds` counts from then."""
    home: RankState
    """The rank that it will go to unless another is ready first."""
    choice: ScoredChoice
    seconds: float = 0.0
    """The predicted prefill that it has left on that rank."""
    added_tokens: int = 0
    added_seconds: float = 0.0
    """What it adds to the backlog, which leaves out any prefix that another waiter has too."""
    recompute_weight: float = 1.0
    recheck_at: float = math.inf
    """From then on, if its rank is late, the choice is made again."""
    not_before: float = -math.inf
    """Until then it waits for a slice of its own to end."""
    deferred: bool = False
    """Whether it waits behind all warm requests, because the model is overloaded and it has little in the cache."""
    was_deferred: bool = False
    admitted: bool = False
    """Whether it can no longer be deferred."""
    begun: bool = False
    """Whether a slice of it has been sent."""

    @property
    def hits(self) -> CacheHits:
        return self.choice.hits

    @property
    def hashes(self) -> bytes:
        return self.request.prefix_hashes
