"""The prefills that wait for each rank, in a form that scores all ranks at once."""

from collections.abc import Hashable

import numpy as np

from coordinator.core.placement import PlacementRequest
from coordinator.scheduler.filters import Floats


class QueuedWork:
    """The rank, the team and the predicted seconds of every waiter that is not deferred."""

    def __init__(self, width: int) -> None:
        self.seconds = np.zeros(width)
        """The total by slot."""
        self.deferred = 0
        """How many other waiters there are."""
        self._rows: dict[Hashable, int] = {}
        self._keys: list[Hashable] = []
        self._row_slots = np.zeros(16, np.intp)
        self._row_seconds = np.zeros(16)
        self._row_teams = np.zeros(16, np.int64)

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: Hashable, slot: int, seconds: float, request: PlacementRequest) -> None:
        row = self._rows[key] = len(self._keys)
        self._keys.append(key)
        if row == len(self._row_slots):
            self._row_slots, self._row_seconds = np.tile(self._row_slots, 2), np.tile(self._row_seconds, 2)
            self._row_teams = np.tile(self._row_teams, 2)
        self._row_slots[row], self._row_seconds[row], self._row_teams[row] = slot, seconds, _team(request)
        self.seconds[slot] += seconds

    def remove(self, key: Hashable) -> None:
        row, last_key = self._rows.pop(key), self._keys.pop()
        slot, last = self._row_slots.item(row), len(self._keys)
        self.seconds[slot] = max(self.seconds.item(slot) - self._row_seconds.item(row), 0.0)
        if row < last:
            self._keys[row], self._rows[last_key] = last_key, row
            self._row_slots[row], self._row_seconds[row] = self._row_slots[last], self._row_seconds[last]
            self._row_teams[row] = self._row_teams[last]

    def rivals(self, request: PlacementRequest) -> Floats:
        """By slot, the waiters of the request's own team and priority. It need not stand behind the others."""
        slots, teams = self._row_slots[: len(self._keys)], self._row_teams[: len(self._keys)]
        return np.bincount(slots, teams == _team(request), len(self.seconds)).astype(np.float64, copy=False)

    def delay(self, own_seconds: Floats | float) -> Floats:
        """By slot, the waiting that a new prefill adds.

        Of any two the shorter goes first, so one of them waits for as long as the shorter takes.
        """
        slots, seconds = self._row_slots[: len(self._keys)], self._row_seconds[: len(self._keys)]
        own = own_seconds[slots] if isinstance(own_seconds, np.ndarray) else own_seconds
        return np.bincount(slots, np.minimum(seconds, own), len(self.seconds)).astype(np.float64, copy=False)


def _team(request: PlacementRequest) -> int:
    return hash((request.team, request.priority))
