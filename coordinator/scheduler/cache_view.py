"""What the scheduler needs to know about the ranks' caches. The conductor's index provides it."""

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from coordinator.core.content import Content
from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import Outcome, PlacementRequest, PromptKeys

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


class EarlierTurn(NamedTuple):
    """An earlier request whose content begins as a new one's does."""

    rank: RankId
    tokens: int
    """Of the start that they share, in whole blocks."""
    prompt_tokens: int
    """Of the new request, going by what the engine counted for the earlier one."""
    keys: PromptKeys | None
    """The shared blocks as the engine announced them, which any rank may hold. If None, `rank` is taken to."""
    differs: str | None
    """The feature that is blamed, if our ids for it were wrong."""
    text_starts: tuple[int, ...] = ()
    """Where the text after each shared image starts, if known. `keys` and `tokens` then include the new text."""


class ConversationView(Protocol):
    """Where earlier requests went, by their content. `key` names an attempt."""

    def earlier_turns(self, request: PlacementRequest, content: Content) -> list[EarlierTurn]:
        """The longest first, and only those that reach further than the request's own ids."""

    def doubts_ids(self, request: PlacementRequest, dialect: str) -> bool:
        """Whether the request has a feature for which our ids have lately been wrong."""

    def rank_of_key(self, request: PlacementRequest, cache_key: int) -> RankId | None: ...

    def sent(
        self,
        key: Hashable,
        rank: RankId,
        instance: Instance,
        request: PlacementRequest,
        keys: PromptKeys | None,
        cached_tokens: int,
        now: float,
    ) -> None: ...

    def prefilled(self, key: Hashable, now: float) -> None: ...

    def ended(self, key: Hashable, outcome: Outcome, stored: bool, now: float) -> None:
        """`stored` is whether the rank is already known to have stored the blocks that we predicted."""


class CacheView(Protocol):
    """The ranks' caches, as the scheduler reads them and reports to them."""

    @property
    def conversations(self) -> ConversationView | None: ...

    def slot(self, rank: RankId) -> int:
        """The rank's bit in masks and its position in arrays. Small, and reused after a rank leaves."""

    def block_size(self, instance: str) -> int: ...

    def match(self, request: PlacementRequest, keys: PromptKeys) -> Match: ...

    def forks(self, request: PlacementRequest, keys: PromptKeys) -> dict[int, int]:
        """Where cached prompts part along this one: by the blocks before each fork, how many ways go on from it."""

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
