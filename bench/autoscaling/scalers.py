"""The metrics to scale on, and Kubernetes' HorizontalPodAutoscaler as its documentation describes it."""

import math
from collections import deque
from collections.abc import Callable
from statistics import fmean

from coordinator.config.schema import Autoscaling
from coordinator.scheduler.autoscaling.estimator import Estimator
from coordinator.simulate.simulation import MODEL, Simulation

TOLERANCE = 0.1
AVERAGED_READINGS = 4

Metric = Callable[[Simulation], float]
"""Read every 15 s. It gives a number of replicas: the metric over its target for one replica."""


class Hpa:
    """With an `AverageValue` target and the default limits on scaling up."""

    def __init__(self, least: int, most: int, window_seconds: float) -> None:
        self._least, self._most, self._window_seconds = least, most, window_seconds
        self._advice: deque[tuple[float, int]] = deque()

    def replicas(self, wanted: float, current: int, now: float) -> int:
        advice = current if abs(wanted / current - 1) <= TOLERANCE else math.ceil(wanted)
        self._advice.append((now, advice))
        while self._advice[0][0] < now - self._window_seconds:
            self._advice.popleft()
        if advice < current:
            advice = min(current, max(each for _, each in self._advice))
        return max(self._least, min(advice, self._most, max(2 * current, current + 4)))


def desired_instances(settings: Autoscaling) -> Metric:
    estimator = Estimator()

    def read(simulation: Simulation) -> float:
        scheduler, now = simulation.scheduler, simulation.clock.now
        loads = {(each.id, 0): scheduler.rank_load((each.id, 0), now) for each in simulation.instances}
        estimator.update({MODEL: settings}, simulation.instances, loads, scheduler.demands(now), now)
        return estimator.desired()[MODEL, "mixed"]

    return read


def queue_length(per_replica: float) -> Metric:
    """The requests that wait in the conductor or in an engine."""
    return _minute_mean(lambda simulation: _waiting(simulation) / per_replica)


def open_requests(per_replica: float) -> Metric:
    """The requests that wait or run."""

    def count(simulation: Simulation) -> float:
        return _waiting(simulation) + sum(len(each.batches.running) for each in simulation.engines.values())

    return _minute_mean(lambda simulation: count(simulation) / per_replica)


def _waiting(simulation: Simulation) -> int:
    return simulation.scheduler.queue_length + sum(len(each.batches.waiting) for each in simulation.engines.values())


def _minute_mean(metric: Metric) -> Metric:
    readings: deque[float] = deque(maxlen=AVERAGED_READINGS)

    def read(simulation: Simulation) -> float:
        readings.append(metric(simulation))
        return fmean(readings)

    return read
