"""One rank's prefix cache: chained block hashes and LRU eviction."""

import os
from array import array
from collections import OrderedDict
from dataclasses import dataclass

import xxhash


@dataclass(frozen=True)
class Stored:
    hashes: list[int]
    parent: int | None
    tokens: list[int]
    next_token: int = 0
    adapter: str | None = None
    salt: str | None = None


class PrefixCache:
    def __init__(self, block_size, capacity_blocks):
        self.block_size = block_size
        self.capacity_blocks = capacity_blocks
        self.blocks = OrderedDict()
        self._seed = os.urandom(8)  # Hashes are opaque, and differ after a restart.

    def hashes(self, ids, adapter=None, salt=None):
        parent, found = self._seed + repr((adapter, salt)).encode(), []
        for end in range(self.block_size, len(ids) + 1, self.block_size):
            parent = xxhash.xxh64_digest(parent + array("I", ids[end - self.block_size : end]).tobytes())
            found.append(int.from_bytes(parent, "big"))
        return found

    def _held(self, hashes):
        return next((index for index, block in enumerate(hashes) if block not in self.blocks), len(hashes))

    def cached_tokens(self, ids, adapter=None, salt=None):
        return self._held(self.hashes(ids[:-1], adapter, salt)) * self.block_size

    def store(self, ids, adapter=None, salt=None):
        """Returns what is new, if anything, and the hashes that it evicted."""
        hashes = self.hashes(ids, adapter, salt)[: self.capacity_blocks]
        held = self._held(hashes)
        for block in reversed(hashes):  # So that a chain is evicted from its tail.
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        evicted = [self.blocks.popitem(last=False)[0] for _ in range(len(self.blocks) - self.capacity_blocks)]
        if held == len(hashes):
            return None, evicted
        end = len(hashes) * self.block_size
        parent = hashes[held - 1] if held else None
        next_token = ids[end] if end < len(ids) else 0
        return Stored(hashes[held:], parent, ids[held * self.block_size : end], next_token, adapter, salt), evicted
