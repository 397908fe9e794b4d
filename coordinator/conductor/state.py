"""The index and the scheduler joined, with no I/O and no clock. The server and the simulator both drive this."""

import math
from collections.abc import Iterable, Sequence

from coordinator.conductor.index.index import Index
from coordinator.config.schema import Scheduling
from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import WorkingSet
from coordinator.scheduler.policies.base import Policy
from coordinator.scheduler.scheduler import Scheduler
from engine_adapters.events import Event


class ConductorState:
    """Keeps the scheduler in step with the index, and says when the queue next needs a timer."""

    def __init__(self, settings: Scheduling, policy: Policy | None = None) -> None:
        self.index = Index()
        self.scheduler = Scheduler(settings, self.index, policy)
        self._instances: Sequence[Instance] = ()
        self._timer_at = math.inf

    def set_fleet(self, instances: Iterable[Instance], now: float) -> None:
        self._instances = list(instances)
        self.index.set_fleet(self._instances)
        self.scheduler.set_fleet(self._instances, now)

    def apply_events(self, rank: RankId, events: Iterable[Event], now: float) -> bool:
        """Returns whether any block was stored, in which case the scheduler should be polled."""
        if stored := self.index.apply(rank, events, now):
            self.scheduler.blocks_stored(rank, now)
        return stored

    def new_timer(self) -> float | None:
        """When to poll the scheduler next, if that is before the timer that is already set."""
        when = self.scheduler.next_poll()
        if when is None or when >= self._timer_at:
            return None
        self._timer_at = when
        return when

    def timer_fired(self, when: float) -> None:
        if when == self._timer_at:
            self._timer_at = math.inf

    def working_sets(self, now: float) -> list[WorkingSet]:
        by_model: dict[str, list[tuple[int, int | None]]] = {}
        for instance in self._instances:
            if instance.role != "decode" and instance.state == "serving":
                by_model.setdefault(instance.model, []).extend(
                    self._held_and_capacity(instance, rank.dp_rank) for rank in instance.ranks
                )
        return [
            WorkingSet(
                model,
                *self.scheduler.deferred(model, now),
                held_tokens=sum(held for held, _ in ranks),
                capacity_tokens=sum(each or 0 for _, each in ranks) if all(each for _, each in ranks) else None,
            )
            for model, ranks in by_model.items()
        ]

    def _held_and_capacity(self, instance: Instance, dp_rank: int) -> tuple[int, int | None]:
        """A rank that evicts is full, so what it holds is its capacity if the engine states none."""
        cache = self.index.ranks[instance.id, dp_rank].cache
        held = len(cache.device) * cache.block_size
        return held, instance.capacity_tokens or (None if math.isnan(cache.evicted_last_use) else held)
