"""Says why a rank was chosen, and what the other candidates offered."""

from collections.abc import Iterable

from coordinator.core.placement import Candidate, Reason
from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.cache_view import CacheView
from coordinator.scheduler.filters import Floats
from coordinator.scheduler.load.ledger import Ledger
from coordinator.scheduler.policies.base import Policy


def reason(hits: CacheHits, slot: int, policy: Policy) -> Reason:
    if hits.request.only_instance is not None and policy.blind_reason != "no_conductor":
        return "previous_response"
    if not policy.uses_cache:
        return policy.blind_reason
    reach = hits.weighted(1.0, 1.0, 1.0)
    longest = hits.longest if reach is hits.planned else reach.max()
    if not longest:
        return "cache_key" if slot == hits.key_slot else "cold" if hits.request.keys else "no_tokens"
    if 2 * reach[slot] <= longest:
        return "load"
    return "content_match" if hits.matched_by_content(slot) or not hits.request.keys else "cache_hit"


def candidates(
    hits: CacheHits, costs: Floats, slots: Iterable[int], ledger: Ledger, cache: CacheView
) -> tuple[Candidate, ...]:
    silent, listed = cache.approximate_slots(), []
    for slot in slots:
        state, cached_tokens = ledger.by_slot[slot], int(hits.announced.item(slot))
        approximate = silent >> slot & 1 == 1
        if by_content := hits.matched_by_content(slot):
            cached_tokens, approximate = by_content, True
        listed.append(Candidate(*state.rank, cached_tokens, state.in_flight, costs.item(slot), approximate))
    return tuple(listed)
