"""The load of every rank, kept across changes of the fleet."""

import math
from collections.abc import Hashable, Mapping, Sequence

from coordinator.core.fleet import Instance, RankId
from coordinator.scheduler.load.rank_state import DETACHED, RankState, Reservation
from coordinator.scheduler.load.speed import PrefillModel, PrefillSampler, Slowdown
from coordinator.scheduler.load.table import LoadTable

REPORT_LIFE_SECONDS = 30.0


class Ledger:
    """Every rank's state, every model's learnt speed and every open reservation."""

    def __init__(self) -> None:
        self.table = LoadTable(1)
        self.ranks: dict[RankId, RankState] = {}
        self.by_slot: dict[int, RankState] = {}
        self.speeds: dict[str, PrefillModel] = {}
        self.reservations: dict[Hashable, Reservation] = {}
        self._turns = 0
        self._next_sweep = 0.0

    @property
    def width(self) -> int:
        return len(self.table.turn)

    def set_fleet(self, instances: Sequence[Instance], slots: Mapping[RankId, int], now: float) -> None:
        self.table = LoadTable(max(slots.values(), default=-1) + 2)
        self.speeds = {each.model: self.speeds.get(each.model) or PrefillModel() for each in instances}
        self.by_slot = {}
        for state in self.ranks.values():
            state.slot, state.table = DETACHED, self.table
        for position, instance in enumerate(instances):
            for rank in instance.ranks:
                state = self.state_of((instance.id, rank.dp_rank), instance.model)
                if state.speed is not self.speeds[instance.model]:
                    state.speed = self.speeds[instance.model]
                    state.sampler = PrefillSampler(state.speed)
                if state.instance is None:
                    # First turns go across instances before they go across one instance's ranks.
                    state.turn = -1 / (1 + rank.dp_rank + position / len(instances))
                elif state.instance.started != instance.started:
                    state.sampler.slowdown = Slowdown()
                    state.admission.forget_limits()
                state.instance, state.slot = instance, slots[state.rank]
                self.by_slot[state.slot] = state
                state.capacity_tokens = instance.capacity_tokens or math.inf
                state.admission.stated_limit = instance.max_running
                state.publish()
                state.publish_room(now)
        for state in list(self.ranks.values()):
            self.close_if_gone(state)

    def state_of(self, rank: RankId, model: str) -> RankState:
        if rank not in self.ranks:
            self.ranks[rank] = RankState(rank, self.speeds.get(model) or PrefillModel(), self.table)
        return self.ranks[rank]

    def close_if_gone(self, state: RankState) -> None:
        if state.slot == DETACHED and not state.in_flight:
            self.ranks.pop(state.rank, None)

    def take_turn(self, state: RankState) -> None:
        self._turns += 1
        state.turn = self._turns
        state.publish()

    def expire_reports(self, now: float) -> None:
        if now < self._next_sweep:
            return
        self._next_sweep = now + REPORT_LIFE_SECONDS / 4
        for state in self.ranks.values():
            if state.report and now - state.reported > REPORT_LIFE_SECONDS:
                state.take_report(None, now)
