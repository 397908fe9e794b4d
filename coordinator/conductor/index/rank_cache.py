"""One rank's cache as its events describe it."""

import math
import struct
from collections.abc import Callable, Iterable, Sequence

from xxhash import xxh3_64_digest

from coordinator.conductor.index.anchors import Anchors, SentPrompts
from coordinator.conductor.index.evictions import EvictedBlocks
from coordinator.conductor.index.layout import BlockLayout
from coordinator.conductor.index.tier_blocks import RunBlocks, TierBlocks
from coordinator.conductor.index.tree import Root, Run, Tree
from coordinator.core.blocks import HASH_BYTES, block_hashes
from coordinator.core.fleet import RankId
from engine_adapters.events import DEVICE, Event, Removed, Stored

OFFERED = 3
"""A tier that never matches: blocks that an engine has sent to a pool, which has yet to confirm them."""
TIER_NAMES = ("npu", "cpu", "disk")
EVENT_KINDS = ("stored", "removed", "cleared", "garbled", "unplaced", "anchored")
_MAX_GROUPS = 256


class RankCache:
    """One rank's blocks in every tier, as its events describe them."""

    def __init__(
        self,
        rank: RankId,
        slot: int,
        layout: BlockLayout,
        tree: Tree,
        evicted: EvictedBlocks,
        on_layout_change: Callable[[BlockLayout], None],
    ) -> None:
        self.rank = rank
        self.slot = slot
        self.bit = 1 << slot
        self.layout = layout
        self.tree = tree
        self.tiers = [TierBlocks(tree, tier, self.bit, counts_copies=True) for tier in range(OFFERED + 1)]
        self.retired = False
        """It has left the index, and its bit may be another rank's."""
        self.device = self.tiers[DEVICE]
        self.anchors = Anchors(self.device)
        self.prompts = SentPrompts()
        self.counts = dict.fromkeys(EVENT_KINDS, 0)
        """Of blocks, except `cleared` and `garbled`, which count events."""
        self.block_size = layout.block_size
        """The size of the blocks that are held. If the layout's comes to differ, they are dropped."""
        self.main_group: int | None = None
        self.partial_groups: set[int] = set()
        self.last_event_at = -math.inf
        self.evicted_last_use = math.nan
        self.changes = self.clears = 0
        """Counters by which a snapshot that is written or read in slices notices changes between two slices."""
        self._evicted = evicted
        self._on_layout_change = on_layout_change
        self._short: Stored | None = None

    def count_copies(self, counts_copies: bool) -> None:
        for blocks in self.tiers[:OFFERED]:
            blocks.counts_copies = counts_copies

    def apply(self, events: Iterable[Event], now: float) -> bool:
        """Returns whether anything was stored."""
        stored = False
        self.changes += 1
        for event in events:
            self.last_event_at = now
            if type(event) is Stored:
                stored |= self._store(event, now)
            elif type(event) is Removed:
                if event.group is None or self.main_group in (None, event.group):
                    self._remove(event)
            else:
                self.counts["cleared"] += 1
                self.clear()
        return stored

    def clear(self, tiers: Iterable[int] = range(OFFERED + 1)) -> None:
        self.changes += 1
        self.clears += 1
        for tier in tiers:
            self.tiers[tier].clear()
            if tier == DEVICE:
                self.anchors = Anchors(self.device)
                self.evicted_last_use = math.nan

    def forget(self) -> None:
        """Drops the blocks and what was learnt of the groups, since the engine may restart with other settings."""
        self.clear()
        self.main_group, self.partial_groups, self._short = None, set(), None

    def locate(self, block_id: int) -> tuple[Run, int] | None:
        for blocks in self.tiers:
            if block_id in blocks.by_id:
                return blocks.locate(block_id)
        return None

    def copy_to(self, tier: int, ids: Sequence[int], now: float) -> list[int]:
        """Holds blocks that are known from another tier, and returns the ids that are not."""
        unknown = []
        self.changes += 1
        for block_id in ids:
            if (place := self.locate(block_id)) is None:
                unknown.append(block_id)
            else:
                self.tiers[tier].put([(*place, 1)], [block_id], now)
        self.counts["stored"] += len(ids) - len(unknown)
        return unknown

    def root(self, adapter: str | None, salt: str | None) -> Root:
        layout = self.layout
        if adapter is not None or salt is not None:
            adapter, salt = layout.traits.visible(adapter, salt)
        return Root(layout.model, layout.namespace, layout.block_size, adapter, salt)

    def _remove(self, event: Removed) -> None:
        self.counts["removed"] += len(event.hashes)
        if event.tier != DEVICE:
            self.tiers[event.tier].take(event.hashes)
            return
        self.device.take(event.hashes, self._note_eviction)
        if self.anchors.by_parent:
            self.anchors.removed(event.hashes)

    def _note_eviction(self, part: RunBlocks, start: int, end: int) -> None:
        self.evicted_last_use = part.last_use(start) if part.uses else part.stored_at
        self._evicted.add(part.run, start, end)

    def _store(self, event: Stored, now: float) -> bool:
        ids, layout = event.hashes, self.layout
        if (event.group != self.main_group or not event.whole_prefix) and not self._is_main(event):
            return False
        if not ids:
            return False
        hashes = event.token_hashes
        if hashes is None and (not event.tokens or (event.tier != DEVICE and event.block_size > layout.block_size)):
            self.counts["unplaced"] += len(self.copy_to(event.tier, ids, now))
            return True
        if hashes is None and (hashes := self._hash(event)) is None:
            return False
        if (event.block_size != layout.block_size or not layout.confirmed) and not self._fits(event, now):
            return False
        blocks = self.tiers[event.tier]
        if event.parent is None or not blocks.append(event.parent, ids, hashes, now):
            if (place := self._place_after_parent(event, hashes, now)) is None:
                self.counts["unplaced"] += len(ids)
                return False
            blocks.put(self.tree.grow(*place, hashes), ids, now)
        self.counts["stored"] += len(ids)
        return True

    def _hash(self, event: Stored) -> bytes | None:
        if len(event.tokens) != len(event.hashes) * event.block_size:
            if event.group is not None and self.layout.hybrid and event.tier == DEVICE:
                # Some releases do not name a group's kind, but only a partial group skips blocks.
                self.clear()
                self.partial_groups.add(event.group)
                self.main_group = None
            else:
                self.counts["garbled"] += 1
            return None
        try:
            hashes = block_hashes(event.tokens, event.block_size)
        except (OverflowError, TypeError, ValueError, struct.error):
            self.counts["garbled"] += 1
            return None
        if not event.media:
            return hashes
        marked = bytearray(hashes)
        for position, keys in event.media.items():
            block = slice(HASH_BYTES * position, HASH_BYTES * (position + 1))
            marked[block] = xxh3_64_digest(hashes[block] + keys)
        return bytes(marked)

    def _is_main(self, event: Stored) -> bool:
        """Whether the event is from the one group of layers that is indexed. All groups use the same hashes."""
        group = event.group
        if event.whole_prefix and group is None:
            return True
        if event.whole_prefix and self.main_group is None and group not in self.partial_groups:
            if event.tier == DEVICE:
                self.main_group = group
            return True
        if not event.whole_prefix and group is not None and len(self.partial_groups) < _MAX_GROUPS:
            self.partial_groups.add(group)
        if not self.layout.hybrid:
            self.layout.hybrid = True
            self._on_layout_change(self.layout)
        return False

    def _fits(self, event: Stored, now: float) -> bool:
        """Tells a wrong setting from a short last page, which stands alone and has no children."""
        layout, size = self.layout, event.block_size
        if size == layout.block_size:
            layout.confirmed = True
            return True
        if event.tier != DEVICE or (size < layout.block_size and layout.confirmed):
            return False
        short, self._short = self._short, None
        follows_short = short is not None and short.block_size == size and short.hashes == [event.parent]
        if size < layout.block_size and len(event.hashes) == 1 and not follows_short:
            self._short = event
            return False
        layout.adopt(size)
        self._on_layout_change(layout)
        if short is not None and short.block_size == size:
            self._store(short, now)
        return True

    def _place_after_parent(self, event: Stored, hashes: bytes, now: float) -> tuple[Run, int] | None:
        parent = event.parent
        if parent is None:
            if (event.salt or event.adapter) and self.layout.learn_traits(event):
                self._on_layout_change(self.layout)
            layout = self.layout
            return self.tree.plant(
                Root(layout.model, layout.namespace, layout.block_size, event.adapter, event.salt)
            ), 0
        if (place := self.locate(parent)) is not None:
            return place[0], place[1] + 1
        if event.tier != DEVICE or event.hashes[0] == parent:
            return None
        anchor = self.anchors.by_parent.get(parent)
        found = (anchor.root, anchor.prefix) if anchor else self.prompts.prefix_of(hashes, event.block_size)
        if found is None or event.adapter != found[0].adapter or event.salt not in (None, found[0].salt):
            return None
        self.counts["anchored"] += len(event.hashes)
        return self.anchors.attach(parent, event.hashes[:1], *found, now)
