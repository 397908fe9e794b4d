"""Filter, score and pick for one request, and the reservation that follows."""

from collections.abc import Hashable, Sequence

from coordinator.config.schema import Scheduling
from coordinator.core.fleet import Instance
from coordinator.core.placement import MISS_FIELDS, Placement, PlacementRequest
from coordinator.scheduler import explain
from coordinator.scheduler.cache_hits import CacheHits, look_up
from coordinator.scheduler.cache_view import CacheView
from coordinator.scheduler.content_hits import add_content_hits, follow_cache_key
from coordinator.scheduler.filters import EligibleRanks, RankFilter, pairing
from coordinator.scheduler.load.ledger import Ledger
from coordinator.scheduler.load.pending_blocks import PendingBlocks
from coordinator.scheduler.load.rank_state import RankState, Reservation
from coordinator.scheduler.load.reservations import Reservations, keys_for
from coordinator.scheduler.miss_causes import MissCauses
from coordinator.scheduler.policies import POLICIES
from coordinator.scheduler.policies.base import Policy, ScoredChoice, ScoringContext
from coordinator.scheduler.shadow import Shadow

LISTED_CANDIDATES = 3
CONTENTION_MEMORY_REQUESTS = 100


class Selector:
    """Chooses a rank for a request by the policy, and reserves it. It knows nothing of the queue."""

    def __init__(self, settings: Scheduling, cache: CacheView, policy: Policy | None) -> None:
        self.ledger = Ledger()
        self.cache = cache
        self._miss_causes = MissCauses(self.ledger, cache)
        self._pending = PendingBlocks()
        self.planned = PendingBlocks()
        """The whole prompts of the requests that are being sliced."""
        self.reservations = Reservations(self.ledger, self._pending, cache)
        self._filter = RankFilter((), {}, self.ledger.width)
        self._contention: dict[str, float] = {}
        self._given_policy = policy
        self.settings = settings
        self.policy = policy or POLICIES[settings.policy](settings)
        self.shadow = Shadow(POLICIES[settings.shadow_policy](settings)) if settings.shadow_policy else None

    def configure(self, settings: Scheduling) -> None:
        before, self.settings = self.settings, settings
        if settings == before:
            return
        self.policy = self._given_policy or POLICIES[settings.policy](settings)
        if settings.shadow_policy is None:
            self.shadow = None
        elif self.shadow and settings.shadow_policy == before.shadow_policy:
            self.shadow.policy = POLICIES[settings.shadow_policy](settings)
        else:
            self.shadow = Shadow(POLICIES[settings.shadow_policy](settings))

    def set_fleet(self, instances: Sequence[Instance], now: float) -> None:
        ranks = [(instance.id, rank.dp_rank) for instance in instances for rank in instance.ranks]
        slots = {rank: self.cache.slot(rank) for rank in ranks}
        self.ledger.set_fleet(instances, slots, now)
        self._miss_causes.set_fleet(instances)
        self._contention = {model: self._contention.get(model, 0.0) for model in self.ledger.speeds}
        self._filter = RankFilter(instances, slots, self.ledger.width)

    def expire(self, now: float) -> None:
        self._pending.expire(now)
        self.ledger.expire_reports(now)

    def look_up(self, request: PlacementRequest) -> CacheHits | None:
        """None if no rank can take the request."""
        eligible = self._filter.for_request(request)
        if eligible is None:
            return None
        hits = self.look_up_among(request, eligible)
        if request.content is not None and (conversations := self.cache.conversations) is not None:
            add_content_hits(hits, request.content, self.cache, conversations)
        return hits

    def look_up_among(self, request: PlacementRequest, eligible: EligibleRanks) -> CacheHits:
        return look_up(request, eligible, self.cache, self._pending, self.planned)

    def choose(self, hits: CacheHits, now: float, listed: int = LISTED_CANDIDATES) -> ScoredChoice:
        ledger, table, model = self.ledger, self.ledger.table, hits.request.model
        context = ScoringContext(table, ledger.by_slot, ledger.speeds[model], self.cache, self._contention[model], now)
        costs = self.policy.score(hits, context) + hits.eligible.exclusion_cost
        if table.full_ranks and self.policy.queues:
            costs += table.wait_for_room(hits.request)
        best_slots = table.cheapest(costs, min(listed, len(hits.eligible.slots)))
        choice = ScoredChoice(hits, context, costs, best_slots, ledger.by_slot[best_slots[0]])
        choice.state = self.policy.pick(choice)
        if hits.key_slot is not None and self.policy.uses_cache:
            follow_cache_key(choice, hits.key_slot)
        return choice

    def may_hold(self, choice: ScoredChoice) -> bool:
        """Holding a request back takes a learnt speed, a rank that can be pinned, and word of when prefills end."""
        state, request = choice.state, choice.hits.request
        if not self.policy.queues or not state.speed.trusted or request.route == "other":
            return False
        if state.instance is None or not state.instance.can_pin(request.route):
            return False
        reports_first_token = request.streamed or bool(choice.hits.eligible.decoders)
        return reports_first_token or not self.cache.approximate_slots() >> state.slot & 1

    def is_full_for(self, hits: CacheHits, state: RankState) -> bool:
        """Whether the request must wait for a reply to end on this rank, or on one of the decode ranks after it."""
        route, instance = hits.request.route, state.instance
        if not self.policy.queues or route == "other" or instance is None or not instance.can_pin(route):
            return False
        decoders = hits.eligible.decoders.get(pairing(instance))
        return state.admission.room <= 0 or (decoders is not None and state.table.with_room(decoders) is None)

    def count_contention(self, choice: ScoredChoice, queued: bool) -> None:
        """Call it once for each request, just before its first work is reserved."""
        waits, model = queued or choice.state.busy_until > choice.context.now, choice.hits.request.model
        self._contention[model] += (waits - self._contention[model]) / CONTENTION_MEMORY_REQUESTS

    def commit(self, key: Hashable, choice: ScoredChoice, queued_seconds: float) -> Placement:
        placement = self.describe(choice, queued_seconds)
        credit_tokens = placement.cached_tokens if self.policy.uses_cache else 0
        reservation = self.reservations.open(key, choice.hits.request, placement, credit_tokens, choice.context.now)
        reservation.promised_tokens = int(choice.hits.announced.item(choice.state.slot))
        if choice.hits.earlier_turn is not None:
            # The rank will not announce the blocks that we have hashes for, or not as the prompt's last.
            reservation.watched = False
        self.remember(key, reservation, placement)
        return placement

    def remember(self, key: Hashable, reservation: Reservation, placement: Placement) -> None:
        """Lets the requests that extend this one find its rank."""
        request, instance = reservation.request, reservation.state.instance
        if request.content is not None and instance is not None and (conversations := self.cache.conversations):
            keys, now = reservation.keys, reservation.sent
            conversations.sent(key, placement.rank, instance, request, keys, placement.cached_tokens, now)

    def describe(self, choice: ScoredChoice, queued_seconds: float) -> Placement:
        ledger, hits, state = self.ledger, choice.hits, choice.state
        decode_rank = None
        if hits.eligible.decoders and state.instance is not None:
            decoders = hits.eligible.decoders[pairing(state.instance)]
            in_use = ledger.table.kv_share if decoders.capacities_known else ledger.table.kv_tokens
            roomy = ledger.table.with_room(decoders) if ledger.table.full_ranks else None
            costs = in_use + (decoders.exclusion_cost if roomy is None else roomy)
            decode_rank = ledger.by_slot[ledger.table.cheapest(costs)[0]].rank
        slots = [state.slot, *(slot for slot in choice.best_slots if slot != state.slot)]
        reason = explain.reason(hits, state.slot, self.policy)
        keys = keys_for(state, hits.request, self.cache)
        cause = None if reason == "no_conductor" else self._miss_causes.find(hits, state.slot, keys)
        miss_cause, miss_detail = MISS_FIELDS[cause]
        return Placement(
            state.rank,
            reason,
            int(hits.cached.item(state.slot)),
            decode_rank,
            miss_cause,
            queued_seconds,
            explain.candidates(hits, choice.costs, slots, ledger, self.cache),
            miss_detail=miss_detail,
            rendering_differs=hits.earlier_turn.differs if hits.earlier_turn else None,
        )
