"""The blocks that requests in flight are about to store, known before their events arrive."""

from bisect import bisect_left, insort
from collections import deque
from itertools import count

import numpy as np
from numpy.typing import NDArray

from coordinator.core.blocks import HASH_BYTES
from coordinator.core.fleet import RankId
from coordinator.core.placement import PlacementRequest, PromptKeys
from coordinator.scheduler.prefixes import shared_bytes

GRACE_SECONDS = 1.0
"""How long a prompt stays after its prefill if its rank publishes nothing more: events travel apart from replies."""

NEIGHBOURS = 6

PromptScope = tuple[str, str | None, str | None, str, int]
PendingPrompt = tuple[bytes, int, RankId, PromptScope]


def shared_blocks(first: bytes, second: bytes) -> int:
    return shared_bytes(first, second, 0) // HASH_BYTES


def _scope(request: PlacementRequest, keys: PromptKeys) -> PromptScope:
    return request.model, request.adapter, request.salt, keys.dialect, keys.block_size


class PendingBlocks:
    """The prompts in flight, kept sorted so that those that share the most with a new one are its neighbours."""

    def __init__(self) -> None:
        self._prompts: dict[PromptScope, list[PendingPrompt]] = {}
        self._fading: dict[RankId, deque[tuple[float, PendingPrompt]]] = {}
        self._next_sweep = 0.0
        self._serial = count()

    def __len__(self) -> int:
        return sum(map(len, self._prompts.values()))

    def __bool__(self) -> bool:
        return bool(self._prompts)

    def add(self, rank: RankId, request: PlacementRequest, keys: PromptKeys) -> PendingPrompt:
        entry = (keys.hashes, next(self._serial), rank, _scope(request, keys))
        insort(self._prompts.setdefault(entry[3], []), entry)
        return entry

    def remove(self, entry: PendingPrompt) -> None:
        prompts = self._prompts[entry[3]]
        del prompts[bisect_left(prompts, entry)]
        if not prompts:
            del self._prompts[entry[3]]

    def fade(self, entry: PendingPrompt, now: float) -> None:
        """The prefill is over. The entry goes with the rank's next events, or after the grace period."""
        self._fading.setdefault(entry[2], deque()).append((now + GRACE_SECONDS, entry))

    def is_fading(self, rank: RankId) -> bool:
        return rank in self._fading

    def forget_faded(self, rank: RankId) -> None:
        for _, entry in self._fading.pop(rank, ()):
            self.remove(entry)

    def expire(self, now: float) -> None:
        if now < self._next_sweep:
            return
        self._next_sweep = now + GRACE_SECONDS / 4
        for rank, fading in list(self._fading.items()):
            while fading and fading[0][0] <= now:
                self.remove(fading.popleft()[1])
            if not fading:
                del self._fading[rank]

    def extend(
        self, cached: NDArray[np.float64], slots: dict[RankId, int], request: PlacementRequest, keys: PromptKeys
    ) -> int:
        """Raises `cached`, tokens by slot, to what is in flight on those ranks. Returns the highest value written."""
        prompts = self._prompts.get(_scope(request, keys))
        if not prompts:
            return 0
        middle = bisect_left(prompts, (keys.hashes,))
        longest, max_blocks = 0, keys.max_hit_blocks
        for side in (prompts[middle : middle + NEIGHBOURS], prompts[max(middle - NEIGHBOURS, 0) : middle][::-1]):
            blocks = max_blocks
            for hashes, _, rank, _ in side:
                slot = slots.get(rank)
                if slot is None or cached[slot] >= blocks * keys.block_size:
                    continue
                if not hashes.startswith(shared := keys.hashes[: blocks * HASH_BYTES]):
                    blocks = shared_blocks(shared, hashes)
                if not blocks:
                    break
                if blocks * keys.block_size > cached[slot]:
                    cached[slot] = blocks * keys.block_size
                    longest = max(longest, blocks * keys.block_size)
        return longest
