"""Skips the prefill instance when a decode rank would have the first token sooner by itself.

    as a pair   the prefill rank's wait + its prefill + the shortest wait of a decode rank + one step there
    alone       the decode rank's wait + its prefill of what it has not cached

The transfer of KV is left out, since nothing here times it. That errs on the side of the pair.
"""

import math

import numpy as np

from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.filters import EligibleRanks, Floats
from coordinator.scheduler.policies.base import ScoredChoice
from coordinator.scheduler.selection import LISTED_CANDIDATES, Selector

MOST_STALL_STEPS = 4.0
"""A prompt may hold up the rank's running replies by this many steps. Sparing them is why fleets are split."""
MOST_KV_SHARE = 0.9
LEAST_SAMPLES = 32
"""The rule sets the fixed time of a step against the time for tokens, and a few prefills cannot tell the two apart."""

_HANDOFF = "nixl"
"""SGLang's decode instances refuse a whole request, and vllm-ascend's are tuned for decoding alone."""


def sooner_alone(selector: Selector, pair: ScoredChoice) -> ScoredChoice | None:
    """The decode rank to send the whole request to instead, if there is one."""
    hits, context, prefill = pair.hits, pair.context, pair.state
    if not (selector.settings.skip_prefill and selector.policy.queues) or prefill.speed.samples < LEAST_SAMPLES:
        return None
    if hits.request.only_instance is not None:
        return None
    own_seconds = pair.own_seconds()
    waits = context.table.wait_seconds(own_seconds, context.now)
    best = None
    for (handoff, _), decoders in hits.eligible.decoders.items():
        if handoff != _HANDOFF:
            continue
        first_step = (waits + context.table.factor * prefill.speed.a + decoders.exclusion_cost).min()
        choice = _best_alone(selector, pair, decoders, waits)
        seconds = choice.costs.item(choice.state.slot)
        if seconds < waits.item(prefill.slot) + own_seconds + first_step and (best is None or seconds < best[0]):
            best = seconds, choice
    return best and best[1]


def _best_alone(selector: Selector, pair: ScoredChoice, decoders: EligibleRanks, waits: Floats) -> ScoredChoice:
    table, speed = pair.context.table, pair.state.speed
    hits = selector.look_up_among(pair.hits.request, decoders)
    _forget_uncertain_hits(selector, hits)
    token_seconds = (hits.tokens - hits.cached) * (speed.b + speed.c * (hits.tokens + hits.cached))
    harmless = (token_seconds <= MOST_STALL_STEPS * speed.a) & (table.kv_share < MOST_KV_SHARE) & (table.room > 0)
    costs = np.where(harmless, waits + table.factor * (speed.a + token_seconds), math.inf) + decoders.exclusion_cost
    slots = [
        slot for slot in table.cheapest(costs, min(LISTED_CANDIDATES, len(decoders.slots))) if costs[slot] < math.inf
    ]
    slots = slots or [next(iter(decoders.slots.values()))]
    return ScoredChoice(hits, pair.context, costs, slots, selector.ledger.by_slot[slots[0]])


def _forget_uncertain_hits(selector: Selector, hits: CacheHits) -> None:
    """A hit that fails would have a decode rank compute a long prompt, so only sure ones count."""
    if not hits.longest:
        return
    uncertain = selector.cache.approximate_slots() | selector.cache.hybrid_slots()
    for slot in np.flatnonzero(hits.cached).tolist():
        instance = selector.ledger.by_slot[slot].instance
        if uncertain >> slot & 1 or instance is None or not instance.can_pin(hits.request.route):
            hits.cached[slot] = 0
