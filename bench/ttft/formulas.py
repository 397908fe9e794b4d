"""Our re-implementations of two published formulas. They run in the simulator only; neither is the real router."""

import numpy as np

from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.filters import Floats
from coordinator.scheduler.policies import Score, ScoringContext


def dynamo(prospect: CacheHits, situation: ScoringContext) -> Floats:
    """Tokens to prefill plus tokens held, with this request added; overlap weight 1, temperature 0.

    The ledger's uncached tokens stand for the prefill in progress, which holds only when replies are one token long.
    Prefixes that open requests share are counted for each of them.
    """
    columns = situation.columns
    return (columns.active_tokens + prospect.tokens - prospect.announced) + (columns.kv_tokens + prospect.tokens)


def llm_d(prospect: CacheHits, situation: ScoringContext) -> Floats:
    """3 times the cached share, plus 2 times the queue's shortness on a scale from the longest to the shortest."""
    waiting = np.maximum(situation.columns.sequences - 1, 0)
    members = waiting[prospect.pool.exclusion_cost == 0]
    shortness = (members.max() - waiting) / max(members.max() - members.min(), 1)
    cost: Floats = -(3 * prospect.cached / prospect.tokens + 2 * shortness)
    return cost


FORMULAS: dict[str, Score] = {"Dynamo's formula": dynamo, "llm-d's formula": llm_d}
