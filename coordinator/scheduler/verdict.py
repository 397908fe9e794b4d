"""Says why a rank was chosen and why the rest of the prompt missed the cache."""

import math

import numpy as np

from coordinator.config.schema import Policy
from coordinator.scheduler.cache_view import CacheView
from coordinator.scheduler.ledger import Ledger
from coordinator.scheduler.pools import Floats
from coordinator.scheduler.prospect import Prospect
from coordinator.scheduler.types import HASH_BYTES, Candidate, MissCause, PromptKeys, Reason


def reason(prospect: Prospect, slot: int, policy: Policy) -> Reason:
    if prospect.demand.only_instance is not None:
        return "previous_response"
    if policy == "round_robin":
        return "round_robin"
    if policy == "load_balance":
        return "load"
    if not prospect.demand.keys:
        return "no_tokens"
    reach = prospect.weighted(1.0, 1.0, 1.0)
    longest = prospect.longest if reach is prospect.cached else reach.max()
    if not longest:
        return "cold"
    return "cache_hit" if 2 * reach[slot] > longest else "load"


def miss_cause(
    prospect: Prospect, slot: int, keys: PromptKeys | None, ledger: Ledger, cache: CacheView
) -> MissCause | None:
    """The cause of the first block that the rank lacks. None if it lacks none, or the request has no tokens."""
    if keys is None:
        instance = ledger.by_slot[slot].instance
        return "tokenizer_disagreement" if instance and instance.token_source == "none" else None
    cached = int(prospect.cached[slot])
    block = cached // keys.block_size
    if block >= min(len(keys.hashes) // HASH_BYTES, (keys.tokens - 1) // keys.block_size):
        return None
    if prospect.longest > cached:
        return "traded_for_load"
    if cache.approximate_slots() >> slot & 1:
        return "silent_rank"
    return "evicted" if cache.was_evicted(prospect.demand, keys, block) else "new_prefix"


def candidates(
    prospect: Prospect, costs: Floats, chosen: int, ledger: Ledger, cache: CacheView, limit: int | None
) -> tuple[Candidate, ...]:
    """The chosen rank, then the others from the cheapest on."""
    others = costs.copy()
    others[chosen] = math.inf
    slots = [chosen]
    if limit is None:
        slots += np.argsort(others, kind="stable")[: len(prospect.pool.slots) - 1].tolist()
    else:
        for _ in range(min(limit, len(prospect.pool.slots)) - 1):
            slots.append(int(others.argmin()))
            others[slots[-1]] = math.inf
    silent = cache.approximate_slots()
    return tuple(
        Candidate(
            *ledger.by_slot[slot].rank,
            int(prospect.announced.item(slot)),
            ledger.by_slot[slot].in_flight,
            costs.item(slot),
            bool(silent >> slot & 1),
        )
        for slot in slots
    )
