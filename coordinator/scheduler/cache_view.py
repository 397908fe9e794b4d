"""What the scheduler needs to know about the ranks' caches. The conductor's index provides it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from coordinator.core.fleet import RankId
from coordinator.core.placement import PlacementRequest, PromptKeys

Steps = Sequence[tuple[int, int]]
"""Pairs of (blocks matched, bit mask of slots), longest first. A slot is in at most one pair."""

Loss = Literal["evicted", "cleared", "rank_removed"]
"""How a block left a rank's device memory."""


class Match(NamedTuple):
    """How far from the prompt's start each rank's blocks reach, for all ranks of the keys' block size."""

    device: Steps = ()
    host: Steps = ()
    """Only ranks that get further with their host tier than without it; likewise `disk`."""
    disk: Steps = ()


class CacheView(Protocol):
    """The ranks' caches, as the scheduler reads them and reports to them."""

    def slot(self, rank: RankId) -> int:
        """The rank's bit in masks and its position in arrays. Small, and reused after a rank leaves."""

    def block_size(self, instance: str) -> int: ...

    def match(self, request: PlacementRequest, keys: PromptKeys) -> Match: ...

    def evicted_last_use(self) -> NDArray[np.float64]:
        """By slot: when the block that the rank evicted most recently had last been used; NaN until it evicts."""

    def approximate_slots(self) -> int:
        """A mask of the silent ranks, whose blocks are guessed from our own placements."""

    def hybrid_slots(self) -> int:
        """A mask of the ranks whose engine may reuse less of a prompt than its blocks match."""

    def how_lost(self, request: PlacementRequest, keys: PromptKeys, block: int) -> Loss | None:
        """The latest way in which some rank lost this block of the prompt, if one did so recently."""

    def last_known_match(self, request: PlacementRequest, keys: PromptKeys, slots: int) -> Steps:
        """How far these ranks' device blocks reach, even if their events have stopped."""

    def routed(self, rank: RankId, request: PlacementRequest, keys: PromptKeys, now: float) -> None:
        """The prompt is being sent to the rank: its blocks there are in use, and its stores can be anchored."""

    def served(
        self,
        rank: RankId,
        request: PlacementRequest,
        keys: PromptKeys,
        promised_tokens: int,
        cached_tokens: int | None,
        now: float,
    ) -> None:
        """The rank answered the prompt. Its events had promised one number of cached tokens; it reported the other."""
