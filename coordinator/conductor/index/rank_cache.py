"""One rank's cache as its events describe it."""

import logging
import math
import struct
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace
from xxhash import xxh3_64_digest

from coordinator.conductor.index.anchors import Anchors, SentPrompts
from coordinator.conductor.index.evictions import EvictedBlocks
from coordinator.conductor.index.layout import EVENTS_TO_SETTLE, MAX_TIER_BLOCKS, BlockLayout
from coordinator.conductor.index.tier_blocks import RunBlocks, TierBlocks, held_ranges
from coordinator.conductor.index.tree import Root, Run, Tree
from coordinator.core.blocks import HASH_BYTES, block_hashes
from coordinator.core.fleet import RankId
from engine_adapters.events import DEVICE, HOST, Event, Removed, Stored

log = logging.getLogger(__name__)

OFFERED = 3
"""A tier that never matches: blocks that an engine has sent to a pool, which has yet to confirm them."""
TIER_NAMES = ("npu", "cpu", "disk")
EVENT_KINDS = ("stored", "removed", "cleared", "garbled", "unplaced", "anchored")
_MAX_GROUPS = 256
_MAX_LONG_STORES = 512
_MAX_TOKEN_ID = (1 << 32) - 1
_SURPLUS_STEP_BLOCKS = 1024
CLEARED_AT_ONCE_BLOCKS = 1 << 18
CLEARED_AT_ONCE_RUNS = 2048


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
        self.long_stores: deque[tuple[float, int | None, int, int]] = deque(maxlen=_MAX_LONG_STORES)
        """The latest device stores of several blocks, as prefills make: when, the parent, the last id, how many."""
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
        self.max_blocks = [MAX_TIER_BLOCKS] * len(self.tiers)
        self.surplus_blocks = 0
        """How many were forgotten because a tier had more than `max_blocks`."""
        self.has_scopes = False
        """Whether it has been sent, or has stored, a prompt with a salt or an adapter."""
        self.offload_in_doubt = False
        """A clear has come that may or may not have emptied the slower tiers."""
        self._evicted = evicted
        self._on_layout_change = on_layout_change
        self._misfits: list[Stored] = []
        """The latest stores, while they all have one block size that is not the layout's."""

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
                if self.layout.traits.clear_keeps_offloaded:
                    self.clear([DEVICE])
                    self.offload_in_doubt = any(self.tiers[HOST:OFFERED])
                else:
                    self.clear()
        return stored

    def clear(self, tiers: Iterable[int] = range(OFFERED + 1)) -> None:
        self.changes += 1
        self.clears += 1
        for tier in tiers:
            if tier == DEVICE:
                for part in self.device.by_run.values():
                    for start, end in held_ranges(part.ids):
                        self._note_cleared(part, start, end)
                self.anchors = Anchors(self.device)
                self.evicted_last_use = math.nan
            self.tiers[tier].clear()
        if not any(self.tiers[HOST:OFFERED]):
            self.offload_in_doubt = False

    @property
    def is_slow_to_clear(self) -> bool:
        return any(map(_is_slow_to_clear, self.tiers))

    def shrink_for_clear(self, every_tier: bool = False) -> Iterator[None]:
        """Removes, in short steps, as much of what a clear event is about to remove as would make it slow."""
        for blocks in self.tiers[: 1 if self.layout.traits.clear_keeps_offloaded and not every_tier else None]:
            while _is_slow_to_clear(blocks):
                self.changes += 1
                on_gone = self._note_cleared if blocks is self.device else None
                blocks.shrink_to(max(len(blocks) - _SURPLUS_STEP_BLOCKS, 0), on_gone)
                yield

    def _note_cleared(self, part: RunBlocks, start: int, end: int) -> None:
        self._evicted.add(part.run, start, end, "rank_removed" if self.retired else "cleared")

    def forget(self) -> None:
        """Drops the blocks and what was learnt of the groups, since the engine may restart with other settings."""
        self.clear()
        self.main_group, self.partial_groups, self._misfits = None, set(), []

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
        self.keep_within_limit(tier)
        return unknown

    def keep_within_limit(self, tier: int) -> None:
        limit = self.max_blocks[tier]
        if len(self.tiers[tier]) <= limit:
            return
        if not self.surplus_blocks:
            log.warning(
                "%s rank %d: its events have stored over %d blocks in one tier, so removals must be missing; "
                "the oldest blocks will be forgotten",
                *self.rank,
                limit,
            )
        # Going some way below the limit saves doing this again for each store.
        removed = self.tiers[tier].shrink_to(limit - min(limit // 4, _SURPLUS_STEP_BLOCKS))
        self.surplus_blocks += len(removed)
        if tier == DEVICE:
            self.anchors.removed(removed)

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
        usual_size = event.block_size == layout.block_size and layout.confirmations == EVENTS_TO_SETTLE
        if (self._misfits or not usual_size) and not self._fits(event, now):
            return False
        if event.tier != DEVICE and not layout.traits.offload_shows_scope:
            return self._store_without_scope(event, hashes, now)
        return self._put(event, hashes, now)

    def _store_without_scope(self, event: Stored, hashes: bytes, now: float) -> bool:
        """An offloaded block's tokens do not say whose it is, so it goes where its hash or its parent is known."""
        ids = event.hashes
        known = next((count for count, block_id in enumerate(ids) if self.locate(block_id) is None), len(ids))
        if known:
            self.copy_to(event.tier, ids[:known], now)
            if known < len(ids):
                self._put(replace(event, hashes=ids[known:], parent=ids[known - 1]), hashes[HASH_BYTES * known :], now)
            return True
        if event.parent is None and event.salt is None and self.has_scopes:
            self.counts["unplaced"] += len(ids)
            return False
        return self._put(event, hashes, now)

    def _put(self, event: Stored, hashes: bytes, now: float) -> bool:
        ids, blocks = event.hashes, self.tiers[event.tier]
        if event.parent is None or not blocks.append(event.parent, ids, hashes, now):
            if (place := self._place_after_parent(event, hashes, now)) is None:
                self.counts["unplaced"] += len(ids)
                return False
            blocks.put(self.tree.grow(*place, hashes), ids, now)
        self.counts["stored"] += len(ids)
        if len(ids) > 1 and blocks is self.device:
            self.long_stores.append((now, event.parent, ids[-1], len(ids)))
        if len(blocks.by_id) > self.max_blocks[event.tier]:
            self.keep_within_limit(event.tier)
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
            hashes = _token_hashes(event.tokens, event.block_size)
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
        """Whether the store's block size is the instance's, which enough stores of another size will change."""
        layout, size = self.layout, event.block_size
        if size == layout.block_size:
            if event.tier == DEVICE:
                layout.confirmations = min(layout.confirmations + 1, EVENTS_TO_SETTLE)
                self._misfits = []
            return True
        configured = layout.configured_block_size
        if event.tier != DEVICE or (size < layout.block_size == configured and layout.confirmed):
            return False
        earlier = self._misfits if self._misfits and self._misfits[-1].block_size == size else []
        # A short last page is smaller than the others, comes alone, and has no children.
        may_be_short_page = (
            size < layout.block_size
            and len(event.hashes) == 1
            and not (earlier and earlier[-1].hashes[-1] == event.parent)
            and not (size == configured and layout.confirmations < EVENTS_TO_SETTLE)
        )
        self._misfits = [event] if may_be_short_page else [*earlier, event]
        if may_be_short_page or len(self._misfits) < layout.stores_to_adopt(size):
            return False
        self._misfits = []
        layout.adopt(size)
        self._on_layout_change(layout)
        for each in earlier:
            self._store(each, now)
        return True

    def _place_after_parent(self, event: Stored, hashes: bytes, now: float) -> tuple[Run, int] | None:
        parent = event.parent
        if parent is None:
            if event.salt or event.adapter:
                self.has_scopes = True
                if self.layout.learn_traits(event):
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


def _is_slow_to_clear(blocks: TierBlocks) -> bool:
    return len(blocks) > CLEARED_AT_ONCE_BLOCKS or len(blocks.by_run) > CLEARED_AT_ONCE_RUNS


def _token_hashes(tokens: Sequence[int], block_size: int) -> bytes:
    """SGLang stands for an image by ids of up to 63 bits. A block that has any gets a hash that no text has."""
    try:
        return block_hashes(tokens, block_size)
    except ValueError:
        wide = array("Q", tokens)
    blocks = (wide[start : start + block_size] for start in range(0, len(wide), block_size))
    return b"".join(
        xxh3_64_digest(block) if max(block) > _MAX_TOKEN_ID else block_hashes(block, block_size) for block in blocks
    )
