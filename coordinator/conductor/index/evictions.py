"""What the ranks have evicted lately, in a fixed amount of memory."""

import numpy as np

from coordinator.conductor.index.tree import Root, Run
from coordinator.core.blocks import HASH_BYTES

_SLOTS = 1 << 20
_FLUSH_BYTES = 1 << 12
_UNSIGNED = (1 << 64) - 1


class EvictedBlocks:
    """Remembers recently evicted blocks in a fixed table of fingerprints, where new ones overwrite old ones."""

    def __init__(self) -> None:
        self._table = np.zeros(_SLOTS, np.uint32)
        # Evictions are entered many at a time, because a call into numpy costs as much as a hundred blocks.
        self._hashes = bytearray()
        self._bases: list[int] = []
        self._counts: list[int] = []

    def add(self, run: Run, start: int, end: int) -> None:
        self._bases.append((hash(run.root) + run.depth + start - len(self._hashes) // HASH_BYTES) & _UNSIGNED)
        self._counts.append(end - start)
        self._hashes += run.hashes[HASH_BYTES * start : HASH_BYTES * end]
        if len(self._hashes) >= _FLUSH_BYTES:
            self._flush()

    def has(self, root: Root, position: int, block_hash: bytes) -> bool:
        if block_hash in self._hashes:
            self._flush()
        fingerprint = (hash(root) + position + int.from_bytes(block_hash, "little")) & _UNSIGNED
        return bool(self._table.item(fingerprint % _SLOTS) == fingerprint >> 32 | 1)

    def _flush(self) -> None:
        fingerprints = np.array(self._bases, np.uint64).repeat(self._counts)
        fingerprints += np.frombuffer(self._hashes, "<u8")
        fingerprints += np.arange(len(fingerprints), dtype=np.uint64)
        self._table[(fingerprints & (_SLOTS - 1)).view(np.int64)] = fingerprints >> 32 | 1
        self._hashes, self._bases, self._counts = bytearray(), [], []
