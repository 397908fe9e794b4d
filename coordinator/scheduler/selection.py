"""Filter, score and pick for one request, and the reservation that follows."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from coordinator.config.schema import Scheduling
from coordinator.core.blocks import HASH_BYTES
from coordinator.core.fleet import Instance
from coordinator.core.placement import Placement, PlacementRequest
from coordinator.scheduler import explain, policies
from coordinator.scheduler.cache_hits import CacheHits, look_up
from coordinator.scheduler.cache_view import CacheView
from coordinator.scheduler.filters import Floats, RankFilter, pairing
from coordinator.scheduler.hot_prefixes import HotPrefixes
from coordinator.scheduler.load.ledger import Ledger
from coordinator.scheduler.load.pending_blocks import PendingBlocks
from coordinator.scheduler.load.rank_state import RankState
from coordinator.scheduler.load.reservations import Reservations
from coordinator.scheduler.load.speed import attention_pairs
from coordinator.scheduler.policies import POLICIES, Score, ScoringContext, pick
from coordinator.scheduler.shadow import Shadow

LISTED_CANDIDATES = 3
CONTENTION_MEMORY_REQUESTS = 100


@dataclass(slots=True)
class ScoredChoice:
    hits: CacheHits
    context: ScoringContext
    costs: Floats
    best_slots: list[int]
    state: RankState
    """The choice so far."""

    def own_seconds(self) -> float:
        tokens, cached = self.hits.tokens, self.hits.cached.item(self.state.slot)
        return self.state.seconds(tokens - cached, attention_pairs(tokens, cached))


class Selector:
    def __init__(self, settings: Scheduling, cache: CacheView, score: Score | None) -> None:
        self.ledger = Ledger()
        self._cache = cache
        self._pending = PendingBlocks()
        self.reservations = Reservations(self.ledger, self._pending, cache)
        self._filter = RankFilter((), {}, self.ledger.width)
        self._hot = HotPrefixes()
        self._contention: dict[str, float] = {}
        self._foreign_score = score
        self.shadow: Shadow | None = None
        self.settings = Scheduling()
        self.configure(settings)

    def configure(self, settings: Scheduling) -> None:
        if settings.shadow_policy != self.settings.shadow_policy:
            self.shadow = Shadow(POLICIES[settings.shadow_policy]) if settings.shadow_policy else None
        self.settings = settings
        self._score = self._foreign_score or POLICIES[settings.policy]
        self.predicting = self._foreign_score is None and settings.policy == "predicted_latency"

    def set_fleet(self, instances: Sequence[Instance]) -> None:
        ranks = [(instance.id, rank.dp_rank) for instance in instances for rank in instance.ranks]
        slots = {rank: self._cache.slot(rank) for rank in ranks}
        self.ledger.set_fleet(instances, slots)
        self._contention = {model: self._contention.get(model, 0.0) for model in self.ledger.speeds}
        self._filter = RankFilter(instances, slots, self.ledger.width)

    def expire(self, now: float) -> None:
        self._pending.expire(now)
        self.ledger.expire_reports(now)

    def choose(self, request: PlacementRequest, now: float, listed: int = LISTED_CANDIDATES) -> ScoredChoice | None:
        eligible = self._filter.for_request(request)
        if eligible is None:
            return None
        ledger, table = self.ledger, self.ledger.table
        hits = look_up(request, eligible, self._cache, self._pending)
        speed, contention = ledger.speeds[request.model], self._contention[request.model]
        context = ScoringContext(table, speed, self._cache, self.settings.kv_affinity, contention, now)
        costs = self._score(hits, context) + eligible.exclusion_cost
        best_slots = policies.cheapest(costs, table.turn, min(listed, len(eligible.slots)))
        slot = best_slots[0]
        passed_over = hits.cached.item(slot) < hits.longest or hits.tiered
        if self.predicting and passed_over and not table.sequences[eligible.exclusion_cost == 0].any():
            # On an idle fleet the longest match wins, whatever has been learnt about speeds and evictions.
            matched = policies.matched_tokens(hits)
            slot = pick(np.where(matched == matched.max(), costs, math.inf), table.turn)
        return ScoredChoice(hits, context, costs, best_slots, ledger.by_slot[slot])

    def spread(self, choice: ScoredChoice) -> None:
        """Moves the request to a free rank if the users of its prefix have waited long enough to pay for a copy."""
        hits, home, now = choice.hits, choice.state, choice.context.now
        if not home.prefilling or not self.predicting:
            return
        cached = int(hits.cached.item(home.slot))
        waiting = home.idle_at - now + home.table.queued_seconds.item(home.slot)
        keys = self.reservations.keys_for(home, hits.request)
        # Waiting for blocks that are still being computed is no loss: any other rank would have to compute them too.
        if waiting <= 0 or keys is None or not cached or hits.announced.item(home.slot) < cached:
            return
        waits = policies.wait_seconds(choice.context) + hits.eligible.exclusion_cost
        other = self.ledger.by_slot[pick(waits, home.table.turn)]
        price = choice.costs.item(other.slot) - choice.costs.item(home.slot)
        if price <= 0 or hits.cached.item(other.slot) >= cached or waits.item(other.slot) >= waiting:
            return
        prefix = hash(keys.hashes[: cached // keys.block_size * HASH_BYTES])
        if self._hot.earns_copy(prefix, waiting - waits.item(other.slot), price, now) and other.idle_at <= now:
            self._hot.copied(prefix)
            choice.state = other

    def may_hold(self, choice: ScoredChoice) -> bool:
        """Holding a request back takes a learnt speed, a rank that can be pinned, and word of when prefills end."""
        state, request = choice.state, choice.hits.request
        if not self.predicting or not state.speed.trusted or request.route == "other":
            return False
        if state.instance is None or not state.instance.can_pin(request.route):
            return False
        reports_first_token = request.streamed or bool(choice.hits.eligible.decoders)
        return reports_first_token or not self._cache.approximate_slots() >> state.slot & 1

    def commit(self, key: Hashable, choice: ScoredChoice, queued_seconds: float) -> Placement:
        placement = self.describe(choice, queued_seconds)
        waits = queued_seconds > 0 or choice.state.busy_until > choice.context.now
        model = choice.hits.request.model
        self._contention[model] += (waits - self._contention[model]) / CONTENTION_MEMORY_REQUESTS
        by_cache = self.settings.policy in ("predicted_latency", "kv_cache_affinity")
        credit_tokens = placement.cached_tokens if by_cache else 0
        reservation = self.reservations.open(key, choice.hits.request, placement, credit_tokens, choice.context.now)
        reservation.promised_tokens = placement.candidates[0].cached_tokens
        return placement

    def describe(self, choice: ScoredChoice, queued_seconds: float) -> Placement:
        ledger, hits, state = self.ledger, choice.hits, choice.state
        decode_rank = None
        if hits.eligible.decoders and state.instance is not None:
            occupancy = policies.kv_occupancy(hits.eligible.decoders[pairing(state.instance)], ledger.table)
            decode_rank = ledger.by_slot[pick(occupancy, ledger.table.turn)].rank
        keys = self.reservations.keys_for(state, hits.request)
        slots = [state.slot, *(slot for slot in choice.best_slots if slot != state.slot)]
        return Placement(
            state.rank,
            explain.reason(hits, state.slot, self.settings.policy),
            int(hits.cached.item(state.slot)),
            decode_rank,
            explain.miss_cause(hits, state.slot, keys, ledger, self._cache),
            queued_seconds,
            explain.candidates(hits, choice.costs, slots, ledger, self._cache),
        )
