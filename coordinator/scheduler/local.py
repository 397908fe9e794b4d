"""Placement by a front end's own load, for when it has no conductor."""

from collections.abc import Hashable, Iterable

import msgspec
import numpy as np
from numpy.typing import NDArray

from coordinator.config.schema import Scheduling
from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import Outcome, Placement, PlacementRequest, PromptKeys, Refusal
from coordinator.scheduler.cache_view import Loss, Match, Steps
from coordinator.scheduler.policies.load_balance import LoadBalance
from coordinator.scheduler.scheduler import Scheduler


class NoCache:
    """A cache view in which no rank holds anything."""

    conversations = None

    def __init__(self) -> None:
        self._slots: dict[RankId, int] = {}
        self._block_sizes: dict[str, int] = {}

    def set_fleet(self, instances: Iterable[Instance]) -> None:
        fleet = list(instances)
        ranks = [(instance.id, rank.dp_rank) for instance in fleet for rank in instance.ranks]
        self._slots = {rank: slot for slot, rank in enumerate(ranks)}
        self._block_sizes = {instance.id: instance.block_size for instance in fleet}

    def slot(self, rank: RankId) -> int:
        return self._slots[rank]

    def block_size(self, instance: str) -> int:
        return self._block_sizes[instance]

    def match(self, request: PlacementRequest, keys: PromptKeys) -> Match:
        return Match()

    def forks(self, request: PlacementRequest, keys: PromptKeys) -> dict[int, int]:
        return {}

    def evicted_last_use(self) -> NDArray[np.float64]:
        return np.full(len(self._slots), np.nan)

    def approximate_slots(self) -> int:
        return 0

    def hybrid_slots(self) -> int:
        return 0

    def how_lost(self, request: PlacementRequest, keys: PromptKeys, block: int) -> Loss | None:
        return None

    def last_known_match(self, request: PlacementRequest, keys: PromptKeys, slots: int) -> Steps:
        return ()

    def routed(self, rank: RankId, request: PlacementRequest, keys: PromptKeys, now: float) -> None:
        pass

    def served(
        self,
        rank: RankId,
        request: PlacementRequest,
        keys: PromptKeys,
        promised_tokens: int,
        cached_tokens: int | None,
        now: float,
    ) -> None:
        pass


class NoConductor(LoadBalance):
    """Balances by load, and gives the conductor's absence as the reason."""

    blind_reason = "no_conductor"


class LocalScheduler:
    """The same filters and pairing as the conductor's, with no cache and no queue."""

    def __init__(self) -> None:
        self._cache = NoCache()
        self._scheduler = Scheduler(Scheduling(), self._cache, NoConductor(Scheduling()))

    def set_fleet(self, instances: Iterable[Instance], now: float) -> None:
        fleet = list(instances)
        self._cache.set_fleet(fleet)
        self._scheduler.set_fleet(fleet, now)

    def place(self, key: Hashable, request: PlacementRequest, now: float) -> Placement | Refusal:
        answer = self._scheduler.place(key, msgspec.structs.replace(request, keys=()), now)
        assert answer is not None, "this policy never queues"
        return answer

    def announce(
        self, key: Hashable, request: PlacementRequest, placement: Placement, prefilled: bool, now: float
    ) -> None:
        self._scheduler.announce(key, msgspec.structs.replace(request, keys=()), placement, prefilled, now)

    def prefill_done(self, key: Hashable, now: float) -> None:
        self._scheduler.prefill_done(key, now)

    def release(self, key: Hashable, outcome: Outcome, now: float) -> None:
        self._scheduler.release(key, outcome, now)
