"""The prefix tree: which ranks hold which blocks, with sets of ranks as bit masks.

A node is a run of blocks whose hashes are compared as bytes. Runs are never split: another continuation forks off at
an offset inside the run. So a block keeps its (run, offset) for life, and a new branch costs the same however many
ranks hold the trunk.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from coordinator.core.blocks import HASH_BYTES
from coordinator.scheduler.cache_view import Steps
from coordinator.scheduler.prefixes import shared_bytes

MAX_RUN_BYTES = HASH_BYTES * 1024
"""Bounds what is copied when a run grows and what is searched when a block is looked up."""
TIER_COUNT = 4
"""Device, host, disk, and the blocks that are offered to a pool."""


class Root(Struct, frozen=True, cache_hash=True, gc=False):
    """What two prompts must have in common before they can share blocks."""

    model: str
    namespace: str
    """What Motor's API calls a tenant. A coordinator's instances are all in the default one."""
    block_size: int
    adapter: str | None = None
    salt: str | None = None


class Run(Struct, gc=False, eq=False):
    """A node of the tree: consecutive blocks of one prompt.

    It is hidden from the cycle collector, whose passes over millions of blocks would stall placements.
    """

    root: Root
    parent: "Run | None"
    depth: int
    """How many blocks come before this run."""
    hashes: bytes
    edges: dict[int, int]
    """By `offset * TIER_COUNT + tier`: a mask of the ranks whose blocks in that tier start or stop at that offset."""
    forks: "dict[int, dict[bytes, Run]] | None" = None
    """The runs that branch off this one, by the offset at which they do and their first hash."""

    def flip(self, tier: int, bit: int, start: int, end: int) -> None:
        """The rank gains, or loses, all of the blocks from `start` up to `end`."""
        edges = self.edges
        for key in (start * TIER_COUNT + tier, end * TIER_COUNT + tier):
            mask = edges.pop(key, 0)
            # Most runs have one holder, and sharing its mask saves an integer as wide as the fleet.
            if mask != bit:
                edges[key] = mask ^ bit if mask else bit


Path = list[tuple[Run, int]]
"""The runs that a prompt follows from its root, each with the number of blocks that it shares."""

Span = tuple[Run, int, int]
"""A run, an offset and a number of blocks."""


class Tree:
    """The prefix tree of every rank's blocks, with one root for each kind of cache."""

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
        """The first run under the root, which is added if there is none."""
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
            if blocks := shared // HASH_BYTES:
                path.append((run, blocks))
                position += shared
            forks = run.forks.get(blocks) if run.forks else None
            run = forks.get(hashes[position : position + HASH_BYTES]) if forks else None
        return path

    def grow(self, run: Run, offset: int, hashes: bytes) -> list[Span]:
        """Finds or adds the blocks `hashes` after the first `offset` blocks of `run`, and returns where they are.

        The caller must then mark them as held, or call `trim`; otherwise they stay in the tree for ever.
        """
        spans: list[Span] = []
        position = 0
        while True:
            if HASH_BYTES * offset < len(run.hashes) and (
                shared := shared_bytes(run.hashes[HASH_BYTES * offset :], hashes, position)
            ):
                spans.append((run, offset, shared // HASH_BYTES))
                position += shared
                offset += shared // HASH_BYTES
            if position >= len(hashes):
                return spans
            first = hashes[position : position + HASH_BYTES]
            forks = run.forks.get(offset) if run.forks else None
            if forks and first in forks:
                run, offset = forks[first], 0
                continue
            if HASH_BYTES * offset != len(run.hashes) or HASH_BYTES * offset == MAX_RUN_BYTES:
                if forks is None:
                    run.forks = run.forks or {}
                    forks = run.forks[offset] = {}
                run = forks[first] = Run(run.root, run, run.depth + offset, b"", {})
                offset = 0
            added = hashes[position : position + MAX_RUN_BYTES - HASH_BYTES * offset]
            run.hashes += added
            spans.append((run, offset, len(added) // HASH_BYTES))
            position += len(added)
            offset += len(added) // HASH_BYTES

    def trim(self, run: Run) -> None:
        """Forgets the blocks at the end of the run that no rank holds and no fork needs."""
        while True:
            needed = max(run.edges) // TIER_COUNT if run.edges else 0
            if run.forks:
                needed = max(needed, max(run.forks))
            if needed or run.forks:
                run.hashes = run.hashes[: HASH_BYTES * needed]
                return
            first, parent = run.hashes[:HASH_BYTES], run.parent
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
        limit = count * TIER_COUNT
        for key in sorted(edges):
            if key >= limit:
                break
            if key >= TIER_COUNT and key % TIER_COUNT == tier and (stopped := ranks & edges[key]):
                steps.append((end + key // TIER_COUNT, stopped))
                ranks ^= stopped
        end += count
    if ranks and end:
        steps.append((end, ranks))
    steps.reverse()
    return steps


def reach_beyond(path: Path, tier: int, ranks: int, reached: Steps) -> Steps:
    """How far each rank gets if it continues in `tier` from the end of its match in faster tiers, `reached`."""
    flips: dict[int, int] = {}
    for run, count in path:
        open_ranks = 0
        for key, mask in run.edges.items():
            if key % TIER_COUNT == tier and key // TIER_COUNT < count:
                flips[run.depth + key // TIER_COUNT] = flips.get(run.depth + key // TIER_COUNT, 0) ^ mask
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
    holders = going = 0
    for position in sorted(flips.keys() | starts.keys()):
        holders ^= flips.get(position, 0)
        if stopped := going & ~holders:
            steps.append((position, stopped))
        going = (going | starts.get(position, 0)) & holders
    steps.reverse()
    return steps


def forks_along(path: Path) -> Iterator[tuple[int, int]]:
    """For each fork on the path or at its end: the blocks before it, and how many ways go on from it."""
    for run, count in path:
        for offset, branches in (run.forks or {}).items():
            ways = len(branches) + (HASH_BYTES * offset < len(run.hashes))
            if 0 < offset <= count and ways > 1:
                yield run.depth + offset, ways


def longest(steps: Iterable[tuple[int, int]]) -> Steps:
    """Keeps each rank's longest step, out of steps in any order."""
    merged: dict[int, int] = {}
    seen = 0
    for blocks, mask in sorted(steps, reverse=True):
        if mask := mask & ~seen:
            merged[blocks] = merged.get(blocks, 0) | mask
            seen |= mask
    return list(merged.items())
