"""Requests held back so that short prompts need not wait behind long ones inside an engine."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from coordinator.core.fleet import RankId
from coordinator.core.placement import PlacementRequest
from coordinator.scheduler.load.pending_blocks import shared_blocks
from coordinator.scheduler.load.rank_state import RankState
from coordinator.scheduler.queue.order import Order, SortKey
from coordinator.scheduler.queue.waiter import Waiter

LOOK_AHEAD = 32
"""How many of a model's most urgent waiters a rank considers besides its own."""
DELAY_WEIGHT = 0.75
"""The share of a prefill that each waiter behind it is taken to lose. Some of them will move to another rank."""


class Entry(NamedTuple):
    """A waiter's position in a sorted line."""

    sort_key: SortKey
    serial: int
    waiter: Waiter


@dataclass(slots=True)
class ModelLine:
    """One model's waiters in order, with totals."""

    entries: list[Entry] = field(default_factory=list)
    seconds: float = 0.0
    deferred: int = 0
    deferred_tokens: int = 0

    def count(self, waiter: Waiter, sign: int) -> None:
        self.seconds += sign * waiter.added_seconds
        self.deferred += sign * waiter.deferred
        self.deferred_tokens += sign * waiter.deferred * waiter.added_tokens


class Queue:
    """Keeps every waiter sorted in its model's line and in its home rank's. A listed waiter must not be changed."""

    def __init__(self, order: Order) -> None:
        self.waiters: OrderedDict[Hashable, Waiter] = OrderedDict()
        """In order of `progressed`."""
        self.begun = 0
        self._order = order
        self._entries: dict[Waiter, Entry] = {}
        self._by_model: dict[str, ModelLine] = {}
        self._by_rank: dict[RankId, list[Entry]] = {}
        self._by_prompt: list[tuple[bytes, int, Waiter]] = []
        self._serial = count()

    def of_rank(self, rank: RankId) -> list[Entry]:
        return self._by_rank.get(rank, [])

    def of_model(self, model: str) -> ModelLine:
        return self._by_model.get(model) or ModelLine()

    def least_urgent(self) -> Waiter:
        """Of those that have not begun. There must be one."""
        lines = (reversed(line.entries) for line in self._by_model.values())
        lasts = (next((entry for entry in line if not entry.waiter.begun), None) for line in lines)
        return max(filter(None, lasts)).waiter

    def oldest(self) -> Waiter:
        return next(iter(self.waiters.values()))

    def seconds_ahead(self, waiter: Waiter) -> float:
        """The work of the model's waiters that go before this one."""
        line = self._by_model[waiter.request.model]
        position = bisect_left(line.entries, self._entries[waiter])
        if 2 * position < len(line.entries):
            return sum(entry.waiter.added_seconds for entry in line.entries[:position])
        return line.seconds - sum(entry.waiter.added_seconds for entry in line.entries[position:])

    def shared_tokens(self, waiter: Waiter, others: int) -> int:
        """How much of the prompt's start at least so many other waiters have too. The waiter must not be listed."""
        if not (hashes := waiter.hashes):
            return 0
        prompts = self._by_prompt
        middle = bisect_left(prompts, (hashes,))
        neighbours = [prompts[at][0] for at in (middle - others, middle + others - 1) if 0 <= at < len(prompts)]
        blocks = max((shared_blocks(hashes, other) for other in neighbours), default=0)
        return blocks * waiter.request.keys[0].block_size

    def next_for(self, state: RankState, model: str, passed_over: Container[Hashable], now: float) -> Waiter | None:
        """The most urgent waiter that is this rank's own, or that gains more by moving here than others lose."""
        own, line = self.of_rank(state.rank), self.of_model(model)
        ahead: dict[RankState, tuple[int, float]] = {}
        for _, _, waiter in line.entries[:LOOK_AHEAD]:
            home = waiter.home
            if waiter.not_before > now:
                continue
            if home is state:
                return waiter
            position, ahead_seconds = ahead.get(home, (0, 0.0))
            ahead[home] = position + 1, ahead_seconds + waiter.seconds
            if waiter.key in passed_over or state.rank not in waiter.hits.eligible.slots:
                continue
            saved = max(home.busy_until - now, now - home.late_after, 0.0) + ahead_seconds
            if waiter.deferred:
                saved += waiter.seconds
            elif not line.deferred:
                saved += DELAY_WEIGHT * waiter.seconds * (len(self._by_rank[home.rank]) - position - 1 - len(own))
            slower = waiter.seconds * (state.sampler.slowdown.factor / home.sampler.slowdown.factor - 1)
            recomputed = (waiter.hits.planned.item(home.slot) - waiter.hits.planned.item(state.slot)) * state.speed.b
            if saved > slower + waiter.recompute_weight * recomputed:
                return waiter
        return next((entry.waiter for entry in own if entry.waiter.not_before <= now), None)

    def helped_by(self, request: PlacementRequest, cached_tokens: int, state: RankState) -> Iterator[Waiter]:
        """The waiters that will find more on this rank than they think, now that it computes this prompt."""
        if not request.keys or not (hashes := request.keys[0].hashes):
            return
        middle = bisect_left(self._by_prompt, (hashes,))
        for side in (range(middle, len(self._by_prompt)), range(middle - 1, -1, -1)):
            for position in side[:LOOK_AHEAD]:
                other, _, waiter = self._by_prompt[position]
                shared_tokens = shared_blocks(hashes, other) * request.keys[0].block_size
                if shared_tokens <= cached_tokens:
                    break
                if state.rank in waiter.hits.eligible.slots and shared_tokens > waiter.hits.cached.item(state.slot):
                    yield waiter

    def add(self, waiter: Waiter) -> None:
        self.waiters[waiter.key] = waiter
        entry = self._entries[waiter] = Entry(self._order(waiter), next(self._serial), waiter)
        line = self._by_model[waiter.request.model] = self.of_model(waiter.request.model)
        line.count(waiter, 1)
        self.begun += waiter.begun
        insort(line.entries, entry)
        insort(self._by_rank.setdefault(waiter.home.rank, []), entry)
        insort(self._by_prompt, (waiter.hashes, entry.serial, waiter))
        if waiter.deferred:
            waiter.home.table.queued.deferred += 1
        else:
            waiter.home.table.queued.add(waiter, waiter.home.slot, waiter.seconds)

    def unlist(self, waiter: Waiter) -> None:
        """Takes the waiter out of its lines, but keeps its deadline for when it is added again."""
        if (entry := self._entries.pop(waiter, None)) is None:
            return
        home, line = waiter.home, self._by_model[waiter.request.model]
        line.count(waiter, -1)
        self.begun -= waiter.begun
        for entries in (line.entries, self._by_rank[home.rank]):
            del entries[bisect_left(entries, entry)]
        del self._by_prompt[bisect_left(self._by_prompt, (waiter.hashes, entry.serial))]
        if waiter.deferred:
            home.table.queued.deferred -= 1
        else:
            home.table.queued.remove(waiter)
        if not self._by_rank[home.rank]:
            del self._by_rank[home.rank]
        if not line.entries:
            del self._by_model[waiter.request.model]

    def unlist_all(self) -> list[Waiter]:
        """Returns the waiters with the most urgent first."""
        waiters = [entry.waiter for line in self._by_model.values() for entry in line.entries]
        for waiter in reversed(waiters):
            self.unlist(waiter)
        return waiters

    def renew(self, waiter: Waiter, now: float) -> None:
        """Starts its `max_queue_seconds` again."""
        waiter.progressed = now
        self.waiters.pop(waiter.key, None)
        self.waiters[waiter.key] = waiter

    def remove(self, waiter: Waiter) -> None:
        self.unlist(waiter)
        self.waiters.pop(waiter.key, None)
