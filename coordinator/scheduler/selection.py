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
    prospect: CacheHits
    situation: ScoringContext
    costs: Floats
    best_slots: list[int]
    account: RankState
    """The choice so far."""

    def own_seconds(self) -> float:
        tokens, cached = self.prospect.tokens, self.prospect.cached.item(self.account.slot)
        return self.account.seconds(tokens - cached, attention_pairs(tokens, cached))


class Selector:
    def __init__(self, settings: Scheduling, cache: CacheView, score: Score | None) -> None:
        self.ledger = Ledger()
        self._cache = cache
        self._overlay = PendingBlocks()
        self.bookings = Reservations(self.ledger, self._overlay, cache)
        self._pools = RankFilter((), {}, self.ledger.width)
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
        self._contention = {model: self._contention.get(model, 0.0) for model in self.ledger.curves}
        self._pools = RankFilter(instances, slots, self.ledger.width)

    def expire(self, now: float) -> None:
        self._overlay.expire(now)
        self.ledger.expire_reports(now)

    def quote(self, demand: PlacementRequest, now: float, listed: int = LISTED_CANDIDATES) -> ScoredChoice | None:
        pool = self._pools.for_demand(demand)
        if pool is None:
            return None
        ledger, columns = self.ledger, self.ledger.columns
        prospect = look_up(demand, pool, self._cache, self._overlay)
        curve, contention = ledger.curves[demand.model], self._contention[demand.model]
        situation = ScoringContext(columns, curve, self._cache, self.settings.kv_affinity, contention, now)
        costs = self._score(prospect, situation) + pool.exclusion_cost
        best_slots = policies.cheapest(costs, columns.turn, min(listed, len(pool.slots)))
        slot = best_slots[0]
        passed_over = prospect.cached.item(slot) < prospect.longest or prospect.tiered
        if self.predicting and passed_over and not columns.sequences[pool.exclusion_cost == 0].any():
            # On an idle fleet the longest match wins, whatever has been learnt about speeds and evictions.
            matched = policies.matched_tokens(prospect)
            slot = pick(np.where(matched == matched.max(), costs, math.inf), columns.turn)
        return ScoredChoice(prospect, situation, costs, best_slots, ledger.by_slot[slot])

    def spread(self, quote: ScoredChoice) -> None:
        """Moves the request to a free rank if the users of its prefix have waited long enough to pay for a copy."""
        prospect, home, now = quote.prospect, quote.account, quote.situation.now
        if not home.prefilling or not self.predicting:
            return
        cached = int(prospect.cached.item(home.slot))
        waiting = home.idle_at - now + home.columns.queued_seconds.item(home.slot)
        keys = self.bookings.keys_for(home, prospect.demand)
        # Waiting for blocks that are still being computed is no loss: any other rank would have to compute them too.
        if waiting <= 0 or keys is None or not cached or prospect.announced.item(home.slot) < cached:
            return
        waits = policies.wait_seconds(quote.situation) + prospect.pool.exclusion_cost
        other = self.ledger.by_slot[pick(waits, home.columns.turn)]
        price = quote.costs.item(other.slot) - quote.costs.item(home.slot)
        if price <= 0 or prospect.cached.item(other.slot) >= cached or waits.item(other.slot) >= waiting:
            return
        prefix = hash(keys.hashes[: cached // keys.block_size * HASH_BYTES])
        if self._hot.earns_copy(prefix, waiting - waits.item(other.slot), price, now) and other.idle_at <= now:
            self._hot.copied(prefix)
            quote.account = other

    def may_hold(self, quote: ScoredChoice) -> bool:
        """Holding a request back takes a learnt speed, a rank that can be pinned, and word of when prefills end."""
        account, demand = quote.account, quote.prospect.demand
        if not self.predicting or not account.curve.trusted or demand.route == "other":
            return False
        if account.instance is None or not account.instance.can_pin(demand.route):
            return False
        reports_first_token = demand.streamed or bool(quote.prospect.pool.decoders)
        return reports_first_token or not self._cache.approximate_slots() >> account.slot & 1

    def commit(self, key: Hashable, quote: ScoredChoice, queued_seconds: float) -> Placement:
        placement = self.describe(quote, queued_seconds)
        waits = queued_seconds > 0 or quote.account.busy_until > quote.situation.now
        model = quote.prospect.demand.model
        self._contention[model] += (waits - self._contention[model]) / CONTENTION_MEMORY_REQUESTS
        by_cache = self.settings.policy in ("predicted_latency", "kv_cache_affinity")
        credit_tokens = placement.cached_tokens if by_cache else 0
        ticket = self.bookings.open(key, quote.prospect.demand, placement, credit_tokens, quote.situation.now)
        ticket.promised_tokens = placement.candidates[0].cached_tokens
        return placement

    def describe(self, quote: ScoredChoice, queued_seconds: float) -> Placement:
        ledger, prospect, account = self.ledger, quote.prospect, quote.account
        decode_rank = None
        if prospect.pool.decoders and account.instance is not None:
            occupancy = policies.kv_occupancy(prospect.pool.decoders[pairing(account.instance)], ledger.columns)
            decode_rank = ledger.by_slot[pick(occupancy, ledger.columns.turn)].rank
        keys = self.bookings.keys_for(account, prospect.demand)
        slots = [account.slot, *(slot for slot in quote.best_slots if slot != account.slot)]
        return Placement(
            account.rank,
            explain.reason(prospect, account.slot, self.settings.policy),
            int(prospect.cached.item(account.slot)),
            decode_rank,
            explain.miss_cause(prospect, account.slot, keys, ledger, self._cache),
            queued_seconds,
            explain.candidates(prospect, quote.costs, slots, ledger, self._cache),
        )
