"""Each rank in turn."""

import numpy as np

from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.filters import Floats
from coordinator.scheduler.policies.base import Policy, ScoringContext


class RoundRobin(Policy):
    """Gives every rank the same cost, so the one that has waited longest wins."""

    blind_reason = "round_robin"

    def score(self, hits: CacheHits, context: ScoringContext) -> Floats:
        return np.zeros(len(hits.cached))
