"""Takes a rank, or a whole instance, out of service while it fails every request."""

from collections.abc import Collection
from dataclasses import dataclass, field

from coordinator.config.schema import Health

MAX_DOUBLINGS = 4


@dataclass
class Circuit:
    """Counts the failed requests of one rank or one instance, and is open while that is out of service."""

    failures: int = 0
    """In a row."""
    trips: int = 0
    """Since the last success. While this is above zero, one failure is enough to trip again."""
    probe_at: float | None = None
    """Set while it is open."""

    @property
    def is_open(self) -> bool:
        return self.probe_at is not None

    def record(self, succeeded: int, failed: int, failed_last: bool) -> None:
        if succeeded:
            self.failures, self.trips = int(failed_last), 0
        else:
            self.failures += failed

    def should_trip(self, settings: Health) -> bool:
        return self.failures >= (1 if self.trips else settings.breaker_failures)

    def trip(self, now: float, settings: Health) -> None:
        self.probe_at = now + settings.breaker_seconds * (1 << min(self.trips, MAX_DOUBLINGS))
        self.trips += 1
        self.failures = 0

    def close(self) -> None:
        self.probe_at, self.failures = None, 0


@dataclass
class Breaker:
    """The circuits of one instance: one for each rank, and one for the instance as a whole."""

    whole: Circuit = field(default_factory=Circuit)
    ranks: dict[int, Circuit] = field(default_factory=dict)

    def is_available(self, rank: int) -> bool:
        return rank not in self.ranks or not self.ranks[rank].is_open

    def record(self, rank: int, succeeded: int, failed: int, failed_last: bool) -> None:
        """Requests that were already running when a circuit opened say nothing new, and are ignored."""
        if self.whole.is_open or not self.is_available(rank):
            return
        self.ranks.setdefault(rank, Circuit()).record(succeeded, failed, failed_last)
        self.whole.record(succeeded, failed, failed_last)

    def judge(self, ranks: Collection[int], now: float, settings: Health) -> bool:
        """Returns whether a circuit opened. The instance is blamed only when most of its ranks are failing."""
        if self.whole.is_open:
            return False
        available = [rank for rank in ranks if self.is_available(rank)]
        failing = {rank: self.ranks[rank] for rank in available if rank in self.ranks and self.ranks[rank].failures}
        tripping = [circuit for circuit in failing.values() if circuit.should_trip(settings)]
        if len(tripping) == len(available) or (self.whole.should_trip(settings) and 2 * len(failing) > len(available)):
            self.whole.trip(now, settings)
            for circuit in failing.values():
                circuit.close()
            return True
        for circuit in tripping:
            circuit.trip(now, settings)
        return bool(tripping)

    def due(self, now: float) -> list[int | None]:
        """The ranks that are ready for a probe; None stands for the whole instance."""
        circuits: list[tuple[int | None, Circuit]] = [(None, self.whole), *self.ranks.items()]
        return [rank for rank, circuit in circuits if circuit.probe_at is not None and circuit.probe_at <= now]

    def probed(self, rank: int | None, passed: bool, now: float, settings: Health) -> None:
        circuit = self.whole if rank is None else self.ranks.get(rank)
        if circuit is None or not circuit.is_open:
            return
        if passed:
            circuit.close()
        else:
            circuit.trip(now, settings)
