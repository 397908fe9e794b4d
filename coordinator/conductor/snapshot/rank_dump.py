"""One rank's blocks as plain values, written and read back in slices. The types here are snapshot format 1."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from coordinator.conductor.index.anchors import is_inferred
from coordinator.conductor.index.rank_cache import OFFERED, RankCache
from coordinator.conductor.index.tier_blocks import HOLE, held_ranges, pack_ids, unpack_ids
from coordinator.conductor.index.tree import Root, Run
from coordinator.core.blocks import HASH_BYTES

_RUNS_PER_SLICE = 32


class RunDump(Struct, array_like=True, gc=False):
    """One run of the tree, in a snapshot."""

    parent: int
    """An earlier run's number, or -1 under a root."""
    offset: int
    hashes: bytes
    adapter: str | None = None
    salt: str | None = None


class RunBlocksDump(Struct, array_like=True, gc=False):
    """The engine's hashes of the blocks that the rank holds in one run and tier, in a snapshot."""

    run: int
    tier: int
    offset: int
    ids: bytes


class AnchorDump(Struct, array_like=True):
    """One inferred prefix, in a snapshot."""

    parent: int
    children: list[int]
    prefix: bytes
    adapter: str | None
    salt: str | None


class RankDump(Struct):
    """All of one rank's blocks, in a snapshot."""

    block_size: int
    hybrid: bool
    main_group: int | None
    runs: list[RunDump] = []
    holdings: list[RunBlocksDump] = []
    copies: list[dict[int, int]] = []
    """By tier."""
    anchors: list[AnchorDump] = []


def dump_rank(cache: RankCache, result: list[bytes]) -> Iterator[None]:
    """Adds the encoded dump to `result`, unless the rank changes on the way."""
    changes = cache.changes
    dump = RankDump(cache.block_size, cache.layout.hybrid, cache.main_group)
    numbers: dict[Run, int] = {}

    def number(run: Run | None) -> int:
        missing = []
        while run is not None and run not in numbers:
            missing.append(run)
            run = run.parent
        last = -1 if run is None else numbers[run]
        for each in reversed(missing):
            if each.parent is None:
                dump.runs.append(RunDump(-1, 0, each.hashes, each.root.adapter, each.root.salt))
            else:
                dump.runs.append(RunDump(last, each.depth - each.parent.depth, each.hashes))
            last = numbers[each] = len(dump.runs) - 1
        return last

    for blocks in cache.tiers[:OFFERED]:
        dump.copies.append(dict(blocks.copies))
        for count, part in enumerate(list(blocks.by_run.values()), 1):
            ids = part.ids
            if cache.anchors.by_parent:
                ids = pack_ids([HOLE if is_inferred(each) else each for each in unpack_ids(ids)])
            dump.holdings.append(RunBlocksDump(number(part.run), blocks.tier, 0, ids))
            if count % _RUNS_PER_SLICE == 0:
                yield
                if cache.changes != changes:
                    return
        for (run, offset), twins in blocks.twins.items():
            dump.holdings += [RunBlocksDump(number(run), blocks.tier, offset, pack_ids([twin])) for twin in twins]
    for parent, anchor in cache.anchors.by_parent.items():
        dump.anchors.append(
            AnchorDump(parent, list(anchor.children), anchor.prefix, anchor.root.adapter, anchor.root.salt)
        )
    result.append(msgspec.msgpack.encode(dump))


def restore_rank(cache: RankCache, dump: RankDump, now: float) -> Iterator[None]:
    """The layout must already have the dump's block size. Between slices the rank holds a part of the dump."""
    layout, tree = cache.layout, cache.tree
    cache.main_group = dump.main_group
    cache.has_scopes |= any(run.salt or run.adapter for run in dump.runs)
    clears = cache.clears
    # Where each dumped run begins. Other ranks reshape the tree between slices, so a place is kept as a held block.
    first_ids: dict[int, tuple[int, int]] = {}
    for count, part in enumerate(dump.holdings, 1):
        ids = unpack_ids(part.ids)
        for start, end in held_ranges(part.ids):
            run, offset, lead = _nearest_place(cache, dump, first_ids, part.run, part.offset + start)
            if lead:
                run, offset, blocks = tree.grow(run, offset, lead)[-1]
                offset += blocks
            hashes = dump.runs[part.run].hashes[HASH_BYTES * (part.offset + start) : HASH_BYTES * (part.offset + end)]
            cache.tiers[part.tier].put(tree.grow(run, offset, hashes), ids[start:end], now)
            if part.offset + start == 0:
                first_ids.setdefault(part.run, (part.tier, ids[0]))
        if count % _RUNS_PER_SLICE == 0:
            yield
            if cache.clears != clears:
                return
    for tier, copies in zip(cache.tiers, dump.copies, strict=False):
        tier.copies = {block_id: count for block_id, count in copies.items() if block_id in tier.by_id}
    for anchor in dump.anchors:
        root = Root(layout.model, layout.namespace, dump.block_size, anchor.adapter, anchor.salt)
        cache.anchors.attach(anchor.parent, anchor.children, root, anchor.prefix, now)


def _nearest_place(
    cache: RankCache, dump: RankDump, first_ids: dict[int, tuple[int, int]], number: int, blocks: int
) -> tuple[Run, int, bytes]:
    """A run and offset in the tree, and the hashes that lead from there past `blocks` of the dumped run."""
    parts: list[bytes] = []
    while True:
        dumped = dump.runs[number]
        if blocks and number in first_ids:
            tier, block_id = first_ids[number]
            if (place := cache.tiers[tier].locate(block_id)) is not None:
                return (
                    place[0],
                    place[1] + 1,
                    b"".join([dumped.hashes[HASH_BYTES : HASH_BYTES * blocks], *reversed(parts)]),
                )
        parts.append(dumped.hashes[: HASH_BYTES * blocks])
        if dumped.parent < 0:
            root = Root(cache.layout.model, cache.layout.namespace, dump.block_size, dumped.adapter, dumped.salt)
            return cache.tree.plant(root), 0, b"".join(reversed(parts))
        number, blocks = dumped.parent, dumped.offset
