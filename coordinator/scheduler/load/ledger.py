"""Every rank's account and every open ticket, kept across changes of the fleet."""

import math
from collections.abc import Hashable, Mapping, Sequence

from coordinator.core.fleet import Instance, RankId
from coordinator.scheduler.load.rank_state import DETACHED, LoadTable, RankState, Reservation
from coordinator.scheduler.load.speed import PrefillModel, PrefillSampler, Slowdown

REPORT_LIFE_SECONDS = 30.0


class Ledger:
    def __init__(self) -> None:
        self.columns = LoadTable(1)
        self.accounts: dict[RankId, RankState] = {}
        self.by_slot: dict[int, RankState] = {}
        self.curves: dict[str, PrefillModel] = {}
        self.tickets: dict[Hashable, Reservation] = {}
        self._turns = 0
        self._next_sweep = 0.0

    @property
    def width(self) -> int:
        return len(self.columns.turn)

    def set_fleet(self, instances: Sequence[Instance], slots: Mapping[RankId, int]) -> None:
        self.columns = LoadTable(max(slots.values(), default=-1) + 2)
        self.curves = {each.model: self.curves.get(each.model) or PrefillModel() for each in instances}
        self.by_slot = {}
        for account in self.accounts.values():
            account.slot, account.columns = DETACHED, self.columns
        for position, instance in enumerate(instances):
            for rank in instance.ranks:
                account = self.account((instance.id, rank.dp_rank), instance.model)
                if account.curve is not self.curves[instance.model]:
                    account.curve = self.curves[instance.model]
                    account.stopwatch = PrefillSampler(account.curve)
                if account.instance is None:
                    # First turns go across instances before they go across one instance's ranks.
                    account.turn = -1 / (1 + rank.dp_rank + position / len(instances))
                elif account.instance.started != instance.started:
                    account.stopwatch.pace = Slowdown()
                account.instance, account.slot = instance, slots[account.rank]
                self.by_slot[account.slot] = account
                account.capacity_tokens = instance.capacity_tokens or math.inf
                account.publish()
        for account in list(self.accounts.values()):
            self.close_if_gone(account)

    def account(self, rank: RankId, model: str) -> RankState:
        if rank not in self.accounts:
            self.accounts[rank] = RankState(rank, self.curves.get(model) or PrefillModel(), self.columns)
        return self.accounts[rank]

    def close_if_gone(self, account: RankState) -> None:
        if account.slot == DETACHED and not account.in_flight:
            self.accounts.pop(account.rank, None)

    def take_turn(self, account: RankState) -> None:
        self._turns += 1
        account.turn = self._turns
        account.publish()

    def expire_reports(self, now: float) -> None:
        if now < self._next_sweep:
            return
        self._next_sweep = now + REPORT_LIFE_SECONDS / 4
        for account in self.accounts.values():
            if account.report and now - account.reported > REPORT_LIFE_SECONDS:
                account.take_report(None, now)
