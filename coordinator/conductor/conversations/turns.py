"""The requests that were sent to the ranks, kept in order of their content so that similar ones are neighbours."""

import math
from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass

from coordinator.conductor.conversations.past_media import PlacedText
from coordinator.conductor.index.rank_cache import RankCache
from coordinator.conductor.index.tree import Root
from coordinator.core.content import Content, MediaText
from coordinator.core.placement import Outcome, PromptKeys

NEIGHBOURS = 4
MAX_BYTES = 128 << 20
MAX_EXACT_BYTES = 16 << 20
"""For turns whose ids were right. They matter only if the next turn cannot be tokenized."""
_TURN_BYTES = 2048
"""What a turn is charged besides its hashes."""
_PLACED_TEXT_BYTES = 256

Scope = tuple[str, str | None, str | None]
"""A model, an adapter and a salt, which holds the tenant. Turns of different scopes never meet."""


@dataclass(slots=True, eq=False)
class SentTurn:
    """One request that was sent to a rank, and what has been learnt of its blocks there."""

    serial: int
    scope: Scope
    route: str
    content: Content
    cache: RankCache
    dialect: str
    ours: PromptKeys | None
    """Our own block hashes, until the turn is settled, if they are of the whole prompt."""
    tokens: int
    """The engine's count once it has given one."""
    sent_at: float
    pinned: bool
    clears: int
    """The rank's count of clears when it was sent."""
    computed_before: int
    """The tokens that the rank had been given to compute by then."""
    expected: bytes = b""
    """Until the turn is settled: the engine's block hashes of the start that it shares with an earlier turn."""
    prefilled_at: float = math.inf
    ended_at: float = math.inf
    outcome: Outcome | None = None
    """Set from the end of the attempt until the turn is settled, while its events may still be on their way."""
    checked_changes: int = -1
    blocks: bytes = b""
    """The block hashes of the prompt as the engine computed it; empty if the events have not shown them."""
    certain: bool = False
    """Whether `blocks` are surely its own."""
    exact: bool = False
    """Whether the rank stored the blocks that we predicted."""
    differs: str | None = None
    """If our ids were wrong, the feature that is blamed."""
    reuse: float = 1.0
    """The share of an earlier turn's blocks that a later one keeps. A template can rewrite what came before."""
    text: MediaText | None = None
    """Until the turn is settled: our ids for the text among its images."""
    leading: bytes = b""
    """Likewise, our block hashes before its first image."""
    leading_right: bool = False
    """Whether those were the engine's."""
    expected_starts: tuple[int, ...] = ()
    placed: tuple[PlacedText, ...] = ()
    """For each image, where the text after it lies in `blocks`; empty if that is not known."""

    @property
    def root(self) -> Root:
        _, adapter, salt = self.scope
        return self.cache.root(adapter, salt or None)


class Turns:
    """A table of turns within a budget of memory. The oldest go first."""

    def __init__(self) -> None:
        self._sorted: dict[Scope, list[tuple[bytes, int, SentTurn]]] = {}
        self._by_key: dict[tuple[Scope, int], SentTurn] = {}
        self._charged: tuple[OrderedDict[SentTurn, int], ...] = (OrderedDict(), OrderedDict())
        self._bytes = [0, 0]
        """This and `_charged` are indexed by `SentTurn.exact`."""

    def __len__(self) -> int:
        return sum(map(len, self._charged))

    def __contains__(self, turn: SentTurn) -> bool:
        return turn in self._charged[0] or turn in self._charged[1]

    def add(self, turn: SentTurn) -> None:
        insort(self._sorted.setdefault(turn.scope, []), (turn.content.hashes, turn.serial, turn))
        if turn.content.cache_key is not None:
            self._by_key[turn.scope, turn.content.cache_key] = turn
        self.charge(turn)

    def charge(self, turn: SentTurn) -> None:
        """Counts a listed turn's memory anew, and makes room for it."""
        self._refund(turn)
        charged, content = self._charged[turn.exact], turn.content
        size = _TURN_BYTES + len(content.hashes) + len(content.ends) + len(turn.blocks)
        charged[turn] = size = size + _PLACED_TEXT_BYTES * len(turn.placed)
        self._bytes[turn.exact] += size
        while self._bytes[turn.exact] > (MAX_EXACT_BYTES if turn.exact else MAX_BYTES):
            self.remove(next(iter(charged)))

    def remove(self, turn: SentTurn) -> None:
        if not self._refund(turn):
            return
        listed, key = self._sorted[turn.scope], turn.content.cache_key
        del listed[bisect_left(listed, (turn.content.hashes, turn.serial))]
        if not listed:
            del self._sorted[turn.scope]
        if key is not None and self._by_key.get((turn.scope, key)) is turn:
            del self._by_key[turn.scope, key]

    def remove_retired(self) -> None:
        """Drops the turns of ranks that have left the index."""
        for turn in [turn for charged in self._charged for turn in charged if turn.cache.retired]:
            self.remove(turn)

    def near(self, scope: Scope, hashes: bytes) -> list[SentTurn]:
        """The turns that share the most with this content, among a few others."""
        if not (listed := self._sorted.get(scope)):
            return []
        middle = bisect_left(listed, (hashes, math.inf))
        return [turn for _, _, turn in listed[max(middle - NEIGHBOURS, 0) : middle + NEIGHBOURS]]

    def worth_saving(self) -> list[SentTurn]:
        """Those whose blocks only the engine could tell us, the oldest first."""
        return [turn for turn in self._charged[False] if turn.blocks]

    def with_key(self, scope: Scope, cache_key: int) -> SentTurn | None:
        return self._by_key.get((scope, cache_key))

    def _refund(self, turn: SentTurn) -> bool:
        for kind, charged in enumerate(self._charged):
            if (size := charged.pop(turn, None)) is not None:
                self._bytes[kind] -= size
                return True
        return False
