"""The blocks that one rank holds in one tier, under the engine's own hashes, here called ids."""

import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, repeat

from msgspec import Struct

from coordinator.conductor.index.tree import MAX_RUN_BYTES, Path, Run, Span, Tree

HOLE = 0x9D5C_71E3_0B46_A8F2
"""The id of a block that is not held. It is arbitrary because zero is a legal hash."""
_pack_one = struct.Struct("<Q").pack
_HOLE = _pack_one(HOLE)


def pack_ids(ids: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(ids)}Q", *ids)


def unpack_ids(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) >> 3}Q", packed)


class RunBlocks(Struct, gc=False, eq=False):
    """A shelf's part of one run."""

    run: Run
    ids: bytes
    """One for each block from the start of the run. The last is never a hole."""
    stored_at: float
    uses: tuple[tuple[int, float], ...] = ()
    """Since then: how many leading blocks a prompt used, and when. Later ones are shorter."""

    def offset_of(self, block_id: int) -> int:
        packed = _pack_one(block_id)
        position = self.ids.rfind(packed)
        while position & 7 and position > 0:
            position = self.ids.rfind(packed, 0, position + 7)
        return position >> 3

    def last_use(self, offset: int) -> float:
        for blocks, when in reversed(self.uses):
            if offset < blocks:
                return when
        return self.stored_at


OnGone = Callable[[RunBlocks, int, int], None]


class TierBlocks:
    """Whole stores and removals take a few dictionary operations in C; only odd cases go block by block."""

    __slots__ = ("bit", "copies", "counts_copies", "holdings", "tier", "tree", "twin_offsets", "twins", "where")

    def __init__(self, tree: Tree, tier: int, bit: int, counts_copies: bool) -> None:
        self.tree = tree
        self.tier = tier
        self.bit = bit
        self.counts_copies = counts_copies
        self.holdings: dict[Run, RunBlocks] = {}
        self.where: dict[int, RunBlocks] = {}
        self.copies: dict[int, int] = {}
        """How many more times than once an id is held."""
        self.twins: dict[tuple[Run, int], list[int]] = {}
        """Further ids of one place: the engine tells them apart by something that its events do not show."""
        self.twin_offsets: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.where)

    def locate(self, block_id: int) -> tuple[Run, int] | None:
        holding = self.where.get(block_id)
        if holding is None:
            return None
        offset = self.twin_offsets.get(block_id)
        return holding.run, holding.offset_of(block_id) if offset is None else offset

    def append(self, parent: int, ids: Sequence[int], hashes: bytes, now: float) -> bool:
        """The usual store: new blocks after the very end of a run. Returns False, having done nothing, for others."""
        where = self.where
        holding = where.get(parent)
        if holding is None:
            return False
        run, held = holding.run, holding.ids
        offset = len(held) >> 3
        if (
            len(held) != len(run.hashes)
            or len(held) + len(hashes) > MAX_RUN_BYTES
            or not held.endswith(_pack_one(parent))
            or (run.forks is not None and offset in run.forks)
        ):
            return False
        if len(ids) == 1 and (only := ids[0]) not in where and only != HOLE:
            where[only] = holding
            holding.ids = held + _pack_one(only)
        elif not self._hold_new(holding, offset, ids):
            return False
        holding.stored_at, holding.uses = now, ()
        run.hashes += hashes
        run.flip(self.tier, self.bit, offset, offset + len(ids))
        return True

    def put(self, spans: Sequence[Span], ids: Sequence[int], now: float) -> None:
        self.tree.tiers_used |= 1 << self.tier
        done = 0
        for run, offset, count in spans:
            part = ids[done : done + count]
            done += count
            holding = self.holdings.get(run)
            if holding is None:
                holding = self.holdings[run] = RunBlocks(run, b"", now)
            else:
                holding.stored_at, holding.uses = now, ()
            if self._hold_new(holding, offset, part):
                run.flip(self.tier, self.bit, offset, offset + count)
            else:
                self._put_singly(holding, offset, part)
                if done == len(ids):
                    self.tree.trim(run)

    def take(self, ids: Sequence[int], on_gone: OnGone | None = None) -> None:
        """Removes one copy of each. `on_gone` sees each range of offsets just before it goes."""
        if self.copies and not self.copies.keys().isdisjoint(ids):
            ids = [block_id for block_id in ids if not self._take_copy(block_id)]
        if len(ids) == 1:
            if (holding := self.where.pop(ids[0], None)) is not None:
                self._take_from(holding, ids, on_gone)
        else:
            done = 0
            for holding, group in groupby(list(map(self.where.pop, ids, repeat(None)))):
                start, done = done, done + len(list(group))
                if holding is not None:
                    self._take_from(holding, ids[start:done], on_gone)
        if not self.where:
            # Emptied dictionaries keep their tables.
            self.clear()

    def take_all_copies(self, ids: Sequence[int]) -> None:
        for block_id in ids:
            self.copies.pop(block_id, None)
        self.take(ids)

    def clear(self) -> None:
        for run, holding in self.holdings.items():
            for start, end in held_ranges(holding.ids):
                run.flip(self.tier, self.bit, start, end)
            self.tree.trim(run)
        self.holdings, self.where, self.copies, self.twins, self.twin_offsets = {}, {}, {}, {}, {}

    def touch(self, path: Path, now: float) -> int:
        """Marks the blocks that a prompt will hit as used, and returns their number."""
        blocks = 0
        for run, count in path:
            holding = self.holdings.get(run)
            if holding is None:
                break
            hole = _find_hole(holding.ids, 0)
            held = min(count, hole)
            holding.uses = (*[use for use in holding.uses[-7:] if use[0] > held], (held, now))
            blocks += held
            if held < count:
                break
        return blocks

    def ids_at(self, run: Run, start: int, end: int) -> list[int]:
        """Every id of those places."""
        holding = self.holdings.get(run)
        ids = [each for each in unpack_ids(holding.ids[8 * start : 8 * end]) if each != HOLE] if holding else []
        if self.twins:
            ids += [twin for offset in range(start, end) for twin in self.twins.get((run, offset), ())]
        return ids

    def _hold_new(self, holding: RunBlocks, offset: int, ids: Sequence[int]) -> bool:
        """Only if the ids are all new, and come after what the holding has."""
        where, packed = self.where, pack_ids(ids)
        gap, before = offset - (len(holding.ids) >> 3), len(where)
        if gap < 0 or _HOLE in packed:
            return False
        # One pass both adds and checks. If an id was there already, the additions are the newest items, and are undone.
        list(map(where.setdefault, ids, repeat(holding)))
        if len(where) < before + len(ids):
            while len(where) > before:
                where.popitem()
            return False
        holding.ids += _HOLE * gap + packed
        return True

    def _put_singly(self, holding: RunBlocks, first_offset: int, ids: Sequence[int]) -> None:
        run = holding.run
        held = bytearray(holding.ids)
        for offset, block_id in enumerate(ids, first_offset):
            if block_id in self.where:
                if self.counts_copies:
                    self.copies[block_id] = self.copies.get(block_id, 0) + 1
            elif block_id != HOLE:
                self.where[block_id] = holding
                held += _HOLE * (offset + 1 - (len(held) >> 3))
                if held.startswith(_HOLE, 8 * offset):
                    held[8 * offset : 8 * offset + 8] = _pack_one(block_id)
                    run.flip(self.tier, self.bit, offset, offset + 1)
                else:
                    self.twins.setdefault((run, offset), []).append(block_id)
                    self.twin_offsets[block_id] = offset
        holding.ids = bytes(held)
        if not held:
            del self.holdings[run]

    def _take_from(self, holding: RunBlocks, ids: Sequence[int], on_gone: OnGone | None) -> None:
        if self.twins and not (ids := [each for each in ids if not self._take_twin(holding, each)]):
            return
        held = holding.ids
        # Engines evict from the end of a chain: vLLM lists the last block first, and SGLang last.
        tail_first = _pack_one(ids[0]) if len(ids) == 1 else pack_ids(ids[::-1])
        if held.endswith(tail_first) or held.endswith(pack_ids(ids)):  # noqa: PIE810 (the second is rarely needed)
            self._vacate(holding, (len(held) >> 3) - len(ids), len(held) >> 3, on_gone)
        else:
            for block_id in ids:
                offset = holding.offset_of(block_id)
                self._vacate(holding, offset, offset + 1, on_gone)

    def _take_copy(self, block_id: int) -> bool:
        copies = self.copies.pop(block_id, 0)
        if copies > 1:
            self.copies[block_id] = copies - 1
        return copies > 0

    def _take_twin(self, holding: RunBlocks, block_id: int) -> bool:
        """Whether the place stays held under another id."""
        is_twin = block_id in self.twin_offsets
        offset = self.twin_offsets.pop(block_id) if is_twin else holding.offset_of(block_id)
        twins = self.twins.get((holding.run, offset))
        if twins is None:
            return False
        if is_twin:
            twins.remove(block_id)
        else:
            heir = twins.pop()
            del self.twin_offsets[heir]
            holding.ids = holding.ids[: 8 * offset] + _pack_one(heir) + holding.ids[8 * offset + 8 :]
        if not twins:
            del self.twins[holding.run, offset]
        return True

    def _vacate(self, holding: RunBlocks, start: int, end: int, on_gone: OnGone | None) -> None:
        if on_gone is not None:
            on_gone(holding, start, end)
        run, held = holding.run, holding.ids
        run.flip(self.tier, self.bit, start, end)
        if 8 * end < len(held):
            holding.ids = held[: 8 * start] + _HOLE * (end - start) + held[8 * end :]
            return
        while start and held.startswith(_HOLE, 8 * start - 8):
            start -= 1
        holding.ids = held[: 8 * start]
        if not start:
            del self.holdings[run]
        if 8 * end == len(run.hashes):
            self.tree.trim(run)


def _find_hole(ids: bytes, offset: int) -> int:
    position = ids.find(_HOLE, 8 * offset)
    while position > 0 and position & 7:
        position = ids.find(_HOLE, position + 1)
    return (len(ids) if position < 0 else position) >> 3


def held_ranges(ids: bytes) -> Iterable[tuple[int, int]]:
    start = 0
    while 8 * start < len(ids):
        end = _find_hole(ids, start)
        if end > start:
            yield start, end
        start = end + 1
