"""The prefix tree: which ranks hold which blocks, with sets of ranks as bit masks.

A node is a run of blocks whose hashes are compared as bytes. Runs are never split: another continuation forks off at
an offset inside the run. So a block keeps its (run, offset) for life, and a new branch costs the same however many
ranks hold the trunk.
"""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from coordinator.scheduler.cache_view import Steps
from coordinator.scheduler.prefixes import shared_bytes

MAX_RUN_BYTES = 8 * 1024
"""Bounds what is copied when a run grows and what is searched when a block is looked up."""


class Root(NamedTuple):
    model: str
    tenant: str
    block_size: int
    adapter: str | None = None
    salt: str | None = None


class Run(Struct, gc=False, eq=False):
    """Hidden from the cycle collector, whose passes over millions of blocks would stall placements."""

    root: Root
    parent: "Run | None"
    depth: int
    """How many blocks come before this run."""
    hashes: bytes
    edges: dict[int, int]
    """By `offset << 2 | tier`: the ranks that hold exactly one of the blocks at offset - 1 and offset."""
    forks: "dict[int, dict[bytes, Run]] | None" = None
    """By offset and first hash."""

    def flip(self, tier: int, bit: int, start: int, end: int) -> None:
        """The rank gains, or loses, all of the blocks from `start` up to `end`."""
        edges = self.edges
        for key in (start << 2 | tier, end << 2 | tier):
            mask = edges.pop(key, 0)
            # Most runs have one holder, and sharing its mask saves an integer as wide as the fleet.
            if mask != bit:
                edges[key] = mask ^ bit if mask else bit


Path = list[tuple[Run, int]]
"""The runs that a prompt follows from its root, each with the number of blocks that it shares."""

Span = tuple[Run, int, int]
"""A run, an offset and a number of blocks."""


class Tree:
    def __init__(self) -> None:
        self.roots: dict[Root, Run] = {}
        self.tiers_used = 0
        """A bit for each tier that has ever held a block. Most fleets have one, and matching skips the rest."""

    def __del__(self) -> None:
        runs = list(self.roots.values())
        while runs:
            run = runs.pop()
            for forks in (run.forks or {}).values():
                runs += forks.values()
            run.parent = run.forks = None

    def plant(self, root: Root) -> Run:
        run = self.roots.get(root)
        if run is None:
            run = self.roots[root] = Run(root, None, 0, b"", {})
        return run

    def walk(self, root: Root, hashes: bytes) -> Path:
        path: Path = []
        run = self.roots.get(root)
        position = 0
        while run is not None:
            shared = shared_bytes(run.hashes, hashes, position)
            if shared:
                path.append((run, shared >> 3))
                position += shared
            forks = run.forks.get(shared >> 3) if run.forks else None
            run = forks.get(hashes[position : position + 8]) if forks else None
        return path

    def grow(self, run: Run, offset: int, hashes: bytes) -> list[Span]:
        """Finds or makes the places of blocks that follow the first `offset` of `run`. Hold them, or `trim`."""
        spans: list[Span] = []
        position = 0
        while True:
            if 8 * offset < len(run.hashes) and (shared := shared_bytes(run.hashes[8 * offset :], hashes, position)):
                spans.append((run, offset, shared >> 3))
                position += shared
                offset += shared >> 3
            if position >= len(hashes):
                return spans
            first = hashes[position : position + 8]
            forks = run.forks.get(offset) if run.forks else None
            if forks and first in forks:
                run, offset = forks[first], 0
                continue
            if 8 * offset != len(run.hashes) or 8 * offset == MAX_RUN_BYTES:
                if forks is None:
                    run.forks = run.forks or {}
                    forks = run.forks[offset] = {}
                run = forks[first] = Run(run.root, run, run.depth + offset, b"", {})
                offset = 0
            added = hashes[position : position + MAX_RUN_BYTES - 8 * offset]
            run.hashes += added
            spans.append((run, offset, len(added) >> 3))
            position += len(added)
            offset += len(added) >> 3

    def trim(self, run: Run) -> None:
        """Forgets the blocks at the end of the run that no rank holds and no fork needs."""
        while True:
            needed = max(run.edges) >> 2 if run.edges else 0
            if run.forks:
                needed = max(needed, max(run.forks))
            if needed or run.forks:
                run.hashes = run.hashes[: 8 * needed]
                return
            first, parent = run.hashes[:8], run.parent
            run.hashes, run.parent = b"", None
            if parent is None:
                if self.roots.get(run.root) is run:
                    del self.roots[run.root]
                return
            assert parent.forks is not None
            offset = run.depth - parent.depth
            forks = parent.forks[offset]
            del forks[first]
            if forks:
                return
            del parent.forks[offset]
            parent.forks = parent.forks or None
            run = parent


def reach(path: Path, tier: int, ranks: int) -> Steps:
    """How many blocks each of `ranks` holds from the start of the path without a hole."""
    steps = []
    end = 0
    for run, count in path:
        edges = run.edges
        going_on = ranks & edges.get(tier, 0)
        if going_on != ranks and end:
            steps.append((end, ranks ^ going_on))
        ranks = going_on
        if not ranks:
            break
        limit = count << 2
        for key in sorted(edges):
            if key >= limit:
                break
            if key > 3 and key & 3 == tier and (stopped := ranks & edges[key]):
                steps.append((end + (key >> 2), stopped))
                ranks ^= stopped
        end += count
    if ranks and end:
        steps.append((end, ranks))
    steps.reverse()
    return steps


def reach_beyond(path: Path, tier: int, ranks: int, reached: Steps) -> Steps:
    """Where the ranks get to that can go on in `tier` from where `reached` left them, which may be the start."""
    flips: dict[int, int] = {}
    for run, count in path:
        open_ranks = 0
        for key, mask in run.edges.items():
            if key & 3 == tier and key >> 2 < count:
                flips[run.depth + (key >> 2)] = flips.get(run.depth + (key >> 2), 0) ^ mask
                open_ranks ^= mask
        if open_ranks:
            flips[run.depth + count] = open_ranks
    if not flips:
        return ()
    starts = dict(reached)
    for mask in starts.values():
        ranks &= ~mask
    starts[0] = ranks
    steps = []
    holding = going = 0
    for position in sorted(flips.keys() | starts.keys()):
        holding ^= flips.get(position, 0)
        if stopped := going & ~holding:
            steps.append((position, stopped))
        going = (going | starts.get(position, 0)) & holding
    steps.reverse()
    return steps


def longest(steps: Iterable[tuple[int, int]]) -> Steps:
    """Keeps each rank's longest step, out of steps in any order."""
    merged: dict[int, int] = {}
    seen = 0
    for blocks, mask in sorted(steps, reverse=True):
        if mask := mask & ~seen:
            merged[blocks] = merged.get(blocks, 0) | mask
            seen |= mask
    return list(merged.items())
