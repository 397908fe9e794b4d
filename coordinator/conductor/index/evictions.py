"""Which blocks the ranks have lost lately and how, in a fixed amount of memory."""

from typing import get_args

import numpy as np

from coordinator.conductor.index.tree import Root, Run
from coordinator.core.blocks import HASH_BYTES
from coordinator.scheduler.cache_view import Loss

_SLOTS = 1 << 20
_FLUSH_BYTES = 1 << 12
_UNSIGNED = (1 << 64) - 1
_LOSSES: tuple[Loss | None, ...] = (None, *get_args(Loss))
_LOSS_BITS = 2
"""The lowest bits of an entry are its place in `_LOSSES`."""


class EvictedBlocks:
    """Remembers recently lost blocks in a fixed table of fingerprints, where new ones overwrite old ones."""

    def __init__(self) -> None:
        self._table = np.zeros(_SLOTS, np.uint32)
        # Evictions are entered many at a time, because a call into numpy costs as much as a hundred blocks.
        self._hashes = bytearray()
        self._bases: list[int] = []
        self._counts: list[int] = []
        self._loss: Loss = "evicted"

    def add(self, run: Run, start: int, end: int, loss: Loss = "evicted") -> None:
        if loss != self._loss and self._hashes:
            self._flush()
        self._loss = loss
        self._bases.append((hash(run.root) + run.depth + start - len(self._hashes) // HASH_BYTES) & _UNSIGNED)
        self._counts.append(end - start)
        self._hashes += run.hashes[HASH_BYTES * start : HASH_BYTES * end]
        if len(self._hashes) >= _FLUSH_BYTES:
            self._flush()

    def how_lost(self, root: Root, position: int, block_hash: bytes) -> Loss | None:
        if block_hash in self._hashes:
            self._flush()
        fingerprint = (hash(root) + position + int.from_bytes(block_hash, "little")) & _UNSIGNED
        loss: int = self._table.item(fingerprint % _SLOTS) ^ ((fingerprint >> (32 + _LOSS_BITS)) << _LOSS_BITS)
        return _LOSSES[loss] if loss < len(_LOSSES) else None

    def _flush(self) -> None:
        fingerprints = np.array(self._bases, np.uint64).repeat(self._counts)
        fingerprints += np.frombuffer(self._hashes, "<u8")
        fingerprints += np.arange(len(fingerprints), dtype=np.uint64)
        entries = (fingerprints >> (32 + _LOSS_BITS)) << _LOSS_BITS | _LOSSES.index(self._loss)
        self._table[(fingerprints & (_SLOTS - 1)).view(np.int64)] = entries
        self._hashes, self._bases, self._counts = bytearray(), [], []
