"""Compares what a rank's events promised with what it reported, and corrects the index."""

import math
from collections import deque
from statistics import median_low

from coordinator.conductor.index.rank_cache import RankCache
from coordinator.conductor.index.tree import Root, longest
from coordinator.core.blocks import HASH_BYTES
from coordinator.scheduler.cache_view import Steps

MISSES_TO_DELETE = 3
"""One short report proves nothing: the blocks may have been evicted while the request waited."""
_MAX_SUSPECTS = 256
_MIN_SHORTFALLS = 3


class Drift:
    """Deletes blocks that the events say a rank holds but that its replies repeatedly show it does not."""

    def __init__(self, cache: RankCache) -> None:
        self.blocks = 0
        """How many were found to be wrong."""
        self._cache = cache
        self._streak = 0
        self._suspects: dict[tuple[int, bytes], int] = {}
        """How often a block was the first one missing from a hit, by its position and hash."""

    def observe(self, root: Root, hashes: bytes, promised_blocks: int, hit_blocks: int, sent_at: float) -> None:
        if self._suspects:
            for position, block_hash in list(self._suspects):
                if position < hit_blocks and hashes.startswith(block_hash, HASH_BYTES * position):
                    del self._suspects[position, block_hash]
        # With speculative decoding an engine recomputes the last block of every hit.
        if hit_blocks >= promised_blocks - (hit_blocks > 0):
            if hit_blocks:
                self._streak = 0
            return
        suspect = (hit_blocks, hashes[HASH_BYTES * hit_blocks : HASH_BYTES * (hit_blocks + 1)])
        misses = self._suspects.pop(suspect, 0) + 1
        self._streak += 1
        if misses >= MISSES_TO_DELETE:
            self._correct(root, hashes[: HASH_BYTES * promised_blocks], hit_blocks, math.inf)
            return
        self._suspects[suspect] = misses
        if len(self._suspects) > _MAX_SUSPECTS:
            del self._suspects[next(iter(self._suspects))]
        if self._streak >= MISSES_TO_DELETE:
            self._correct(root, hashes[: HASH_BYTES * promised_blocks], hit_blocks, sent_at)

    def _correct(self, root: Root, hashes: bytes, first: int, keep_stored_after: float) -> None:
        """Deletes the prompt's blocks from `first` on.

        Those that the engine has stored again since `keep_stored_after` are really there, and stay as a single copy.
        """
        cache, device = self._cache, self._cache.device
        wrong = []
        for run, count in cache.tree.walk(root, hashes):
            ids = device.ids_at(run, min(count, max(0, first - run.depth)), count)
            if ids and device.by_run[run].stored_at > keep_stored_after:
                self.blocks += sum(device.copies.pop(block_id, 0) > 0 for block_id in ids)
            else:
                wrong += ids
        self.blocks += len(wrong)
        cache.changes += 1
        device.take_all_copies(wrong)
        cache.anchors.removed(wrong)


class Shortfall:
    """By how many blocks the hits of a hybrid model usually fall short of the match."""

    def __init__(self) -> None:
        self.blocks = 0
        self._recent: deque[int] = deque(maxlen=15)

    def observe(self, matched_blocks: int, hit_blocks: int) -> None:
        self._recent.append(max(0, matched_blocks - hit_blocks))
        if len(self._recent) >= _MIN_SHORTFALLS:
            self.blocks = median_low(self._recent)

    def discount(self, steps: Steps, ranks: int, ceiling_blocks: int) -> Steps:
        """Shortens the matches of `ranks` by the shortfall, but keeps a quarter, so that hits still teach us."""
        result = []
        for blocks, mask in steps:
            usable = min(blocks, ceiling_blocks)
            result += [(blocks, mask & ~ranks), (max(usable - self.blocks, (usable + 3) // 4, 1), mask & ranks)]
        return longest(result)
