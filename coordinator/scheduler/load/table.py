"""What policies read of the ranks' load."""

import math

import numpy as np

from coordinator.core.placement import PlacementRequest
from coordinator.scheduler.filters import EligibleRanks, Floats
from coordinator.scheduler.load.queued_work import QueuedWork

LATENESS_WEIGHT = 0.5
SORTED_SLOTS = 128
"""Up to this many, sorting them all is quicker than searching."""


class LoadTable:
    """The load of all ranks as arrays by slot, so that a policy scores them all at once."""

    def __init__(self, width: int) -> None:
        self.busy_until = np.full(width, -math.inf)
        """When the prefills that were sent should be done."""
        self.late_after = np.full(width, math.inf)
        """When the next first token is due."""
        self.extra_seconds = np.zeros(width)
        """The wait that running sequences and other people's traffic add."""
        self.queued = QueuedWork(width)
        self.factor = np.ones(width)
        self.sequences = np.zeros(width)
        self.decoding = np.zeros(width)
        self.total_decoding = 0.0
        self.active_tokens = np.zeros(width)
        self.kv_tokens = np.zeros(width)
        self.kv_share = np.zeros(width)
        """`kv_tokens` over the rank's capacity, or 0 if that is unknown. Shared prefixes can take it above 1."""
        self.turn = np.zeros(width)
        """Lowest for the rank that has waited longest for a request."""
        self.room = np.full(width, math.inf)
        """How many more sequences the rank may be sent."""
        self.turnover_seconds = np.zeros(width)
        """The time from one sequence's end to the next while the rank is full."""
        self.full_ranks = 0

    def with_room(self, ranks: EligibleRanks) -> Floats | None:
        """Their `exclusion_cost` without the members that are full, or None if all are."""
        costs = np.where(self.room > 0, ranks.exclusion_cost, math.inf)
        return costs if costs.min() == 0 else None

    def wait_for_room(self, request: PlacementRequest) -> Floats:
        """How long the request would wait on each rank for replies to end."""
        lacking: Floats = np.maximum(self.queued.rivals(request) + 1 - self.room, 0.0)
        return lacking * self.turnover_seconds

    def wait_seconds(self, own_seconds: Floats | float, now: float) -> Floats:
        """The waiting that a prefill meets or causes on each rank. A rank that is late looks ever worse."""
        free_at = np.maximum(self.busy_until, now)
        if self.late_after.item(self.late_after.argmin()) < now:
            late = np.maximum(now - self.late_after, 0.0)
            free_at = np.maximum(self.busy_until + (1 + LATENESS_WEIGHT) * late, now)
        wait: Floats = free_at - now + self.extra_seconds
        return wait + self.queued.delay(own_seconds) if self.queued else wait

    def cheapest(self, costs: Floats, count: int = 1, turn: Floats | None = None) -> list[int]:
        """The cheapest slots, in order. Among equals, the one that has waited longest for a request comes first."""
        turn = self.turn if turn is None else turn
        if len(costs) <= SORTED_SLOTS or count > SORTED_SLOTS:
            slots: list[int] = np.lexsort((turn, costs))[:count].tolist()
            return slots
        slots, costs = [], costs.copy()
        for _ in range(count):
            slots.append(int(np.where(costs == costs[costs.argmin()], turn, math.inf).argmin()))
            costs[slots[-1]] = math.inf
        return slots
