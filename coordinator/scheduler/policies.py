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

    table: LoadTable
    speed: PrefillModel
    cache: CacheView
    affinity: KvAffinity
    contention: float
    """The share of the model's recent requests that found their rank busy."""
    now: float


Score = Callable[[CacheHits, ScoringContext], Floats]


def wait_seconds(context: ScoringContext) -> Floats:
    """The work that is running or queued on each rank. A rank whose next first token is late looks ever worse."""
    table, now = context.table, context.now
    free_at = np.maximum(table.busy_until, now)
    if table.late_after.item(table.late_after.argmin()) < now:
        late = np.maximum(now - table.late_after, 0.0)
        free_at = np.maximum(table.busy_until + (1 + LATENESS_WEIGHT) * late, now)
    wait: Floats = free_at - now + table.queued_seconds + table.extra_seconds
    return wait


def matched_tokens(hits: CacheHits) -> Floats:
    """Blocks in a slower tier save less, since they have to be loaded."""
    return hits.weighted(1.0, HOST_TIER_WEIGHT, DISK_TIER_WEIGHT)


def work_seconds(hits: CacheHits, speed: PrefillModel) -> Floats | float:
    """What the uncached tokens would take on a rank of the usual slowdown."""
    cached = matched_tokens(hits) if hits.longest or hits.tiered else 0.0
    fixed_share = min(speed.a / speed.typical_seconds, 1.0)
    token_seconds = max(speed.b, fixed_share * speed.a / WORTH_OVERHEAD_TOKENS)
    return (hits.tokens - cached) * (speed.c * cached + (token_seconds + speed.c * hits.tokens))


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
    crowded: Floats = table.decoding / usual + np.minimum(table.kv_share, 1.0)
    return crowded


def work_weight(eligible: EligibleRanks, context: ScoringContext) -> Floats:
    """What a second of prefill costs on each rank: its own time there, and the harm that it does to others.

    It moves slowly, so one reckoning serves all the placements of a few engine steps.
    """
    table, now = context.table, context.now
    if not eligible.weighed_at <= now < eligible.weighed_at + WEIGHT_LIFE_OVERHEADS * context.speed.a:
        harm = congestion(context.contention) + CHURN_WEIGHT * churn(eligible, context) + crowding(table)
        eligible.weight, eligible.weighed_at = table.factor + harm, now
    return eligible.weight


def predicted_latency(hits: CacheHits, context: ScoringContext) -> Floats:
    work = work_seconds(hits, context.speed)
    return wait_seconds(context) + work * work_weight(hits.eligible, context)


def kv_cache_affinity(hits: CacheHits, context: ScoringContext) -> Floats:
    """Motor's formulas, in tokens, and then in seconds at the model's time for a token."""
    settings, active = context.affinity, context.table.active_tokens
    matched = np.minimum(np.round(hits.weighted(settings.w_npu, settings.w_cpu, settings.w_disk)), hits.tokens)
    if matched.max() <= settings.hit_rate_threshold * hits.tokens:
        return load_balance(hits, context)
    prefill = np.maximum(hits.tokens - settings.overlap_credit * matched, 0.0)
    if settings.mode == "unified":
        return (settings.prefill_load_scale * prefill + settings.load_weight * active) * context.speed.b
    # Among equally loaded ranks, the gate lets the longer match through.
    least_loaded = np.lexsort((-matched, active + hits.eligible.exclusion_cost))[: settings.load_gate_topn or 2]
    tokens = active + (hits.tokens + 1.0)
    tokens[least_loaded] = (hits.tokens - matched + active / (active.max() + 1))[least_loaded]
    return tokens * context.speed.b


def load_balance(hits: CacheHits, context: ScoringContext) -> Floats:
    return context.table.active_tokens * context.speed.b


def round_robin(hits: CacheHits, context: ScoringContext) -> Floats:
    """Every rank ties, and ties go by turn."""
    return np.zeros(len(hits.cached))


def kv_occupancy(eligible: EligibleRanks, table: LoadTable) -> Floats:
    """The cost of a decode rank: the share of its cache in use, or its tokens unless all capacities are known."""
    return (table.kv_share if eligible.capacities_known else table.kv_tokens) + eligible.exclusion_cost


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
