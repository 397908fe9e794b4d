"""The default policy: the request's own time to its first token, plus the delay that it causes others."""

import math

import numpy as np

from coordinator.config.schema import Scheduling
from coordinator.core.blocks import HASH_BYTES
from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.filters import MAX_REMEMBERED_RESULTS, EligibleRanks, Floats
from coordinator.scheduler.load.rank_state import RankState
from coordinator.scheduler.load.reservations import keys_for
from coordinator.scheduler.load.speed import PrefillModel
from coordinator.scheduler.load.table import LoadTable
from coordinator.scheduler.policies.base import Policy, ScoredChoice, ScoringContext
from coordinator.scheduler.policies.hot_prefixes import HotPrefixes

IDLE_CONGESTION = 6.0
BUSY_CONGESTION = 24.0
CHURN_WEIGHT = 1.0
CROWDING_WEIGHT = 0.25
HOST_TIER_WEIGHT = 0.8
DISK_TIER_WEIGHT = 0.4
WORTH_OVERHEAD_TOKENS = 256.0
"""On an engine whose prefills seem to be all fixed time, this many cached tokens are still worth that time."""

WEIGHT_LIFE_OVERHEADS = 8.0


class PredictedLatency(Policy):
    """Costs a rank by the wait there plus the prefill that it lacks, weighted by the harm that prefill does."""

    queues = True
    uses_cache = True

    def __init__(self, settings: Scheduling) -> None:
        super().__init__(settings)
        self._hot = HotPrefixes()
        self._weights: dict[EligibleRanks, tuple[float, Floats]] = {}

    def score(self, hits: CacheHits, context: ScoringContext) -> Floats:
        matched = matched_tokens(hits) if hits.longest or hits.tiered else 0.0
        own = work = work_seconds(hits.tokens, matched, context.speed)
        if hits.planned is not hits.cached:
            # Blocks that another request's slices will bring are no new work, but they must be waited for.
            work = work_seconds(hits.tokens, np.maximum(matched, hits.planned), context.speed)
        cost = context.table.wait_seconds(work, context.now) + work * self._work_weight(hits.eligible, context)
        return cost if own is work else cost + (own - work)

    def pick(self, choice: ScoredChoice) -> RankState:
        """On an idle fleet the longest match wins, whatever has been learnt about speeds and evictions."""
        hits, table = choice.hits, choice.context.table
        passed_over = hits.cached.item(choice.state.slot) < hits.longest or hits.tiered
        if not passed_over or table.sequences[hits.eligible.exclusion_cost == 0].any():
            return choice.state
        matched = matched_tokens(hits)
        return choice.context.by_slot[table.cheapest(np.where(matched == matched.max(), choice.costs, math.inf))[0]]

    def pick_on_arrival(self, choice: ScoredChoice) -> RankState:
        """Moves the request to a free rank if the users of its prefix have waited long enough to pay for a copy."""
        hits, home, context = choice.hits, choice.state, choice.context
        if not home.prefilling:
            return home
        table, now, cached = context.table, context.now, int(hits.cached.item(home.slot))
        # Waiting for blocks that are still being computed is no loss: any other rank would have to compute them too.
        if not cached or hits.announced.item(home.slot) < cached:
            return home
        own_seconds = choice.own_seconds()
        waiting = home.idle_at - now + (table.queued.delay(own_seconds).item(home.slot) if table.queued else 0.0)
        if waiting <= 0 or (keys := keys_for(home, hits.request, context.cache)) is None:
            return home
        waits = table.wait_seconds(own_seconds, now) + hits.eligible.exclusion_cost
        other = context.by_slot[table.cheapest(waits)[0]]
        price = choice.costs.item(other.slot) - choice.costs.item(home.slot)
        if price <= 0 or hits.cached.item(other.slot) >= cached or waits.item(other.slot) >= waiting:
            return home
        prefix = hash(keys.hashes[: cached // keys.block_size * HASH_BYTES])
        if self._hot.earns_copy(prefix, waiting - waits.item(other.slot), price, now) and other.idle_at <= now:
            self._hot.copied(prefix)
            return other
        return home

    def recompute_weight(self, context: ScoringContext) -> float:
        return 1 + congestion(context.contention)

    def _work_weight(self, eligible: EligibleRanks, context: ScoringContext) -> Floats:
        """What a second of prefill costs on each rank: its own time there, and the harm that it does to others.

        It changes slowly, so one result serves all the placements of a few engine steps.
        """
        known, table, now = self._weights.get(eligible), context.table, context.now
        if known and known[0] <= now < known[0] + WEIGHT_LIFE_OVERHEADS * context.speed.a:
            return known[1]
        if len(self._weights) >= MAX_REMEMBERED_RESULTS:
            self._weights.clear()
        harm = congestion(context.contention) + CHURN_WEIGHT * churn(eligible, context) + crowding(table)
        weight: Floats = table.factor + harm
        self._weights[eligible] = now, weight
        return weight


def matched_tokens(hits: CacheHits) -> Floats:
    """Blocks in a slower tier save less, since they have to be loaded."""
    return hits.weighted(1.0, HOST_TIER_WEIGHT, DISK_TIER_WEIGHT)


def work_seconds(tokens: int, cached: Floats | float, speed: PrefillModel) -> Floats | float:
    """What the uncached tokens would take on a rank of the usual speed."""
    fixed_share = min(speed.a / speed.typical_seconds, 1.0)
    token_seconds = max(speed.b, fixed_share * speed.a / WORTH_OVERHEAD_TOKENS)
    return (tokens - cached) * (speed.c * cached + (token_seconds + speed.c * tokens))


def congestion(contention: float) -> float:
    """Beyond its own time, a prefill delays everything behind it, and the busier the fleet, the more there is."""
    return IDLE_CONGESTION + (BUSY_CONGESTION - IDLE_CONGESTION) * contention**2


def churn(eligible: EligibleRanks, context: ScoringContext) -> Floats | float:
    """0 where the blocks being evicted are the oldest of all, or where none are; towards 1 where they are new."""
    last_use = context.cache.evicted_last_use()
    width = min(len(last_use), len(eligible.exclusion_cost))
    # fmin turns NaN, a rank that has not evicted, into infinity.
    last_use = np.fmin(last_use[:width] + eligible.exclusion_cost[:width], math.inf)
    oldest = float(last_use[last_use.argmin()]) if width else math.inf
    if oldest >= context.now:
        return 0.0
    share = np.zeros(len(eligible.exclusion_cost))
    np.divide(last_use - oldest, context.now - oldest, out=share[:width], where=last_use < math.inf)
    return share


def crowding(table: LoadTable) -> Floats | float:
    """A prefill stalls the sequences that decode on its rank, and competes with them for KV memory."""
    if not table.total_decoding:
        return 0.0
    usual = 1 + table.total_decoding / len(table.decoding)
    crowded: Floats = table.decoding * (CROWDING_WEIGHT / usual) + np.minimum(table.kv_share, 1.0)
    return crowded
