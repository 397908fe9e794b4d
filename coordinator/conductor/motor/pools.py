"""Blocks in a CPU or disk pool. The pool names them by hash alone, and an engine's offload event says what they are."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence

from coordinator.conductor.index.rank_cache import OFFERED, RankCache
from coordinator.conductor.motor.wire import MotorOptions

MAX_OFFERED_BLOCKS = 1 << 21
MAX_PENDING_BLOCKS = 1 << 19

_Pending = tuple[float, int, Sequence[RankCache]]


class PooledBlocks:
    """Matches a pool's events, which have only hashes, with engines' offload events, whichever comes first."""

    def __init__(self, options: MotorOptions) -> None:
        self._options = options
        self._offered_by: dict[int, tuple[RankCache, ...]] = {}
        self._offers: dict[float, deque[tuple[float, RankCache, Sequence[int]]]] = {}
        """By lifetime, so that each queue expires in order."""
        self._offered_blocks = 0
        self._pending: OrderedDict[int, list[_Pending]] = OrderedDict()

    def offered(self, cache: RankCache, ids: Sequence[int], now: float) -> None:
        """The rank has just put these in its OFFERED tier."""
        self._remember(cache, ids, self._options.offload_ttl_seconds, now)
        for block_id in self._pending.keys() & ids:
            for expires_at, tier, targets in self._pending.pop(block_id):
                if expires_at >= now:
                    self.stored(targets, tier, [block_id], now)

    def stored(self, targets: Sequence[RankCache], tier: int, ids: Iterable[int], now: float) -> None:
        for block_id in ids:
            places = {}
            for source in (*self._offered_by.get(block_id, ()), *targets):
                if (place := source.locate(block_id)) is not None:
                    root = place[0].root
                    places[root.model, root.namespace, root.block_size] = place
            waiting = []
            for cache in targets:
                if cache.retired or block_id in cache.tiers[tier].by_id:
                    continue
                if (place := places.get((cache.layout.model, cache.layout.namespace, cache.block_size))) is None:
                    waiting.append(cache)
                else:
                    cache.changes += 1
                    cache.counts["stored"] += 1
                    cache.tiers[tier].put([(*place, 1)], [block_id], now)
            if waiting:
                earlier = self._pending.pop(block_id, [])[-7:]
                self._pending[block_id] = [*earlier, (now + self._options.pending_ttl_seconds, tier, waiting)]
                if len(self._pending) > MAX_PENDING_BLOCKS:
                    self._pending.popitem(last=False)
        for cache in targets:
            cache.keep_within_limit(tier)

    def removed(self, targets: Sequence[RankCache], tier: int, ids: Sequence[int], now: float) -> None:
        for block_id in self._pending.keys() & ids:
            self._pending[block_id] = [
                (expires_at, other, [cache for cache in waiting if other != tier or cache not in targets])
                for expires_at, other, waiting in self._pending[block_id]
            ]
        for cache in targets:
            held = [block_id for block_id in ids if block_id in cache.tiers[tier].by_id]
            # The pool may be moving them to its other tier, and the engine will not describe them again.
            if unoffered := [block_id for block_id in held if block_id not in cache.tiers[OFFERED].by_id]:
                cache.copy_to(OFFERED, unoffered, now)
                self._remember(cache, unoffered, self._options.content_ttl_seconds, now)
            cache.changes += 1
            cache.counts["removed"] += len(held)
            cache.tiers[tier].take_all_copies(held)

    def cleared(self, targets: Sequence[RankCache], tiers: Sequence[int]) -> None:
        self._pending.clear()
        for cache in targets:
            cache.clear(tiers)

    def expire_some(self, now: float) -> bool:
        """Returns whether there may be more to expire."""
        for offers in self._offers.values():
            if offers and offers[0][0] < now:
                self._withdraw(offers)
                return True
        oldest = next(iter(self._pending.values()), None)
        if oldest is None or oldest[-1][0] >= now:
            return False
        self._pending.popitem(last=False)
        return True

    def _remember(self, cache: RankCache, ids: Sequence[int], seconds: float, now: float) -> None:
        for block_id in ids:
            if cache not in (sources := self._offered_by.get(block_id, ())):
                self._offered_by[block_id] = (*sources, cache)
        offers = self._offers.setdefault(seconds, deque())
        offers.append((now + seconds, cache, ids))
        self._offered_blocks += len(ids)
        while self._offered_blocks > MAX_OFFERED_BLOCKS and offers:
            self._withdraw(offers)

    def _withdraw(self, offers: deque[tuple[float, RankCache, Sequence[int]]]) -> None:
        _, cache, ids = offers.popleft()
        self._offered_blocks -= len(ids)
        offered = cache.tiers[OFFERED]
        offered.take(ids)
        for block_id in ids:
            if block_id not in offered.by_id:
                others = tuple(source for source in self._offered_by.pop(block_id, ()) if source is not cache)
                if others:
                    self._offered_by[block_id] = others
