"""The turns that are known by content alone, as plain values. The types here are format 1 of the snapshot's turns.

A saved turn only says which blocks some content makes. Whether a rank holds them is for the index to say, so the turn
needs no replay to confirm it.
"""

import math
from collections.abc import Iterable
from itertools import count

from msgspec import Struct

from coordinator.conductor.conversations.past_media import PlacedText
from coordinator.conductor.conversations.turns import SentTurn, Turns
from coordinator.conductor.index.rank_cache import RankCache
from coordinator.core.content import Content
from coordinator.core.fleet import RankId


class TurnDump(Struct, gc=False):
    """One turn, in a snapshot."""

    rank: RankId
    scope: tuple[str, str | None, str | None]
    dialect: str
    parts: bytes
    ends: bytes
    media: tuple[int, ...]
    opening: int
    tokens: int
    blocks: bytes
    placed: list[tuple[int, int, int, int]]
    differs: str | None
    reuse: float
    leading_right: bool


def dump_turn(turn: SentTurn) -> TurnDump:
    content = turn.content
    return TurnDump(
        turn.cache.rank,
        turn.scope,
        turn.dialect,
        content.hashes,
        content.ends,
        content.media,
        content.opening,
        turn.tokens,
        turn.blocks,
        list(turn.placed),
        turn.differs,
        turn.reuse,
        turn.leading_right,
    )


class SavedTurns:
    """The turns from a snapshot, until their ranks join."""

    def __init__(self, dumps: Iterable[TurnDump]) -> None:
        self.by_rank: dict[RankId, list[TurnDump]] = {}
        for dump in dumps:
            self.by_rank.setdefault(dump.rank, []).append(dump)
        self._serials = count(-sum(map(len, self.by_rank.values())))
        """Below those of all new turns."""

    def restore(self, cache: RankCache, turns: Turns) -> None:
        for dump in self.by_rank.pop(cache.rank, ()):
            if dump.scope[0] == cache.layout.model:
                turns.add(self._restored(dump, cache))

    def _restored(self, dump: TurnDump, cache: RankCache) -> SentTurn:
        return SentTurn(
            serial=next(self._serials),
            scope=dump.scope,
            route="",
            content=Content(dump.parts, dump.ends, dump.media, opening=dump.opening),
            cache=cache,
            dialect=dump.dialect,
            ours=None,
            tokens=dump.tokens,
            sent_at=-math.inf,
            pinned=True,
            clears=cache.clears,
            computed_before=0,
            blocks=dump.blocks,
            placed=tuple(map(PlacedText._make, dump.placed)),
            differs=dump.differs,
            reuse=dump.reuse,
            leading_right=dump.leading_right,
        )
