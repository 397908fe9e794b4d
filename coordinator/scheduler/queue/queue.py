"""Requests held back so that short prompts need not wait behind long ones inside an engine."""

import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass
from itertools import count

from coordinator.core.fleet import RankId
from coordinator.core.placement import PlacementRequest
from coordinator.scheduler.filters import EligibleRanks, Floats
from coordinator.scheduler.load.pending_blocks import shared_blocks
from coordinator.scheduler.load.rank_state import RankState

AGEING = 0.1
"""Each second waited counts as this many seconds less work, so a long prompt cannot starve."""
LEAD_OVERHEADS = 2.0
BATCH_OVERHEADS = 8.0
LATE_SLOWDOWN = 20.0
"""A rank that is late is still fed, but this many times more slowly, so no prediction can block it for good."""
LOOK_AHEAD = 32
"""How many of a model's most urgent waiters a rank considers besides its own."""
DELAY_WEIGHT = 0.3
"""The share of a prefill that each waiter behind it is taken to lose. Many of them will move or overtake it."""

Place = tuple[int, float, int, "Waiter"]


@dataclass(slots=True, eq=False)
class Waiter:
    key: Hashable
    request: PlacementRequest
    arrived: float
    home: RankState
    """The rank that it will go to unless another is ready first."""
    seconds: float
    """Its predicted prefill there."""
    eligible: EligibleRanks
    cached: Floats
    congestion: float
    recheck_at: float
    """From then on, if its rank is late, the choice is made again."""
    place: Place | None = None


def ready_at(state: RankState, seconds: float, queued_seconds: float) -> float:
    """When the rank should be sent a prefill of this length.

    That is a round trip before it runs dry, or sooner while the prefill fits in a batch with those already sent.
    A batch spreads the fixed time of a step, so it is worth more, and is made larger, the more work is waiting.
    """
    overhead = state.overhead_seconds
    batch = BATCH_OVERHEADS * overhead + math.sqrt(BATCH_OVERHEADS * overhead * queued_seconds)
    when = state.idle_at - max(LEAD_OVERHEADS * overhead, batch - seconds)
    # Past the time of the next first token, its absence would show that the rank is not keeping to the prediction.
    return when + LATE_SLOWDOWN * max(when - state.late_after, 0.0)


def _hashes(request: PlacementRequest) -> bytes:
    return request.keys[0].hashes if request.keys else b""


class Queue:
    """Every waiter stands in its model's line and in its home rank's, by priority and then by aged length."""

    def __init__(self) -> None:
        self.waiters: OrderedDict[Hashable, Waiter] = OrderedDict()
        """In order of arrival."""
        self._by_model: dict[str, list[Place]] = {}
        self._by_rank: dict[RankId, list[Place]] = {}
        self._by_prompt: list[tuple[bytes, int, Waiter]] = []
        self._serial = count()

    def of_rank(self, rank: RankId) -> list[Place]:
        return self._by_rank.get(rank, [])

    def least_urgent(self) -> Waiter:
        return max(line[-1] for line in self._by_model.values())[3]

    def oldest(self) -> Waiter:
        return next(iter(self.waiters.values()))

    def next_for(self, state: RankState, model: str, passed_over: Container[Hashable], now: float) -> Waiter | None:
        """The most urgent waiter that is this rank's own, or that gains more by moving here than others lose."""
        own = self.of_rank(state.rank)
        ahead: dict[RankState, tuple[int, float]] = {}
        for *_, waiter in self._by_model.get(model, [])[:LOOK_AHEAD]:
            home = waiter.home
            if home is state:
                return waiter
            position, ahead_seconds = ahead.get(home, (0, 0.0))
            ahead[home] = position + 1, ahead_seconds + waiter.seconds
            if waiter.key in passed_over or state.rank not in waiter.eligible.slots:
                continue
            behind = len(self._by_rank[home.rank]) - position - 1
            saved = max(home.busy_until - now, now - home.late_after, 0.0) + ahead_seconds
            saved += DELAY_WEIGHT * waiter.seconds * (behind - len(own))
            slower = waiter.seconds * (state.sampler.slowdown.factor / home.sampler.slowdown.factor - 1)
            recomputed = (waiter.cached.item(home.slot) - waiter.cached.item(state.slot)) * state.speed.b
            if saved > slower + (1 + waiter.congestion) * recomputed:
                return waiter
        return own[0][3] if own else None

    def helped_by(self, request: PlacementRequest, cached_tokens: int, state: RankState) -> Iterator[Waiter]:
        """The waiters that will find more on this rank than they think, now that it computes this prompt."""
        hashes = _hashes(request)
        if not hashes:
            return
        middle = bisect_left(self._by_prompt, (hashes,))
        for side in (range(middle, len(self._by_prompt)), range(middle - 1, -1, -1)):
            for position in side[:LOOK_AHEAD]:
                other, _, waiter = self._by_prompt[position]
                shared_tokens = shared_blocks(hashes, other) * request.keys[0].block_size
                if shared_tokens <= cached_tokens:
                    break
                if state.rank in waiter.eligible.slots and shared_tokens > waiter.cached.item(state.slot):
                    yield waiter

    def add(self, waiter: Waiter) -> None:
        self.waiters[waiter.key] = waiter
        waiter.place = (waiter.request.priority, waiter.seconds + AGEING * waiter.arrived, next(self._serial), waiter)
        insort(self._by_model.setdefault(waiter.request.model, []), waiter.place)
        insort(self._by_rank.setdefault(waiter.home.rank, []), waiter.place)
        insort(self._by_prompt, (_hashes(waiter.request), waiter.place[2], waiter))
        waiter.home.table.queued_seconds[waiter.home.slot] += waiter.seconds

    def unlist(self, waiter: Waiter) -> None:
        """Takes the waiter out of its lines, but keeps its order of arrival for when it lines up again."""
        if waiter.place is None:
            return
        home = waiter.home
        for line in (self._by_model[waiter.request.model], self._by_rank[home.rank]):
            del line[bisect_left(line, waiter.place)]
        del self._by_prompt[bisect_left(self._by_prompt, (_hashes(waiter.request), waiter.place[2]))]
        waiter.place = None
        home.table.queued_seconds[home.slot] -= waiter.seconds
        if not self._by_rank[home.rank]:
            del self._by_rank[home.rank]
            home.table.queued_seconds[home.slot] = 0.0
        if not self._by_model[waiter.request.model]:
            del self._by_model[waiter.request.model]

    def unlist_all(self) -> list[Waiter]:
        """Steps every waiter out, and returns them with the most urgent first."""
        waiters = [place[3] for line in self._by_model.values() for place in line]
        for waiter in reversed(waiters):
            self.unlist(waiter)
        return waiters

    def remove(self, waiter: Waiter) -> None:
        self.unlist(waiter)
        self.waiters.pop(waiter.key, None)
