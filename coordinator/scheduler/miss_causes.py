"""Says why the rest of a prompt missed the cache."""

from collections.abc import Iterable

from coordinator.core.fleet import Instance
from coordinator.core.placement import AnyMissCause, PromptKeys
from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.cache_view import CacheView, EarlierTurn
from coordinator.scheduler.load.ledger import Ledger


class MissCauses:
    """Finds the cause of a miss from what the ranks hold, what they have lost, and which are out of service."""

    def __init__(self, ledger: Ledger, cache: CacheView) -> None:
        self._ledger = ledger
        self._cache = cache
        self._cordoned: dict[str, int] = {}
        """By model, a mask of the ranks that an operator has taken out; likewise `_down`, for those that failed."""
        self._down: dict[str, int] = {}

    def set_fleet(self, instances: Iterable[Instance]) -> None:
        self._cordoned, self._down = {}, {}
        for instance in instances:
            taken_out = instance.state in ("cordoned", "draining") or instance.drain_ends is not None
            masks = self._cordoned if taken_out else self._down
            for rank in instance.ranks:
                if instance.role != "decode" and (taken_out or instance.state != "serving" or not rank.available):
                    bit = 1 << self._cache.slot((instance.id, rank.dp_rank))
                    masks[instance.model] = masks.get(instance.model, 0) | bit

    def find(self, hits: CacheHits, slot: int, keys: PromptKeys | None) -> AnyMissCause | None:
        """The cause of the first block that the rank lacks. A hit that lacks only its own new tail has none."""
        if hits.earlier_turn is not None and hits.earlier_turn.tokens > hits.announced.max():
            return self._by_content(hits, slot, hits.earlier_turn)
        if keys is None:
            instance = self._ledger.by_slot[slot].instance
            distrusted = instance is not None and instance.token_source != "local" and hits.request.route != "other"
            return "tokenizer_disagreement" if distrusted else None
        cached = int(hits.cached[slot])
        block = cached // keys.block_size
        if block >= keys.max_hit_blocks:
            return None
        if (self._cordoned or self._down or hits.request.avoid) and (cause := self._out_of_service(hits, keys)):
            return cause
        if hits.longest > hits.planned.item(slot):
            return "traded_for_load"
        if loss := self._cache.how_lost(hits.request, keys, block):
            return loss
        if 2 * cached >= keys.tokens:
            return None
        return "silent_rank" if self._cache.approximate_slots() >> slot & 1 else "new_prefix"

    def _by_content(self, hits: CacheHits, slot: int, earlier: EarlierTurn) -> AnyMissCause | None:
        cached, keys = int(hits.cached[slot]), earlier.keys
        if keys is not None and (cause := self._out_of_service(hits, keys)):
            return cause
        if hits.longest > hits.planned.item(slot):
            return "traded_for_load"
        if keys is not None and (loss := self._cache.how_lost(hits.request, keys, cached // keys.block_size)):
            return loss
        return None if 2 * cached >= hits.tokens else "new_prefix"

    def _out_of_service(self, hits: CacheHits, keys: PromptKeys) -> AnyMissCause | None:
        """If a rank that could not be chosen has more of the prompt than any that could."""
        request, ranks = hits.request, self._ledger.ranks
        cordoned, down = self._cordoned.get(request.model, 0), self._down.get(request.model, 0)
        for rank in request.avoid:
            if rank in ranks and ranks[rank].slot in self._ledger.by_slot:
                down |= 1 << ranks[rank].slot
        steps = self._cache.last_known_match(request, keys, cordoned | down) if cordoned | down else ()
        if not steps or min(steps[0][0], keys.max_hit_blocks) * keys.block_size <= hits.longest:
            return None
        return "cordoned" if steps[0][1] & cordoned else "rank_down"
