"""Requests held back so that short prompts need not wait behind long ones inside an engine."""

import math
from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count

from coordinator.fleet.view import RankId
from coordinator.scheduler.ledger import Account
from coordinator.scheduler.pools import Floats, Pool
from coordinator.scheduler.types import Demand

AGEING = 0.1
"""Each second waited counts as this many seconds less work, so a long prompt cannot starve."""
LEAD_OVERHEADS = 2.0
BATCH_OVERHEADS = 8.0

Place = tuple[int, float, int, "Waiter"]


@dataclass(slots=True, eq=False)
class Waiter:
    key: Hashable
    demand: Demand
    arrived: float
    home: Account
    """The rank that it will go to unless another is ready first."""
    seconds: float
    """Its predicted prefill there."""
    pool: Pool
    cached: Floats
    place: Place | None = None


def ready_at(account: Account, seconds: float, queued_seconds: float) -> float:
    """When the rank should be sent a prefill of this length.

    That is a round trip before it runs dry, or sooner while the prefill fits in a batch with those already sent.
    A batch spreads the fixed time of a step, so it is worth more, and is made larger, the more work is waiting.
    """
    overhead = account.overhead_seconds
    batch = BATCH_OVERHEADS * overhead + math.sqrt(BATCH_OVERHEADS * overhead * queued_seconds)
    dry = account.busy_until - overhead * len(account.prefilling)
    return dry - max(LEAD_OVERHEADS * overhead, batch - seconds)


class Queue:
    """Every waiter stands in its model's line and in its home rank's, by priority and then by aged length."""

    def __init__(self) -> None:
        self.waiters: dict[Hashable, Waiter] = {}
        """In order of arrival."""
        self._by_model: dict[str, list[Place]] = {}
        self._by_rank: dict[RankId, list[Place]] = {}
        self._serial = count()

    def of_model(self, model: str) -> list[Place]:
        return self._by_model.get(model, [])

    def of_rank(self, rank: RankId) -> list[Place]:
        return self._by_rank.get(rank, [])

    def least_urgent(self) -> Waiter | None:
        return max(line[-1] for line in self._by_model.values())[3] if self._by_model else None

    def line_up(self, waiter: Waiter) -> None:
        self.waiters[waiter.key] = waiter
        waiter.place = (waiter.demand.priority, waiter.seconds + AGEING * waiter.arrived, next(self._serial), waiter)
        insort(self._by_model.setdefault(waiter.demand.model, []), waiter.place)
        insort(self._by_rank.setdefault(waiter.home.rank, []), waiter.place)
        waiter.home.columns.queued_seconds[waiter.home.slot] += waiter.seconds

    def step_out(self, waiter: Waiter) -> None:
        """Takes the waiter out of its lines, but keeps its order of arrival for when it lines up again."""
        if waiter.place is None:
            return
        home = waiter.home
        for line in (self._by_model[waiter.demand.model], self._by_rank[home.rank]):
            del line[bisect_left(line, waiter.place)]
        waiter.place = None
        home.columns.queued_seconds[home.slot] -= waiter.seconds
        if not self._by_rank[home.rank]:
            del self._by_rank[home.rank]
            home.columns.queued_seconds[home.slot] = 0.0
        if not self._by_model[waiter.demand.model]:
            del self._by_model[waiter.demand.model]

    def remove(self, waiter: Waiter) -> None:
        self.step_out(waiter)
        self.waiters.pop(waiter.key, None)
