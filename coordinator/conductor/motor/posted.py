"""Applies the events of POST /events."""

import msgspec

from coordinator.conductor.index.rank_cache import RankCache
from coordinator.conductor.index.tier_blocks import pack_ids
from coordinator.conductor.motor.query import hashes_with_short_block
from coordinator.conductor.motor.registry import Registry
from coordinator.conductor.motor.wire import Event, EventPost, MotorError, Registration
from coordinator.core.blocks import HASH_BYTES
from engine_adapters.events import DEVICE, TIERS, Cleared, Removed, Stored, unsigned_hash


def apply_posted(registry: Registry, post: EventPost, event: Event, now: float) -> str | None:
    """Returns an error, if the event changed nothing."""
    try:
        _apply(registry, post, _flattened(event), now)
    except (ValueError, MotorError, msgspec.ValidationError) as error:
        return f"dp_rank={event.dp_rank or 0}: {error}"
    return None


def _flattened(event: Event) -> Event:
    """The fields may be nested: "data": {"type": "stored", ...}, {"stored": {...}} or "cleared"."""
    data = event.data
    if data is None:
        return event
    if isinstance(data, str):
        data = {"type": data}
    elif len(data) == 1 and isinstance(inner := next(iter(data.values())), dict | None):
        data = {"type": next(iter(data)), **(inner or {})}
    return msgspec.convert(msgspec.structs.asdict(event) | data, Event)


def _apply(registry: Registry, post: EventPost, event: Event, now: float) -> None:
    tier = TIERS.get((event.medium or "npu").lower())
    if tier is None:
        raise ValueError(f"unknown medium {event.medium!r}")
    if event.kind is None:
        raise ValueError(f"event {event.event_id} is not of type stored, removed or cleared")
    given = [block.block_hash for block in event.blocks or ()] or event.block_hashes or event.seq_hashes or []
    ids = list(map(unsigned_hash, given))
    cache = _cache(registry, post, event)
    index = registry.index
    index.set_trusted(cache.rank, True)
    if event.kind == "cleared":
        if event.medium:
            cache.clear([tier])
        else:
            index.apply(cache.rank, [Cleared()], now)
    elif event.kind == "removed":
        if tier == DEVICE:
            index.apply(cache.rank, [Removed(ids)], now)
        else:
            registry.pooled.removed([cache], tier, ids, now)
    elif event.blocks or event.token_ids:
        index.apply(cache.rank, [_stored(registry, cache, event, ids, tier)], now)
    elif tier != DEVICE:
        registry.pooled.stored([cache], tier, ids, now)
    elif cache.copy_to(tier, ids, now):
        raise ValueError("a stored event needs token_ids or blocks")


def _stored(registry: Registry, cache: RankCache, event: Event, ids: list[int], tier: int) -> Stored:
    layout = cache.layout
    given = event.parent_block_hash if event.parent_hash is None else event.parent_hash
    parent = None if given is None else unsigned_hash(given)
    if parent in ids or len(set(ids)) < len(ids):
        raise ValueError("self-referencing block")
    if parent is not None and cache.locate(parent) is None:
        raise ValueError(f"unknown parent block {given}")
    size = event.block_size or layout.block_size
    if event.blocks:
        hashes = pack_ids([unsigned_hash(block.tokens_hash) for block in event.blocks])
    elif size:
        hashes = hashes_with_short_block(event.token_ids or [], size)
    else:
        raise ValueError("token_ids need a block_size")
    if len(hashes) != HASH_BYTES * len(ids):
        raise ValueError(f"{len(event.token_ids or ())} token_ids are not {len(ids)} blocks of {size}")
    if size > layout.block_size > 0 and layout.confirmed and tier != DEVICE:
        # Adopting the size would cost every block of the instance, and only the device's events are worth that.
        raise ValueError(f"blocks of {size} tokens in a slower tier do not fit the instance's of {layout.block_size}")
    may_be_short_block = size < layout.block_size and layout.confirmed and size != layout.configured_block_size
    if size != layout.block_size and parent is None and not may_be_short_block:
        layout.configured_block_size = layout.configured_block_size or size
        layout.adopt(size)
        registry.index.layout_changed(layout)
    return Stored(ids, parent, (), layout.block_size, tier, token_hashes=hashes)


def _cache(registry: Registry, post: EventPost, event: Event) -> RankCache:
    """A rank is registered on its first event, if its model is known."""
    name, dp_rank = post.instance_id, event.dp_rank or 0
    ranks = registry.workers.get(name, {})
    if dp_rank not in ranks:
        if (sibling := next(iter(ranks.values()), None)) is not None:
            new = Registration(name, sibling.type, sibling.modelname, sibling.block_size, dp_rank)
            new.tenant_id = sibling.tenant_id
        elif model := post.model_name or event.model_name:
            new = Registration(name, "", model, event.block_size or post.block_size or 0, dp_rank)
            new.tenant_id = post.tenant_id or event.tenant_id
        else:
            raise ValueError(f"instance {name} is not registered, and no model_name is given")
        registry.register(new)
    entry = registry.index.ranks.get((name, dp_rank))
    if entry is None:
        raise ValueError(f"{name} is a pool; post its events under the instance that can use the blocks")
    return entry.cache
