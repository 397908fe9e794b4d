"""Adds to a prompt's exact matches what is known from its content, and follows its `prompt_cache_key`."""

import numpy as np
from msgspec.structs import replace

from coordinator.core.content import Content
from coordinator.scheduler.cache_hits import CacheHits, spread
from coordinator.scheduler.cache_view import CacheView, ConversationView, EarlierTurn
from coordinator.scheduler.filters import Floats
from coordinator.scheduler.policies.base import ScoredChoice

MOST_MORE_REQUESTS = 4
"""A cache key is not followed to a rank that has more open requests than the best one by this many and a quarter."""


def add_content_hits(hits: CacheHits, content: Content, cache: CacheView, conversations: ConversationView) -> None:
    request, eligible = hits.request, hits.eligible
    if content.cache_key is not None and (rank := conversations.rank_of_key(request, content.cache_key)):
        hits.key_slot = eligible.slots.get(rank)
    if not (turns := conversations.earlier_turns(request, content)):
        return
    found = np.zeros_like(hits.announced)
    for turn in turns:
        if turn.keys is None:
            if (slot := eligible.slots.get(turn.rank)) is not None:
                found[slot] = max(found.item(slot), turn.tokens)
        elif members := eligible.dialects.get(turn.keys.dialect):
            match = cache.match(request, turn.keys)
            spread(device := np.zeros_like(found), match.device, members, turn.keys)
            np.maximum(found, device, out=found)
            for name, steps in (("host", match.host), ("disk", match.disk)):
                if steps:
                    spread(tier := np.zeros_like(found), steps, members, turn.keys)
                    setattr(hits, name, tier if getattr(hits, name) is None else np.maximum(tier, getattr(hits, name)))
    _take(hits, turns[0], found)


def _take(hits: CacheHits, best: EarlierTurn, found: Floats) -> None:
    # The engine's count of the earlier turn is better than our estimate.
    hits.tokens = max(best.prompt_tokens, int(max(found.max(), hits.longest)) + 1)
    hits.request = replace(hits.request, prompt_tokens=hits.tokens)
    hits.earlier_turn, hits.by_content = best, np.where(found > hits.cached, found, 0.0)
    np.maximum(hits.cached, found, out=hits.cached)
    np.maximum(hits.planned, found, out=hits.planned)
    hits.longest = max(hits.longest, int(found.max()))


def follow_cache_key(choice: ScoredChoice, key_slot: int) -> None:
    """The key is only a hint: it promises no tokens, and gives way to a longer match and to load."""
    hits, best, hinted = choice.hits, choice.state, choice.context.by_slot[key_slot]
    reach = hits.weighted(1.0, 1.0, 1.0)
    if reach.item(key_slot) < reach.item(best.slot) or hinted.in_flight > 1.25 * best.in_flight + MOST_MORE_REQUESTS:
        return
    waits = choice.context.table.wait_seconds(own_seconds := choice.own_seconds(), choice.context.now)
    if waits.item(key_slot) - waits.item(best.slot) <= own_seconds:
        choice.state = hinted
