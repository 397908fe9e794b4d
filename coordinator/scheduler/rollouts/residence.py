"""Tells a turn of a conversation from the start of a new one, and finds the instances that hold it.

Both may have a long match. But many prompts part ways at the end of a system prompt, so a match that goes no further
than such a fork is not the conversation's own.
"""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from coordinator.core.blocks import HASH_BYTES
from coordinator.core.placement import PromptKeys
from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.cache_view import CacheView
from coordinator.scheduler.load.ledger import Ledger
from coordinator.scheduler.load.reservations import keys_for

SHARED_WAYS = 3
"""A fork with this many ways ends a shared prefix, as does the prompt's first fork. A conversation has later forks of
two ways by itself, wherever a turn does not repeat the last reply token for token."""
MAX_REMEMBERED = 4096


class Residence(NamedTuple):
    """Where a conversation is cached."""

    instances: frozenset[str]
    own_tokens: int
    """What it has there beyond the prefix that it shares with others."""
    keys: PromptKeys | None
    """The blocks that matched. None if it was recognised by its content."""


class _WentOn(NamedTuple):
    """How recent prompts went on after one matched prefix."""

    ways: frozenset[bytes | int] = frozenset()
    """Each is a next block, or the tail of a prompt that has none."""
    most_tokens: int = 0
    """Of the longest of those prompts."""


class Residences:
    """Looks up the residence of a request's conversation."""

    def __init__(self, ledger: Ledger, cache: CacheView) -> None:
        self._ledger = ledger
        self._cache = cache
        self._went_on: OrderedDict[int, _WentOn] = OrderedDict()
        """By matched prefix. It shows a fork before the events do, and one within the last block, which has none."""
        self._prompts: OrderedDict[int, None] = OrderedDict()
        """Hashes of recent prompts, whose next turns may come before their events do."""

    def find(self, hits: CacheHits, remember: bool) -> Residence | None:
        """None for a new conversation, or one that no eligible rank has any more."""
        reach = hits.cached if self._follows_recent_prompt(hits, remember) else hits.announced
        for further in (hits.host, hits.disk, hits.by_content):
            reach = reach if further is None else np.maximum(reach, further)
        if not (tokens := int(reach.max())):
            return None
        holders = [self._ledger.by_slot[slot] for slot in np.flatnonzero(reach == tokens).tolist()]
        instances, request = frozenset(state.rank[0] for state in holders), hits.request
        keys = keys_for(holders[0], request, self._cache)
        if keys is None or hits.matched_by_content(holders[0].slot) == tokens:
            return Residence(instances, tokens, None) if request.content and request.content.follow_up else None
        blocks = tokens // keys.block_size
        matched = keys.hashes[: blocks * HASH_BYTES]
        forks = self._cache.forks(request, keys)
        if (ways := self._recent_ways(matched, keys, remember)) > forks.get(blocks, 1):
            forks[blocks] = ways
        first = min(forks, default=0)
        shared = max((depth for depth, ways in forks.items() if ways >= SHARED_WAYS), default=first)
        if blocks <= shared:
            return None
        own_tokens = (blocks - shared) * keys.block_size
        return Residence(instances, own_tokens, PromptKeys(keys.dialect, keys.block_size, tokens, matched))

    def _follows_recent_prompt(self, hits: CacheHits, remember: bool) -> bool:
        """Whether its longest match is all of a recent prompt. Any less, of one in flight, is only a shared start."""
        tokens, all_keys = int(hits.cached.max()), hits.request.keys
        follows = any(hash(keys.hashes[: tokens // keys.block_size * HASH_BYTES]) in self._prompts for keys in all_keys)
        for keys in all_keys if remember else ():
            self._prompts[hash(keys.hashes)] = None
            if len(self._prompts) > MAX_REMEMBERED:
                self._prompts.popitem(last=False)
        return follows

    def _recent_ways(self, matched: bytes, keys: PromptKeys, remember: bool) -> int:
        """In how many other ways recent prompts with the same match went on."""
        ways, most_tokens = self._went_on.get(prefix := hash(matched), _WentOn())
        next_block = keys.hashes[len(matched) : len(matched) + HASH_BYTES]
        way = next_block or keys.tail
        if remember and way and len(ways) < SHARED_WAYS:
            # Short turns of one conversation differ in their tails too, but each is longer than the last.
            may_be_next_turn = not next_block and keys.tokens > most_tokens
            self._went_on[prefix] = _WentOn(ways if may_be_next_turn else ways | {way}, max(most_tokens, keys.tokens))
            if len(self._went_on) > MAX_REMEMBERED:
                self._went_on.popitem(last=False)
        return len(ways - {way})
