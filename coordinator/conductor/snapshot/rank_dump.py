"""One rank's blocks as plain values, written and read back in slices. The types here are snapshot format 1."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from coordinator.conductor.index.anchors import is_inferred
from coordinator.conductor.index.rank_cache import OFFERED, RankCache
from coordinator.conductor.index.tier_blocks import HOLE, held_ranges, pack_ids, unpack_ids
from coordinator.conductor.index.tree import Root, Run

_HOLDINGS_PER_SLICE = 32


class RunDump(Struct, array_like=True, gc=False):
    parent: int
    """An earlier run's number, or -1 under a root."""
    offset: int
    hashes: bytes
    adapter: str | None = None
    salt: str | None = None


class HoldingDump(Struct, array_like=True, gc=False):
    run: int
    tier: int
    offset: int
    ids: bytes


class AnchorDump(Struct, array_like=True):
    parent: int
    children: list[int]
    prefix: bytes
    adapter: str | None
    salt: str | None


class RankDump(Struct):
    block_size: int
    hybrid: bool
    main_group: int | None
    runs: list[RunDump] = []
    holdings: list[HoldingDump] = []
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

    for shelf in cache.shelves[:OFFERED]:
        dump.copies.append(dict(shelf.copies))
        for count, holding in enumerate(list(shelf.holdings.values()), 1):
            ids = holding.ids
            if cache.anchors.by_parent:
                ids = pack_ids([HOLE if is_inferred(each) else each for each in unpack_ids(ids)])
            dump.holdings.append(HoldingDump(number(holding.run), shelf.tier, 0, ids))
            if count % _HOLDINGS_PER_SLICE == 0:
                yield
                if cache.changes != changes:
                    return
        for (run, offset), twins in shelf.twins.items():
            dump.holdings += [HoldingDump(number(run), shelf.tier, offset, pack_ids([twin])) for twin in twins]
    for parent, anchor in cache.anchors.by_parent.items():
        dump.anchors.append(AnchorDump(parent, list(anchor.children), anchor.prefix, *anchor.root[3:]))
    result.append(msgspec.msgpack.encode(dump))


def restore_rank(cache: RankCache, dump: RankDump, now: float) -> Iterator[None]:
    """The layout must already have the dump's block size. Between slices the rank holds a part of the dump."""
    layout, tree = cache.layout, cache.tree
    cache.main_group = dump.main_group
    clears = cache.clears
    # Where each dumped run begins. Other ranks reshape the tree between slices, so a place is kept as a held block.
    first_ids: dict[int, tuple[int, int]] = {}
    for count, holding in enumerate(dump.holdings, 1):
        ids = unpack_ids(holding.ids)
        for start, end in held_ranges(holding.ids):
            run, offset, lead = _nearest_place(cache, dump, first_ids, holding.run, holding.offset + start)
            if lead:
                run, offset, blocks = tree.grow(run, offset, lead)[-1]
                offset += blocks
            hashes = dump.runs[holding.run].hashes[8 * (holding.offset + start) : 8 * (holding.offset + end)]
            cache.shelves[holding.tier].put(tree.grow(run, offset, hashes), ids[start:end], now)
            if holding.offset + start == 0:
                first_ids.setdefault(holding.run, (holding.tier, ids[0]))
        if count % _HOLDINGS_PER_SLICE == 0:
            yield
            if cache.clears != clears:
                return
    for shelf, copies in zip(cache.shelves, dump.copies, strict=False):
        shelf.copies = {block_id: count for block_id, count in copies.items() if block_id in shelf.where}
    for anchor in dump.anchors:
        root = Root(layout.model, layout.tenant, dump.block_size, anchor.adapter, anchor.salt)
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
            if (place := cache.shelves[tier].locate(block_id)) is not None:
                return place[0], place[1] + 1, b"".join([dumped.hashes[8 : 8 * blocks], *reversed(parts)])
        parts.append(dumped.hashes[: 8 * blocks])
        if dumped.parent < 0:
            root = Root(cache.layout.model, cache.layout.tenant, dump.block_size, dumped.adapter, dumped.salt)
            return cache.tree.plant(root), 0, b"".join(reversed(parts))
        number, blocks = dumped.parent, dumped.offset
