"""How much the front ends' counters have risen in the last few minutes, by their labels."""

from collections import defaultdict, deque
from collections.abc import Iterable

from coordinator.core.records import MetricFamily

_PREFIX = "kv_coordinator_"

_Series = tuple[str, tuple[tuple[str, str], ...]]


class Increases:
    """The series that rose, by their metric's name without the common prefix."""

    def __init__(self, amounts: Iterable[tuple[_Series, float]]) -> None:
        self._by_name: dict[str, list[tuple[dict[str, str], float]]] = {}
        for (name, labels), amount in amounts:
            self._by_name.setdefault(name, []).append((dict(labels), amount))

    def by(self, name: str, *labels: str) -> defaultdict[tuple[str, ...], float]:
        """The metric's increase for each combination of these labels' values."""
        sums: defaultdict[tuple[str, ...], float] = defaultdict(float)
        for own_labels, amount in self._by_name.get(name, ()):
            sums[tuple(own_labels[label] for label in labels)] += amount
        return sums


class RecentCounts:
    """Takes running totals at each step, and keeps the last steps' increases, without histograms' buckets."""

    def __init__(self, steps: int) -> None:
        self.increases = Increases(())
        self._totals: dict[_Series, float] | None = None
        self._steps: deque[dict[_Series, float]] = deque(maxlen=steps)

    def add(self, families: Iterable[MetricFamily]) -> None:
        totals = {
            (name.removeprefix(_PREFIX), tuple(labels.items())): value
            for family in families
            for name, labels, value in family.samples
            if value and family.kind != "gauge" and "le" not in labels
        }
        before, self._totals = self._totals, totals
        if before is None:
            return
        self._steps.append({key: rise for key, total in totals.items() if (rise := total - before.get(key, 0)) > 0})
        sums: dict[_Series, float] = {}
        for step in self._steps:
            for key, rise in step.items():
                sums[key] = sums.get(key, 0) + rise
        self.increases = Increases(sums.items())
