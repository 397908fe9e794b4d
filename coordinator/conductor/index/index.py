"""Every rank's cache in one tree, and the scheduler's view of it. No sockets, and time is an argument."""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from coordinator.conductor.conversations.memory import Conversations
from coordinator.conductor.index.approximate import ApproximateCache
from coordinator.conductor.index.drift import Drift, Shortfall
from coordinator.conductor.index.evictions import EvictedBlocks
from coordinator.conductor.index.layout import DEFAULT_NAMESPACE, BlockLayout
from coordinator.conductor.index.rank_cache import RankCache
from coordinator.conductor.index.tree import Path, Root, Tree, forks_along, longest, reach, reach_beyond
from coordinator.core.blocks import HASH_BYTES
from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import PlacementRequest, PromptKeys
from coordinator.scheduler.cache_view import Loss, Match, Steps
from engine_adapters.events import DEVICE, DISK, HOST, Event
from engine_adapters.profile import EventTraits

SILENT_PROMPTS = 3
SILENT_SECONDS = 1.0
NEVER_HEARD_SECONDS = 3.0
_NO_MATCH = Match()


@dataclass(slots=True)
class RankEntry:
    """One rank in the index: its blocks, and how far its events can be trusted."""

    cache: RankCache
    approximation: ApproximateCache
    drift: Drift
    publishes: bool = True
    trusted: bool = True
    silent: bool = False
    unanswered: int = 0
    """Prompts served since the last event that should have caused one."""
    unanswered_since: float = 0.0
    ambiguous: bool = False
    """It has served an adapter or a salt that its events do not show, so its blocks may be someone else's."""

    @property
    def approximate(self) -> bool:
        return self.silent or not self.publishes or not self.trusted


class Index:
    """Applies the ranks' events to the tree, and tells the scheduler how much of a prompt each rank holds."""

    def __init__(self) -> None:
        self.tree = Tree()
        self.ranks: dict[RankId, RankEntry] = {}
        self.layouts: dict[str, BlockLayout] = {}
        self.block_size_changes = 0
        """Rises whenever `block_size` changes for some instance."""
        self.untrusted_slots = 0
        self.by_slot: list[RankEntry | None] = []
        self._instances: dict[str, Instance] = {}
        self._members: dict[str, dict[int, RankEntry]] = {}
        self._approximate_tree = Tree()
        self._evicted = EvictedBlocks()
        self.conversations = Conversations(self._evicted)
        self._evicted_last_use = np.full(16, math.nan)
        self._free_slots: list[int] = []
        self._shortfalls: dict[str, Shortfall] = {}
        self._fleet_slots = self._hybrid_slots = self._approximate_slots = 0
        self._slots_by_traits: dict[EventTraits, int] = {}

    # Membership

    def set_fleet(self, instances: Sequence[Instance]) -> None:
        before, self._instances = self._instances, {instance.id: instance for instance in instances}
        for name, old in before.items():
            new = self._instances.get(name)
            kept = {rank.dp_rank for rank in new.ranks} if new and new.model == old.model else set()
            for dp_rank in self._members.get(name, {}).keys() - kept:
                self.remove_rank((name, dp_rank))
        for instance in instances:
            if before.get(instance.id) != instance:
                self._update(instance, before.get(instance.id))
        models = {instance.model for instance in instances}
        self._shortfalls = {model: self._shortfalls.get(model) or Shortfall() for model in models}
        self.conversations.set_fleet(self._instances, {rank: entry.cache for rank, entry in self.ranks.items()})
        self._group_slots()

    def add_rank(self, layout: BlockLayout, dp_rank: int) -> RankEntry:
        """Ranks that are added here and not by `set_fleet` are hidden from the scheduler."""
        if not self._free_slots:
            self._free_slots.append(len(self.by_slot))
            self.by_slot.append(None)
        slot = heapq.heappop(self._free_slots)
        if slot >= len(self._evicted_last_use):
            self._evicted_last_use = np.append(self._evicted_last_use, np.full(slot, math.nan))
        rank = (layout.instance, dp_rank)
        cache = RankCache(rank, slot, layout, self.tree, self._evicted, self.layout_changed)
        entry = self.ranks[rank] = self.by_slot[slot] = RankEntry(
            cache, ApproximateCache(self._approximate_tree, cache.bit), Drift(cache)
        )
        self.layouts[layout.instance] = layout
        self._members.setdefault(layout.instance, {})[dp_rank] = entry
        return entry

    def remove_rank(self, rank: RankId) -> None:
        entry = self.ranks.pop(rank)
        entry.cache.retired = True
        entry.cache.clear()
        entry.publishes, entry.trusted, entry.silent = True, True, False
        self._update_masks(entry)
        self._evicted_last_use[entry.cache.slot] = math.nan
        self.by_slot[entry.cache.slot] = None
        heapq.heappush(self._free_slots, entry.cache.slot)
        del self._members[rank[0]][rank[1]]
        if not self._members[rank[0]]:
            del self._members[rank[0]], self.layouts[rank[0]]

    def layout_changed(self, layout: BlockLayout) -> None:
        for entry in self._members.get(layout.instance, {}).values():
            entry.cache.max_blocks[DEVICE] = layout.max_device_blocks()
            if entry.cache.block_size != layout.block_size:
                entry.cache.block_size = layout.block_size
                entry.cache.clear()
                entry.approximation.clear()
                self.block_size_changes += 1
        self._group_slots()

    # What the streams say

    def apply(self, rank: RankId, events: Iterable[Event], now: float) -> bool:
        """Returns whether anything was stored."""
        entry = self.ranks[rank]
        cache = entry.cache
        if not cache.layout.traits.chained:
            return False
        stored = cache.apply(events, now)
        self._evicted_last_use[cache.slot] = cache.evicted_last_use
        if (entry.unanswered or not entry.publishes) and cache.last_event_at == now:
            entry.unanswered, entry.silent, entry.publishes = 0, False, True
            self._update_masks(entry)
        return stored

    def drop(self, rank: RankId) -> None:
        """The rank has restarted, or we have lost track of it."""
        entry = self.ranks[rank]
        entry.cache.forget()
        entry.approximation.clear()
        self._evicted_last_use[entry.cache.slot] = math.nan
        layout = entry.cache.layout
        layout.unconfirm()
        if layout.block_size != entry.cache.block_size:
            self.layout_changed(layout)

    def set_trusted(self, rank: RankId, trusted: bool) -> None:
        """While its stream is broken, a rank's blocks are kept but do not match."""
        entry = self.ranks[rank]
        if entry.trusted != trusted:
            entry.trusted = trusted
            self._update_masks(entry)

    def tick(self, rank: RankId, now: float) -> None:
        """Call about once a second."""
        entry = self.ranks[rank]
        entry.cache.prompts.expire(now)
        self.conversations.tick(now)
        if entry.unanswered:
            self._judge_silence(entry, now)

    # CacheView

    def slot(self, rank: RankId) -> int:
        return self.ranks[rank].cache.slot

    def block_size(self, instance: str) -> int:
        return self.layouts[instance].block_size

    def match(self, request: PlacementRequest, keys: PromptKeys) -> Match:
        root = _root(request, keys)
        trusted = self._fleet_slots & ~self.untrusted_slots if self.untrusted_slots else self._fleet_slots
        if root.adapter is None and root.salt is None:
            path = self.tree.walk(root, keys.hashes)
            match = match_tiers(self.tree, path, trusted) if path else _NO_MATCH
        else:
            parts = [
                match_tiers(self.tree, self.tree.walk(seen, keys.hashes), trusted & slots)
                for seen, slots in self._as_announced(root).items()
            ]
            match = Match(*(longest(step for steps in tier for step in steps) for tier in zip(*parts, strict=True)))
        device = match.device
        if self._approximate_slots:
            device = longest(
                [*device, *reach(self._approximate_tree.walk(root, keys.hashes), DEVICE, self._approximate_slots)]
            )
        if self._hybrid_slots and (shortfall := self._shortfalls.get(request.model)) and shortfall.blocks:
            device = shortfall.discount(device, self._hybrid_slots, keys.max_hit_blocks)
        return match if device is match.device else match._replace(device=device)

    def forks(self, request: PlacementRequest, keys: PromptKeys) -> dict[int, int]:
        root = _root(request, keys)
        paths = [self.tree.walk(seen, keys.hashes) for seen in self._as_announced(root)]
        ways: dict[int, int] = {}
        for path in (*paths, self._approximate_tree.walk(root, keys.hashes)):
            for blocks, count in forks_along(path):
                ways[blocks] = max(ways.get(blocks, 0), count)
        return ways

    def evicted_last_use(self) -> NDArray[np.float64]:
        return self._evicted_last_use

    def approximate_slots(self) -> int:
        return self._approximate_slots

    def hybrid_slots(self) -> int:
        return self._hybrid_slots

    def how_lost(self, request: PlacementRequest, keys: PromptKeys, block: int) -> Loss | None:
        block_hash = keys.hashes[HASH_BYTES * block : HASH_BYTES * (block + 1)]
        if not block_hash:
            return None
        root = _root(request, keys)
        if root.adapter is None and root.salt is None:
            return self._evicted.how_lost(root, block, block_hash)
        losses = (self._evicted.how_lost(seen, block, block_hash) for seen in self._as_announced(root))
        return next(filter(None, losses), None)

    def last_known_match(self, request: PlacementRequest, keys: PromptKeys, slots: int) -> Steps:
        root = _root(request, keys)
        steps = list(reach(self._approximate_tree.walk(root, keys.hashes), DEVICE, slots))
        for seen, its_slots in self._as_announced(root).items():
            steps += reach(self.tree.walk(seen, keys.hashes), DEVICE, slots & its_slots)
        return longest(steps)

    def routed(self, rank: RankId, request: PlacementRequest, keys: PromptKeys, now: float) -> None:
        entry = self._entry_for(rank, keys)
        if entry is not None:
            cache = entry.cache
            root = cache.root(request.adapter, request.salt or None)
            if request.adapter is not None or request.salt:
                cache.has_scopes = True
                entry.ambiguous |= root.adapter != request.adapter or root.salt != (request.salt or None)
            path = self.tree.walk(root, keys.hashes)
            sent = cache.prompts.add(root, keys.hashes, cache.device.touch(path, now) if path else 0, now)
            if cache.offload_in_doubt:
                _, host, disk = match_tiers(self.tree, path, cache.bit)
                sent.offloaded_blocks = max((blocks for blocks, _ in [*host, *disk]), default=0)

    def served(
        self,
        rank: RankId,
        request: PlacementRequest,
        keys: PromptKeys,
        promised_tokens: int,
        cached_tokens: int | None,
        now: float,
    ) -> None:
        entry = self._entry_for(rank, keys)
        if entry is None:
            return
        cache = entry.cache
        root = cache.root(request.adapter, request.salt or None)
        sent = cache.prompts.served(root, keys.hashes, now)
        ceiling = keys.max_hit_blocks
        held = min(sent.held_blocks if sent else promised_tokens // keys.block_size, ceiling)
        hit = None if cached_tokens is None else max(0, cached_tokens) // keys.block_size
        if sent and cache.last_event_at < sent.at and max(held, hit or 0) < ceiling:
            if not entry.unanswered:
                entry.unanswered_since = now
            entry.unanswered += 1
            self._judge_silence(entry, now)
        if entry.approximate or entry.unanswered:
            capacity_tokens = self._instances[rank[0]].capacity_tokens
            entry.approximation.note(_root(request, keys), keys.hashes, capacity_tokens, now)
            if entry.approximate:
                entry.approximation.catch_up()
        if cache.offload_in_doubt and sent and hit is not None and min(sent.offloaded_blocks, ceiling) > held + 1:
            # The first prompt that needs the slower tiers shows whether the clear emptied them too.
            cache.offload_in_doubt = False
            if hit <= held:
                cache.clear([HOST, DISK])
        if hit is None or not held or entry.ambiguous or not entry.trusted:
            return
        if cache.layout.hybrid:
            self._shortfalls[cache.layout.model].observe(held, hit)
        else:
            promised = min(promised_tokens // keys.block_size, held)
            entry.drift.observe(root, keys.hashes, promised, hit, sent.at if sent else now)

    def _entry_for(self, rank: RankId, keys: PromptKeys) -> RankEntry | None:
        entry = self.ranks.get(rank)
        fits = entry is not None and keys.hashes and keys.block_size == entry.cache.block_size
        return entry if fits and rank[0] in self._instances else None

    def _as_announced(self, root: Root) -> dict[Root, int]:
        """The roots under which the ranks' releases announce this root's blocks, each with its ranks."""
        roots: dict[Root, int] = {}
        for traits, slots in self._slots_by_traits.items():
            seen = Root(root.model, root.namespace, root.block_size, *traits.visible(root.adapter, root.salt))
            roots[seen] = roots.get(seen, 0) | slots
        return roots

    def _judge_silence(self, entry: RankEntry, now: float) -> None:
        waited_seconds = now - entry.unanswered_since
        never_heard = entry.cache.last_event_at == -math.inf and waited_seconds >= NEVER_HEARD_SECONDS
        if not entry.silent and (
            never_heard or (entry.unanswered >= SILENT_PROMPTS and waited_seconds >= SILENT_SECONDS)
        ):
            entry.silent = True
            self._update_masks(entry)

    def _update_masks(self, entry: RankEntry) -> None:
        bit = entry.cache.bit
        self.untrusted_slots = self.untrusted_slots & ~bit | (0 if entry.trusted else bit)
        self._approximate_slots &= ~bit
        if not entry.approximate:
            entry.approximation.clear()
        elif entry.cache.rank[0] in self._instances:
            entry.approximation.catch_up()
            self._approximate_slots |= bit

    def _update(self, instance: Instance, old: Instance | None) -> None:
        layout = self.layouts.get(instance.id) or BlockLayout(instance.id, instance.model, instance.block_size)
        if (
            instance.id not in self.layouts
            or old is None
            or (old.engine, old.version) != (instance.engine, instance.version)
        ):
            layout.traits = instance.profile.events
        layout.hybrid |= instance.hybrid
        layout.capacity_tokens = instance.capacity_tokens
        layout.configure(instance.block_size)
        self.layouts[instance.id] = layout
        for rank in instance.ranks:
            entry = self.ranks.get((instance.id, rank.dp_rank)) or self.add_rank(layout, rank.dp_rank)
            entry.cache.max_blocks[DEVICE] = layout.max_device_blocks()
            entry.cache.count_copies(instance.profile.counts_duplicates)
            if old is not None and instance.started not in (None, old.started):
                entry.approximation.clear()
            entry.publishes = layout.traits.chained and (rank.events is not None or len(entry.cache.device) > 0)
            self._update_masks(entry)
        if any(entry.cache.block_size != layout.block_size for entry in self._members.get(instance.id, {}).values()):
            self.layout_changed(layout)

    def _group_slots(self) -> None:
        self._fleet_slots = self._hybrid_slots = 0
        self._slots_by_traits = {}
        for name in self._instances.keys() & self._members.keys():
            layout = self.layouts[name]
            slots = sum(entry.cache.bit for entry in self._members[name].values())
            self._fleet_slots |= slots
            self._hybrid_slots |= slots if layout.hybrid else 0
            self._slots_by_traits[layout.traits] = self._slots_by_traits.get(layout.traits, 0) | slots


def match_tiers(tree: Tree, path: Path, ranks: int) -> Match:
    device = reach(path, DEVICE, ranks)
    if tree.tiers_used <= 1 << DEVICE:
        return Match(device)
    host = reach_beyond(path, HOST, ranks, device)
    reached: Steps = longest([*device, *host]) if host else device
    return Match(device, host, reach_beyond(path, DISK, ranks, reached))


def _root(request: PlacementRequest, keys: PromptKeys) -> Root:
    return Root(request.model, DEFAULT_NAMESPACE, keys.block_size, request.adapter, request.salt or None)
