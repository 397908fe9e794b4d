"""Remembers where each request went, and tells the scheduler what a request that extends it will find there.

A turn is tied to the blocks that the rank's events announced for it. The tree then says which ranks hold them, and
so when they are gone. A turn whose blocks the events do not show counts as held until its rank is cleared, evicts
something newer, or has computed a cache's worth of other tokens.
"""

import math
from collections import deque
from collections.abc import Hashable, Mapping
from itertools import count

from msgspec.structs import replace

from coordinator.conductor.conversations.comparison import examine
from coordinator.conductor.conversations.media_turns import can_follow, follow_turns, media_text, place_media_text
from coordinator.conductor.conversations.renderings import Renderings
from coordinator.conductor.conversations.turns import Scope, SentTurn, Turns
from coordinator.conductor.index.approximate import DEFAULT_CAPACITY_TOKENS
from coordinator.conductor.index.evictions import EvictedBlocks
from coordinator.conductor.index.rank_cache import RankCache
from coordinator.core.blocks import HASH_BYTES
from coordinator.core.content import BYTES_PER_TOKEN, TEMPLATE, Content
from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import Outcome, PlacementRequest, PromptKeys
from coordinator.scheduler.cache_view import EarlierTurn
from coordinator.scheduler.load.pending_blocks import GRACE_SECONDS, shared_blocks

MAX_UNSETTLED = 16_384
LEAST_REUSE = 0.05
"""Enough to keep the conversation on its rank, so that a change for the better is seen."""


class Conversations:
    """The turns of all conversations, joined to the ranks' caches."""

    def __init__(self, evicted: EvictedBlocks) -> None:
        self.turns = Turns()
        self.renderings = Renderings()
        self._evicted = evicted
        self._caches: Mapping[RankId, RankCache] = {}
        self._computed: dict[RankId, int] = {}
        """The uncached tokens of all the turns that each rank was sent."""
        self._open: dict[Hashable, SentTurn] = {}
        self._unsettled: deque[tuple[float, SentTurn]] = deque()
        self._serials = count()

    def set_fleet(self, instances: Mapping[str, Instance], caches: Mapping[RankId, RankCache]) -> None:
        if any(caches.get(rank) is not cache for rank, cache in self._caches.items()):
            self.turns.remove_retired()
        self._caches = caches
        self._computed = {rank: self._computed.get(rank, 0) for rank in caches}
        self.renderings.keep_only(instances, {(each.model, each.dialect) for each in instances.values()})

    def tick(self, now: float) -> None:
        """Settles the turns whose events have had time to arrive."""
        unsettled = self._unsettled
        while unsettled and (unsettled[0][0] <= now or len(unsettled) > MAX_UNSETTLED):
            if (turn := unsettled.popleft()[1]).outcome is not None and turn in self.turns:
                self._examine(turn, last_time=True)

    # ConversationView

    def earlier_turns(self, request: PlacementRequest, content: Content) -> list[EarlierTurn]:
        return [earlier for earlier, _ in self._earlier_turns(request, content)]

    def _earlier_turns(self, request: PlacementRequest, content: Content) -> list[tuple[EarlierTurn, SentTurn]]:
        """The longest first. Leaves out the turns of which the request's own ids say as much."""
        found, past_media = [], []
        with_all_ids = [keys.dialect for keys in request.keys] if request.complete_ids else ()
        for turn in self.turns.near(_scope(request), content.hashes):
            if turn.exact and turn.dialect in with_all_ids:
                continue
            if turn.outcome is not None and turn.checked_changes != turn.cache.changes and turn in self.turns:
                self._examine(turn, last_time=False)
            parts_with_ids = _parts_with_right_ids(request, content, turn)
            if parts_with_ids == content.parts:
                continue
            if (parts := shared_blocks(turn.content.hashes, content.hashes)) <= parts_with_ids:
                continue
            if turn.placed and can_follow(request, content, turn, parts):
                past_media.append((parts, turn))
                continue
            size, tokens = turn.cache.block_size, _tokens_in(turn, parts)
            blocks, keys = int(tokens * turn.reuse) // size, None
            prompt_tokens = tokens + max(round(request.prompt_tokens * (1 - content.share(parts))), 0)
            if turn.blocks:
                keys = PromptKeys(turn.dialect, size, prompt_tokens, turn.blocks[: blocks * HASH_BYTES])
            elif self._is_gone(turn):
                self.turns.remove(turn)
                continue
            if blocks := min(blocks, (prompt_tokens - 1) // size):
                found.append((EarlierTurn(turn.cache.rank, blocks * size, prompt_tokens, keys, turn.differs), turn))
        if past_media:
            found += follow_turns(request, content, past_media)
        return sorted(found, key=lambda each: -each[0].tokens) if len(found) > 1 else found

    def doubts_ids(self, request: PlacementRequest, dialect: str) -> bool:
        content = request.content
        return content is not None and self.renderings.in_doubt(request.model, dialect, content.features)

    def rank_of_key(self, request: PlacementRequest, cache_key: int) -> RankId | None:
        turn = self.turns.with_key(_scope(request), cache_key)
        return None if turn is None or self._is_gone(turn) else turn.cache.rank

    def sent(
        self,
        key: Hashable,
        rank: RankId,
        instance: Instance,
        request: PlacementRequest,
        keys: PromptKeys | None,
        cached_tokens: int,
        now: float,
    ) -> None:
        content, cache = request.content, self._caches.get(rank)
        if content is None or cache is None or not instance.prefix_caching:
            return
        turn = self._open[key] = SentTurn(
            next(self._serials),
            _scope(request),
            request.route,
            content,
            cache,
            instance.dialect,
            keys if request.complete_ids else None,
            request.prompt_tokens,
            now,
            instance.can_pin(request.route),
            cache.clears,
            self._computed[rank],
        )
        self._computed[rank] += max(request.prompt_tokens - cached_tokens, 0)
        if request.media_text:
            turn.text, turn.leading = media_text(request, content, instance.dialect), keys.hashes if keys else b""
        for earlier, before in self._earlier_turns(request, content):
            if earlier.keys and (earlier.keys.dialect, earlier.keys.block_size) == _layout(turn):
                turn.expected, turn.differs, turn.reuse = earlier.keys.hashes, earlier.differs, before.reuse
                turn.expected_starts = earlier.text_starts
                cache.device.touch(cache.tree.walk(turn.root, turn.expected), now)
                break
        self.turns.add(turn)

    def prefilled(self, key: Hashable, now: float) -> None:
        if turn := self._open.get(key):
            turn.prefilled_at = min(turn.prefilled_at, now)

    def ended(self, key: Hashable, outcome: Outcome, stored: bool, now: float) -> None:
        if (turn := self._open.pop(key, None)) is None or turn not in self.turns:
            return
        if not outcome.succeeded and turn.prefilled_at > now:
            self.turns.remove(turn)
            return
        if turn.ours is not None and outcome.prompt_tokens == turn.ours.tokens + (outcome.cached_tokens or 0):
            # The Messages API's counts add up to this where an engine's `input_tokens` includes the cached ones.
            outcome = replace(outcome, prompt_tokens=turn.ours.tokens)
        turn.outcome, turn.tokens = outcome, outcome.prompt_tokens or turn.tokens
        turn.prefilled_at, turn.ended_at = min(turn.prefilled_at, now), now
        turn.exact = stored and turn.ours is not None
        self._examine(turn, last_time=False)
        if turn.outcome is not None:
            self._unsettled.append((now + GRACE_SECONDS, turn))
        self.tick(now)

    def _examine(self, turn: SentTurn, last_time: bool) -> None:
        blocks = turn.blocks
        final = examine(turn, self._evicted, self.renderings, last_time)
        if turn.text is not None and turn.blocks != blocks:
            place_media_text(turn)
        if final:
            self._settle(turn)

    def _settle(self, turn: SentTurn) -> None:
        """Nothing more will be learnt of the turn, and it stands for those that it extends on its rank."""
        hashes, outcome = turn.content.hashes, turn.outcome
        if outcome and turn.expected and turn.blocks and outcome.cached_tokens is not None:
            # Either sign alone can be an eviction, or another request's blocks.
            kept = max(shared_blocks(turn.expected, turn.blocks), outcome.cached_tokens // turn.cache.block_size)
            # What was expected had already been cut to the earlier turn's reuse.
            share = kept * HASH_BYTES / len(turn.expected) * turn.reuse
            turn.reuse = max(share, LEAST_REUSE) if share < 0.5 else 1.0
        else:
            turn.reuse = 1.0
        turn.outcome, turn.ours, turn.text, turn.expected, turn.leading = None, None, None, b"", b""
        for other in self.turns.near(turn.scope, hashes):
            if other.cache is not turn.cache or other.serial >= turn.serial or other.outcome is not None:
                continue
            if hashes.startswith(other.content.hashes) and other.content.cache_key in (None, turn.content.cache_key):
                self.turns.remove(other)
        self.turns.charge(turn)

    def _is_gone(self, turn: SentTurn) -> bool:
        cache = turn.cache
        capacity_tokens = cache.layout.capacity_tokens or DEFAULT_CAPACITY_TOKENS
        if cache.clears != turn.clears or cache.retired or cache.evicted_last_use > turn.ended_at:
            return True
        return turn.ended_at < math.inf and self._computed[cache.rank] - turn.computed_before > capacity_tokens


def _scope(request: PlacementRequest) -> Scope:
    return request.model, request.adapter, request.salt


def _layout(turn: SentTurn) -> tuple[str, int]:
    return turn.dialect, turn.cache.block_size


def _parts_with_right_ids(request: PlacementRequest, content: Content, turn: SentTurn) -> int:
    """How many of the request's leading parts its own ids cover on the turn's rank."""
    wrong = None if turn.exact else turn.differs
    if wrong and (wrong == TEMPLATE or wrong in content.features or turn.content.opening == content.opening):
        return 0
    for keys in request.keys:
        if keys.dialect == turn.dialect:
            return content.parts if request.complete_ids else content.media[0] if content.media else 0
    return 0


def _tokens_in(turn: SentTurn, parts: int) -> int:
    """How many of the turn's tokens its leading parts make."""
    content = turn.content
    tokens = int(turn.tokens * content.share(parts))
    if content.media and content.media[-1] >= parts:
        # An image that is not shared may be far longer than its estimate, and must not add to the match.
        return min(tokens, content.size(parts) // BYTES_PER_TOKEN)
    return tokens
