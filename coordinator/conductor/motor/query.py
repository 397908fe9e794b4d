"""Answers /query, /query_by_hash and /workers."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from coordinator.conductor.index.index import Index, match_tiers
from coordinator.conductor.index.layout import DEFAULT_NAMESPACE
from coordinator.conductor.index.rank_cache import OFFERED, TIER_NAMES
from coordinator.conductor.index.tier_blocks import pack_ids
from coordinator.conductor.index.tree import Path, Root, longest, reach
from coordinator.conductor.motor.registry import Registry
from coordinator.conductor.motor.wire import CacheIdentity, HashQuery, MotorError, Query, TokenQuery
from coordinator.core.blocks import block_hashes
from engine_adapters.events import DISK, HOST, unsigned_hash


def hashes_with_short_block(token_ids: Sequence[int], block_size: int) -> bytes:
    rest = len(token_ids) % block_size
    return block_hashes(token_ids, block_size) + (block_hashes(token_ids[-rest:], rest) if rest else b"")


def answer_query(registry: Registry, query: TokenQuery | HashQuery) -> dict[str, Any]:
    index, namespace = registry.index, query.tenant_id or DEFAULT_NAMESPACE
    adapter, salt = _identity(query) if registry.options.identity_mode == "v1" else (None, None)
    sizes = {
        each.block_size for each in index.layouts.values() if (each.model, each.namespace) == (query.model, namespace)
    }
    if not sizes:
        raise MotorError(404, f"no indexer for model={query.model} tenant={namespace}")
    instances: dict[str, Any] = {}
    for indexed_size in sizes:
        size = indexed_size or query.block_size  # Events that carry hashes need not say their block size.
        if isinstance(query, TokenQuery):
            try:
                hashes = hashes_with_short_block(query.token_ids, size)
            except ValueError as error:
                raise MotorError(400, str(error)) from None
        elif size == query.block_size:
            hashes = pack_ids(list(map(unsigned_hash, query.block_hashes)))
        else:
            continue
        path = index.tree.walk(Root(query.model, namespace, indexed_size, adapter, salt), hashes)
        for slot, ends in _ends(index, path).items():
            entry = index.by_slot[slot]
            assert entry is not None
            name, dp_rank = entry.cache.rank
            tokens = max(ends) * size
            # Motor multiplies block counts by the size that it asked with.
            npu, cpu, disk = (end * size // query.block_size for end in ends)
            instance = instances.setdefault(name, {"longest_matched": 0, "DP": {}})
            instance["longest_matched"] = max(instance["longest_matched"], tokens)
            instance["DP"][str(dp_rank)] = {
                "matched_tokens": tokens,
                "npu_blocks": npu,
                "cpu_blocks": max(0, cpu - npu),
                "disk_blocks": max(0, disk - max(npu, cpu)),
                "npu_end": npu,
                "cpu_end": cpu,
                "disk_end": disk,
            }
    return {namespace: instances}


def _identity(query: Query) -> tuple[str | None, str | None]:
    try:
        identity = msgspec.convert(query.cache_identity, CacheIdentity)
    except msgspec.ValidationError as error:
        raise MotorError(400, f"cache_identity: {error}") from None
    return identity.adapter.name, identity.cache_salt or None


def _ends(index: Index, path: Path) -> dict[int, list[int]]:
    """By slot and tier: how many blocks are covered once that tier is used."""
    ranks = ((1 << len(index.by_slot)) - 1) & ~index.untrusted_slots
    device, host, disk = match_tiers(index.tree, path, ranks)
    ends: dict[int, list[int]] = {}
    tiers = (device, longest([*host, *reach(path, HOST, ranks)]), longest([*disk, *reach(path, DISK, ranks)]))
    for tier, steps in enumerate(tiers):
        for blocks, mask in steps:
            for slot in _slots(mask):
                ends.setdefault(slot, [0, 0, 0])[tier] = blocks
    return ends


def _slots(mask: int) -> Iterator[int]:
    while mask:
        slot = mask.bit_length() - 1
        yield slot
        mask ^= 1 << slot


def list_workers(registry: Registry) -> dict[str, Any]:
    workers: dict[str, dict[str, Any]] = {}

    def add(name: str, model: str, namespace: str, block_size: int, dp_rank: int, endpoint: dict[str, Any]) -> None:
        head = {"instance_id": name, "model_name": model, "tenant_id": namespace, "block_size": block_size}
        workers.setdefault(name, head | {"endpoints": {}})["endpoints"][str(dp_rank)] = endpoint | {"dp_rank": dp_rank}

    for name, ranks in registry.workers.items():
        for each in ranks.values():
            media = each.medium_endpoints or (dict.fromkeys(TIER_NAMES, each.endpoint) if each.endpoint else {})
            endpoint = {"medium_endpoints": media, "engine_type": each.type, "replay_endpoint": each.replay_endpoint}
            add(name, each.modelname, each.namespace, each.block_size, each.dp_rank, endpoint)
    indexers: dict[tuple[str, str], dict[str, Any]] = {}
    for (name, dp_rank), entry in registry.index.ranks.items():
        layout = entry.cache.layout
        if name not in registry.workers:
            rank_ingest = registry.ingest.by_rank.get((name, dp_rank))
            source = rank_ingest.subscription.source if rank_ingest else None
            endpoint = {
                "medium_endpoints": {"npu": source.endpoint} if source else {},
                "engine_type": "kv-coordinator",
                "replay_endpoint": source.replay_endpoint if source else None,
            }
            add(name, layout.model, layout.namespace, layout.block_size, dp_rank, endpoint)
        empty = {"model_name": layout.model, "tenant_id": layout.namespace, "worker_count": 0, "total_blocks": 0}
        indexer = indexers.setdefault((layout.model, layout.namespace), empty)
        indexer["worker_count"] += 1
        indexer["total_blocks"] += sum(map(len, entry.cache.tiers[:OFFERED]))
    return {"workers": list(workers.values()), "indexer": list(indexers.values())}
