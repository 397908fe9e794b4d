"""What one prompt would find in the cache of each rank, in tokens by slot."""

from dataclasses import dataclass

import numpy as np

from coordinator.core.placement import PlacementRequest, PromptKeys
from coordinator.scheduler.cache_view import CacheView, EarlierTurn, Steps
from coordinator.scheduler.filters import EligibleRanks, Floats
from coordinator.scheduler.load.pending_blocks import PendingBlocks

FEW_SLOTS = 4


@dataclass(slots=True)
class CacheHits:
    """How many tokens of one prompt each eligible rank has."""

    request: PlacementRequest
    eligible: EligibleRanks
    tokens: int
    announced: Floats
    """In device memory, by the rank's events."""
    cached: Floats
    """The same, with the blocks of requests in flight."""
    planned: Floats
    """The same again, with the rest of the prompts that are being sliced. It is `cached` itself if they add nothing."""
    longest: int = 0
    """The highest value in `planned`."""
    host: Floats | None = None
    """How far the host tier reaches, where that is further; likewise `disk`."""
    disk: Floats | None = None
    earlier_turn: EarlierTurn | None = None
    """The best match by content, if one reaches further than the ids. `cached` and `planned` include such matches."""
    by_content: Floats | None = None
    """The values of `cached` that come from them, and 0 for the other slots."""
    key_slot: int | None = None
    """The rank that last served the request's `prompt_cache_key`."""

    @property
    def sharing_ranks(self) -> int:
        """How many ranks work off the queue that the request is in, though a rollout may keep it from some."""
        return len(self.eligible.slots) + len(self.request.passed_over)

    @property
    def tiered(self) -> bool:
        return self.host is not None or self.disk is not None

    def matched_by_content(self, slot: int) -> int:
        return 0 if self.by_content is None else int(self.by_content.item(slot))

    def raise_to(self, slot: int, tokens: int) -> None:
        self.cached[slot], self.planned[slot] = tokens, max(self.planned.item(slot), tokens)
        self.longest = max(self.longest, tokens)

    def weighted(self, device: float, host: float, disk: float) -> Floats:
        """Each token counts once, with the weight of the fastest tier that holds it."""
        reach = self.cached
        matched = reach if device == 1 else reach * device
        for tier, weight in ((self.host, host), (self.disk, disk)):
            if tier is not None:
                further = np.maximum(tier, reach)
                matched = matched + (further - reach) * weight
                reach = further
        return matched


def look_up(
    request: PlacementRequest, eligible: EligibleRanks, cache: CacheView, pending: PendingBlocks, planned: PendingBlocks
) -> CacheHits:
    announced = np.zeros(len(eligible.exclusion_cost))
    hits = CacheHits(request, eligible, max(request.prompt_tokens, 1), announced, announced, announced)
    usable = [keys for keys in request.keys if keys.hashes and keys.dialect in eligible.dialects]
    for keys in usable:
        members = eligible.dialects[keys.dialect]
        match = cache.match(request, keys)
        hits.tokens = max(hits.tokens, keys.tokens)
        hits.longest = max(hits.longest, spread(announced, match.device, members, keys))
        if match.host:
            hits.host = np.zeros_like(announced) if hits.host is None else hits.host
            spread(hits.host, match.host, members, keys)
        if match.disk:
            hits.disk = np.zeros_like(announced) if hits.disk is None else hits.disk
            spread(hits.disk, match.disk, members, keys)
    hits.cached = hits.planned = announced.copy()
    for keys in usable:
        hits.longest = max(hits.longest, pending.extend(hits.cached, eligible.slots, request, keys))
    if planned:
        further = hits.cached.copy()
        for keys in usable:
            if longest := planned.extend(further, eligible.slots, request, keys):
                hits.planned, hits.longest = further, max(hits.longest, longest)
    return hits


def spread(tokens_by_slot: Floats, steps: Steps, members: int, keys: PromptKeys) -> int:
    """Writes each step's tokens to its slots, and returns the most. An engine always computes the last token."""
    max_blocks = (keys.tokens - 1) // keys.block_size
    longest = 0
    for blocks, mask in steps:
        mask &= members
        if not mask:
            continue
        tokens = min(blocks, max_blocks) * keys.block_size
        longest = longest or tokens
        if mask.bit_count() > FEW_SLOTS:
            width = len(tokens_by_slot)
            packed = np.frombuffer(mask.to_bytes((width + 7) // 8, "little"), np.uint8)
            tokens_by_slot[np.unpackbits(packed, count=width, bitorder="little").view(np.bool_)] = tokens
            continue
        while mask:
            slot = mask.bit_length() - 1
            tokens_by_slot[slot] = tokens
            mask ^= 1 << slot
    return longest
