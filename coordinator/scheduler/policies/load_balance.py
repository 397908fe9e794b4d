"""The rank with the fewest prompt tokens in flight."""

from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.filters import Floats
from coordinator.scheduler.policies.base import Policy, ScoringContext


class LoadBalance(Policy):
    """Costs a rank by the prompt tokens of its open requests."""

    def score(self, hits: CacheHits, context: ScoringContext) -> Floats:
        return context.table.active_tokens * context.speed.b
