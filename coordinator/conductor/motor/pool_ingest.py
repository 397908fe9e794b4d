"""Reads the event stream of a Mooncake, Memcache or YuanRong pool."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from coordinator.conductor.events.subscription import Subscribers, Subscription
from coordinator.conductor.index.rank_cache import RankCache
from coordinator.conductor.motor.pools import PooledBlocks
from coordinator.conductor.motor.wire import Event
from coordinator.core.fleet import EventSource, RankId
from engine_adapters.events import DEVICE, DISK, HOST, TIERS, unsigned_hash


class PoolIngest:
    """Applies one pool's event stream to the ranks that can use its blocks."""

    def __init__(
        self,
        shared: Subscribers,
        endpoint: str,
        tier: int,
        blocks: PooledBlocks,
        find_targets: Callable[["PoolIngest", Event], Sequence[RankCache]],
    ) -> None:
        """`tier` is for events that name no medium."""
        self.endpoint = endpoint
        self.owners: set[RankId] = set()
        """The registrations that name this endpoint."""
        self.subscription = Subscription(shared, "pool", EventSource(endpoint), self)
        self._tier = tier
        self._totals: Counter[str] = shared.totals
        self._blocks = blocks
        self._find_targets = find_targets

    def apply(self, payload: bytes) -> None:
        try:
            items = _items(msgspec.msgpack.decode(payload))
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
            self.garbled()
            return
        for item in items:
            try:
                self._apply(msgspec.convert(item, Event))
                self._totals["pool_applied"] += 1
            except (msgspec.ValidationError, ValueError):
                self.garbled()

    def garbled(self) -> None:
        self._totals["pool_garbled"] += 1

    def drop(self) -> None:
        """A pool has no replay, so what was dropped after a gap could never be rebuilt."""

    def confirm(self) -> None:
        pass

    def set_trusted(self, trusted: bool) -> None:
        pass

    def _apply(self, event: Event) -> None:
        tier = TIERS.get(event.medium.lower(), DEVICE) if event.medium else self._tier
        if tier == DEVICE or event.kind is None:
            raise ValueError("not an event of a pool")
        ids = list(map(unsigned_hash, event.seq_hashes or event.block_hashes or ()))
        targets = self._find_targets(self, event)
        if event.kind == "stored":
            self._blocks.stored(targets, tier, ids, time.monotonic())
        elif event.kind == "removed":
            self._blocks.removed(targets, tier, ids, time.monotonic())
        else:
            self._blocks.cleared(targets, [tier] if event.medium else [HOST, DISK])


def _items(batch: Any) -> list[Any]:
    items = batch.get("events") if isinstance(batch, dict) else next((x for x in batch if isinstance(x, list)), None)
    if not isinstance(items, list):
        raise ValueError("no list of events")
    return items
