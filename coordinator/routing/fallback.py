"""Placement by a front end's own load, for when the conductor gives none."""

from collections.abc import Iterable

from coordinator.core.errors import no_instance
from coordinator.core.fleet import Instance
from coordinator.core.placement import Outcome, Placement, PlacementRequest, Refusal
from coordinator.scheduler.local import LocalScheduler


class LoadFallback:
    """A scheduler with no cache and no queue that knows this front end's open requests.

    It is told of the conductor's placements only when it is needed, so it costs almost nothing until then.
    """

    def __init__(self) -> None:
        self.scheduler = LocalScheduler()
        self.untold: dict[int, tuple[PlacementRequest, Placement, bool]] = {}
        """By lease: the request, its placement, and whether its prefill is done."""

    def set_fleet(self, instances: Iterable[Instance], now: float) -> None:
        self.scheduler.set_fleet(instances, now)

    def placed_elsewhere(self, number: int, request: PlacementRequest, placement: Placement) -> None:
        self.untold[number] = request, placement, False

    def place(self, number: int, request: PlacementRequest, now: float) -> Placement:
        """Raises RoutingError if no instance can take the request."""
        for other, state in self.untold.items():
            self.scheduler.announce(other, *state, now)
        self.untold.clear()
        answer = self.scheduler.place(number, request, now)
        if isinstance(answer, Refusal):
            raise no_instance(request.model)
        return answer

    def prefill_done(self, number: int, now: float) -> None:
        if (state := self.untold.get(number)) is not None:
            self.untold[number] = *state[:2], True
        else:
            self.scheduler.prefill_done(number, now)

    def release(self, number: int, outcome: Outcome, now: float) -> None:
        if self.untold.pop(number, None) is None:
            self.scheduler.release(number, outcome, now)
