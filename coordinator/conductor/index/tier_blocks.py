"""The blocks that one rank holds in one tier, under the engine's own hashes, here called ids.

A usual store or removal takes a few dictionary operations in C for all its blocks; only odd cases go block by block.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import groupby, islice, repeat

from msgspec import Struct

from coordinator.conductor.index.tree import MAX_RUN_BYTES, Path, Run, Span, Tree
from coordinator.core.blocks import HASH_BYTES

HOLE = 0x9D5C_71E3_0B46_A8F2
"""The id of a block that is not held. It is arbitrary because zero is a legal hash."""
_MAX_USES = 8
_RUNS_AT_ONCE = 256
_pack_one = struct.Struct("<Q").pack
_HOLE = _pack_one(HOLE)


@lru_cache(256)
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}Q").pack


def pack_ids(ids: Sequence[int]) -> bytes:
    return _packer(len(ids))(*ids)


def unpack_ids(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // HASH_BYTES}Q", packed)


class RunBlocks(Struct, gc=False, eq=False):
    """The blocks of one run that one rank holds in one tier."""

    run: Run
    ids: bytes
    """One for each block from the start of the run. The last is never a hole."""
    stored_at: float
    uses: tuple[tuple[int, float], ...] = ()
    """For the prompts that hit this run after `stored_at`: (blocks hit, time), longest and oldest first."""

    def offset_of(self, block_id: int) -> int:
        packed = _pack_one(block_id)
        position = self.ids.rfind(packed)
        while position % HASH_BYTES and position > 0:
            position = self.ids.rfind(packed, 0, position + HASH_BYTES - 1)
        return position // HASH_BYTES

    def last_use(self, offset: int) -> float:
        for blocks, when in reversed(self.uses):
            if offset < blocks:
                return when
        return self.stored_at


OnGone = Callable[[RunBlocks, int, int], None]


class TierBlocks:
    """The blocks that one rank holds in one tier, which can be found by the engine's hash or by run."""

    __slots__ = ("bit", "by_id", "by_run", "copies", "counts_copies", "tier", "tree", "twin_offsets", "twins")

    def __init__(self, tree: Tree, tier: int, bit: int, counts_copies: bool) -> None:
        self.tree = tree
        self.tier = tier
        self.bit = bit
        self.counts_copies = counts_copies
        self.by_run: dict[Run, RunBlocks] = {}
        self.by_id: dict[int, RunBlocks] = {}
        self.copies: dict[int, int] = {}
        """By id: how many extra copies the engine has stored. Each needs a removal of its own."""
        self.twins: dict[tuple[Run, int], dict[int, None]] = {}
        """By run and offset: more ids for the same tokens, which differ in something hidden, such as a salt."""
        self.twin_offsets: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.by_id)

    def locate(self, block_id: int) -> tuple[Run, int] | None:
        part = self.by_id.get(block_id)
        if part is None:
            return None
        offset = self.twin_offsets.get(block_id)
        return part.run, part.offset_of(block_id) if offset is None else offset

    def append(self, parent: int, ids: Sequence[int], hashes: bytes, now: float) -> bool:
        """The usual store: new blocks after the very end of a run. Returns False, having done nothing, for others."""
        by_id = self.by_id
        part = by_id.get(parent)
        if part is None:
            return False
        run, held = part.run, part.ids
        offset = len(held) // HASH_BYTES
        if (
            len(held) != len(run.hashes)
            or len(held) + len(hashes) > MAX_RUN_BYTES
            or not held.endswith(_pack_one(parent))
            or (run.forks is not None and offset in run.forks)
        ):
            return False
        if len(ids) == 1 and (only := ids[0]) not in by_id and only != HOLE:
            by_id[only] = part
            part.ids = held + _pack_one(only)
        elif not self._hold_new(part, offset, ids):
            return False
        part.stored_at, part.uses = now, ()
        run.hashes += hashes
        run.flip(self.tier, self.bit, offset, offset + len(ids))
        return True

    def put(self, spans: Sequence[Span], ids: Sequence[int], now: float) -> None:
        self.tree.tiers_used |= 1 << self.tier
        done = 0
        for run, offset, count in spans:
            own_ids = ids[done : done + count]
            done += count
            part = self.by_run.get(run)
            if part is None:
                part = self.by_run[run] = RunBlocks(run, b"", now)
            else:
                part.stored_at, part.uses = now, ()
            if self._hold_new(part, offset, own_ids):
                run.flip(self.tier, self.bit, offset, offset + count)
            else:
                self._put_singly(part, offset, own_ids)
                if done == len(ids):
                    self.tree.trim(run)

    def take(self, ids: Sequence[int], on_gone: OnGone | None = None) -> None:
        """Removes one copy of each. `on_gone` sees each range of offsets just before it goes."""
        if self.copies and not self.copies.keys().isdisjoint(ids):
            ids = [block_id for block_id in ids if not self._take_copy(block_id)]
        if len(ids) == 1:
            if (part := self.by_id.pop(ids[0], None)) is not None:
                self._take_from(part, ids, on_gone)
        else:
            done = 0
            for part, group in groupby(list(map(self.by_id.pop, ids, repeat(None)))):
                start, done = done, done + len(list(group))
                if part is not None:
                    self._take_from(part, ids[start:done], on_gone)
        if not self.by_id:
            # Emptied dictionaries keep their tables.
            self.clear()

    def take_all_copies(self, ids: Sequence[int], on_gone: OnGone | None = None) -> None:
        for block_id in ids:
            self.copies.pop(block_id, None)
        self.take(ids, on_gone)

    def shrink_to(self, blocks: int, on_gone: OnGone | None = None) -> list[int]:
        """Removes the oldest runs' blocks, but passes over once those that a prompt has hit. Returns their ids."""
        removed: list[int] = []
        while len(self) > blocks:
            for run, part in list(islice(self.by_run.items(), _RUNS_AT_ONCE)):
                if (excess := len(self) - blocks) <= 0:
                    break
                if part.uses:
                    part.stored_at, part.uses = part.last_use(0), ()
                    self.by_run[run] = self.by_run.pop(run)
                else:
                    ids = self.ids_at(run, 0, len(part.ids) // HASH_BYTES)[-excess:]
                    self.take_all_copies(ids, on_gone)
                    removed += ids
        return removed

    def clear(self) -> None:
        for run, part in self.by_run.items():
            for start, end in held_ranges(part.ids):
                run.flip(self.tier, self.bit, start, end)
            self.tree.trim(run)
        self.by_run, self.by_id, self.copies, self.twins, self.twin_offsets = {}, {}, {}, {}, {}

    def touch(self, path: Path, now: float) -> int:
        """Marks the blocks that a prompt will hit as used, and returns their number."""
        blocks = 0
        for run, count in path:
            part = self.by_run.get(run)
            if part is None:
                break
            hole = _find_hole(part.ids, 0)
            held = min(count, hole)
            part.uses = (*[use for use in part.uses[1 - _MAX_USES :] if use[0] > held], (held, now))
            blocks += held
            if held < count:
                break
        return blocks

    def ids_at(self, run: Run, start: int, end: int) -> list[int]:
        """The ids of the blocks held from offset `start` up to `end`, with their twins."""
        part = self.by_run.get(run)
        ids = (
            [each for each in unpack_ids(part.ids[HASH_BYTES * start : HASH_BYTES * end]) if each != HOLE]
            if part
            else []
        )
        if self.twins:
            ids += [twin for offset in range(start, end) for twin in self.twins.get((run, offset), ())]
        return ids

    def _hold_new(self, part: RunBlocks, offset: int, ids: Sequence[int]) -> bool:
        """Adds the ids if all are new and lie beyond the blocks of `part`. Otherwise does nothing and returns False."""
        by_id, packed = self.by_id, pack_ids(ids)
        gap, before = offset - len(part.ids) // HASH_BYTES, len(by_id)
        if gap < 0 or _HOLE in packed:
            return False
        # One pass both adds and checks. If an id was there already, the additions are the newest items, and are undone.
        list(map(by_id.setdefault, ids, repeat(part)))
        if len(by_id) < before + len(ids):
            while len(by_id) > before:
                by_id.popitem()
            return False
        part.ids += _HOLE * gap + packed
        return True

    def _put_singly(self, part: RunBlocks, first_offset: int, ids: Sequence[int]) -> None:
        run = part.run
        held = bytearray(part.ids)
        for offset, block_id in enumerate(ids, first_offset):
            if block_id in self.by_id:
                if self.counts_copies:
                    self.copies[block_id] = self.copies.get(block_id, 0) + 1
            elif block_id != HOLE:
                self.by_id[block_id] = part
                held += _HOLE * (offset + 1 - len(held) // HASH_BYTES)
                if held.startswith(_HOLE, HASH_BYTES * offset):
                    held[HASH_BYTES * offset : HASH_BYTES * (offset + 1)] = _pack_one(block_id)
                    run.flip(self.tier, self.bit, offset, offset + 1)
                else:
                    self.twins.setdefault((run, offset), {})[block_id] = None
                    self.twin_offsets[block_id] = offset
        part.ids = bytes(held)
        if not held:
            del self.by_run[run]

    def _take_from(self, part: RunBlocks, ids: Sequence[int], on_gone: OnGone | None) -> None:
        if self.twins and not (ids := [each for each in ids if not self._take_twin(part, each)]):
            return
        held = part.ids
        # Engines evict from the end of a chain: vLLM lists the last block first, and SGLang last.
        tail_first = _pack_one(ids[0]) if len(ids) == 1 else pack_ids(ids[::-1])
        if held.endswith(tail_first) or held.endswith(pack_ids(ids)):  # noqa: PIE810 (the second is rarely needed)
            end = len(held) // HASH_BYTES
            self._vacate(part, end - len(ids), end, on_gone)
        else:
            for block_id in ids:
                offset = part.offset_of(block_id)
                self._vacate(part, offset, offset + 1, on_gone)

    def _take_copy(self, block_id: int) -> bool:
        copies = self.copies.pop(block_id, 0)
        if copies > 1:
            self.copies[block_id] = copies - 1
        return copies > 0

    def _take_twin(self, part: RunBlocks, block_id: int) -> bool:
        """Removes the id if its block has a twin, which keeps the block held. Returns whether it had one."""
        is_twin = block_id in self.twin_offsets
        offset = self.twin_offsets.pop(block_id) if is_twin else part.offset_of(block_id)
        twins = self.twins.get((part.run, offset))
        if twins is None:
            return False
        if is_twin:
            del twins[block_id]
        else:
            successor, _ = twins.popitem()
            del self.twin_offsets[successor]
            part.ids = part.ids[: HASH_BYTES * offset] + _pack_one(successor) + part.ids[HASH_BYTES * (offset + 1) :]
        if not twins:
            del self.twins[part.run, offset]
        return True

    def _vacate(self, part: RunBlocks, start: int, end: int, on_gone: OnGone | None) -> None:
        if on_gone is not None:
            on_gone(part, start, end)
        run, held = part.run, part.ids
        run.flip(self.tier, self.bit, start, end)
        if HASH_BYTES * end < len(held):
            part.ids = held[: HASH_BYTES * start] + _HOLE * (end - start) + held[HASH_BYTES * end :]
            return
        while start and held.startswith(_HOLE, HASH_BYTES * (start - 1)):
            start -= 1
        part.ids = held[: HASH_BYTES * start]
        if not start:
            del self.by_run[run]
        if HASH_BYTES * end == len(run.hashes):
            self.tree.trim(run)


def _find_hole(ids: bytes, offset: int) -> int:
    position = ids.find(_HOLE, HASH_BYTES * offset)
    while position > 0 and position % HASH_BYTES:
        position = ids.find(_HOLE, position + 1)
    return (len(ids) if position < 0 else position) // HASH_BYTES


def held_ranges(ids: bytes) -> Iterable[tuple[int, int]]:
    start = 0
    while HASH_BYTES * start < len(ids):
        end = _find_hole(ids, start)
        if end > start:
            yield start, end
        start = end + 1
