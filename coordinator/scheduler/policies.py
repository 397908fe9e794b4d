"""The score: each policy gives every slot a cost, and the lowest wins. docs/scheduling.md has the formulas."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from coordinator.config.schema import KvAffinity, Policy
from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.cache_view import CacheView
from coordinator.scheduler.filters import EligibleRanks, Floats
from coordinator.scheduler.load.rank_state import LoadTable
from coordinator.scheduler.load.speed import PrefillModel

IDLE_CONGESTION = 6.0
BUSY_CONGESTION = 24.0
CHURN_WEIGHT = 1.0
LATENESS_WEIGHT = 0.5
HOST_TIER_WEIGHT = 0.8
DISK_TIER_WEIGHT = 0.4
WORTH_OVERHEAD_TOKENS = 256.0
"""On an engine whose prefills seem to be all fixed time, this many cached tokens are still worth that time."""

WEIGHT_LIFE_OVERHEADS = 8.0
SORTED_SLOTS = 128
"""Up to this many, sorting them all is quicker than searching."""


@dataclass(slots=True)
class ScoringContext:
    """All that a policy may look at besides the prompt."""

    columns: LoadTable
    curve: PrefillModel
    cache: CacheView
    affinity: KvAffinity
    contention: float
    """The share of the model's recent requests that found their rank busy."""
    now: float


Score = Callable[[CacheHits, ScoringContext], Floats]


def wait_seconds(situation: ScoringContext) -> Floats:
    """The work that is running or queued on each rank. A rank whose next first token is late looks ever worse."""
    columns, now = situation.columns, situation.now
    free_at = np.maximum(columns.busy_until, now)
    if columns.late_after.item(columns.late_after.argmin()) < now:
        late = np.maximum(now - columns.late_after, 0.0)
        free_at = np.maximum(columns.busy_until + (1 + LATENESS_WEIGHT) * late, now)
    wait: Floats = free_at - now + columns.queued_seconds + columns.extra_seconds
    return wait


def matched_tokens(prospect: CacheHits) -> Floats:
    """Blocks in a slower tier save less, since they have to be loaded."""
    return prospect.weighted(1.0, HOST_TIER_WEIGHT, DISK_TIER_WEIGHT)


def work_seconds(prospect: CacheHits, curve: PrefillModel) -> Floats | float:
    """What the uncached tokens would take on a rank of the usual pace."""
    cached = matched_tokens(prospect) if prospect.longest or prospect.tiered else 0.0
    fixed_share = min(curve.a / curve.typical_seconds, 1.0)
    token_seconds = max(curve.b, fixed_share * curve.a / WORTH_OVERHEAD_TOKENS)
    return (prospect.tokens - cached) * (curve.c * cached + (token_seconds + curve.c * prospect.tokens))


def congestion(contention: float) -> float:
    """Beyond its own time, a prefill delays everything behind it, and the busier the fleet, the more there is."""
    return IDLE_CONGESTION + (BUSY_CONGESTION - IDLE_CONGESTION) * contention**2


def churn(pool: EligibleRanks, situation: ScoringContext) -> Floats | float:
    """0 where the blocks being evicted are the oldest in the pool, or where none are; towards 1 where they are new."""
    last_use = situation.cache.evicted_last_use()
    width = min(len(last_use), len(pool.exclusion_cost))
    # fmin turns NaN, a rank that has not evicted, into infinity.
    last_use = np.fmin(last_use[:width] + pool.exclusion_cost[:width], math.inf)
    oldest = float(last_use[last_use.argmin()]) if width else math.inf
    if oldest >= situation.now:
        return 0.0
    share = np.zeros(len(pool.exclusion_cost))
    np.divide(last_use - oldest, situation.now - oldest, out=share[:width], where=last_use < math.inf)
    return share


def crowding(columns: LoadTable) -> Floats | float:
    """A prefill stalls the sequences that decode on its rank, and competes with them for KV memory."""
    if not columns.total_decoding:
        return 0.0
    usual = 1 + columns.total_decoding / len(columns.decoding)
    crowded: Floats = columns.decoding / usual + np.minimum(columns.kv_share, 1.0)
    return crowded


def work_weight(pool: EligibleRanks, situation: ScoringContext) -> Floats:
    """What a second of prefill costs on each rank: its own time there, and the harm that it does to others.

    It moves slowly, so one reckoning serves all the placements of a few engine steps.
    """
    columns, now = situation.columns, situation.now
    if not pool.weighed_at <= now < pool.weighed_at + WEIGHT_LIFE_OVERHEADS * situation.curve.a:
        harm = congestion(situation.contention) + CHURN_WEIGHT * churn(pool, situation) + crowding(columns)
        pool.weight, pool.weighed_at = columns.factor + harm, now
    return pool.weight


def predicted_latency(prospect: CacheHits, situation: ScoringContext) -> Floats:
    work = work_seconds(prospect, situation.curve)
    return wait_seconds(situation) + work * work_weight(prospect.pool, situation)


def kv_cache_affinity(prospect: CacheHits, situation: ScoringContext) -> Floats:
    """Motor's formulas, in tokens, and then in seconds at the model's time for a token."""
    settings, active = situation.affinity, situation.columns.active_tokens
    matched = np.minimum(np.round(prospect.weighted(settings.w_npu, settings.w_cpu, settings.w_disk)), prospect.tokens)
    if matched.max() <= settings.hit_rate_threshold * prospect.tokens:
        return load_balance(prospect, situation)
    prefill = np.maximum(prospect.tokens - settings.overlap_credit * matched, 0.0)
    if settings.mode == "unified":
        return (settings.prefill_load_scale * prefill + settings.load_weight * active) * situation.curve.b
    # Among equally loaded ranks, the gate lets the longer match through.
    least_loaded = np.lexsort((-matched, active + prospect.pool.exclusion_cost))[: settings.load_gate_topn or 2]
    tokens = active + (prospect.tokens + 1.0)
    tokens[least_loaded] = (prospect.tokens - matched + active / (active.max() + 1))[least_loaded]
    return tokens * situation.curve.b


def load_balance(prospect: CacheHits, situation: ScoringContext) -> Floats:
    return situation.columns.active_tokens * situation.curve.b


def round_robin(prospect: CacheHits, situation: ScoringContext) -> Floats:
    """Every rank ties, and ties go by turn."""
    return np.zeros(len(prospect.cached))


def kv_occupancy(pool: EligibleRanks, columns: LoadTable) -> Floats:
    """The cost of a decode rank: the share of its cache in use, or its tokens unless all capacities are known."""
    return (columns.kv_share if pool.capacities_known else columns.kv_tokens) + pool.exclusion_cost


def cheapest(costs: Floats, turn: Floats, count: int) -> list[int]:
    """The cheapest slots, in order. Among equals, the one that has waited longest for a request comes first."""
    if len(costs) <= SORTED_SLOTS or count > SORTED_SLOTS:
        slots: list[int] = np.lexsort((turn, costs))[:count].tolist()
        return slots
    slots, costs = [], costs.copy()
    for _ in range(count):
        slots.append(int(np.where(costs == costs[costs.argmin()], turn, math.inf).argmin()))
        costs[slots[-1]] = math.inf
    return slots


def pick(costs: Floats, turn: Floats) -> int:
    return cheapest(costs, turn, 1)[0]


POLICIES: dict[Policy, Score] = {
    "predicted_latency": predicted_latency,
    "kv_cache_affinity": kv_cache_affinity,
    "load_balance": load_balance,
    "round_robin": round_robin,
}
