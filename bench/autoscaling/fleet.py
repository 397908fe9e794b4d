"""A simulated Deployment of one-rank engines, which take time to start and drain before they go."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from bench.autoscaling.scalers import Hpa, Metric
from coordinator.scheduler.autoscaling.estimator import UPDATE_SECONDS
from coordinator.simulate.engine import RankSpec
from coordinator.simulate.simulation import Scenario, Simulation
from coordinator.simulate.trace import TraceRequest


@dataclass(frozen=True)
class Result:
    """One day of one fleet."""

    rank_hours: float
    """From when a pod is asked for until it has drained."""
    within_target: float
    """The share of all requests, of which a refused one is never within it."""
    refused: int
    cached_share: float
    replicas: list[int]
    """At each reading."""

    @property
    def reversals(self) -> int:
        """How often scaling turned from up to down or back. The day itself needs one."""
        rises = [later > earlier for earlier, later in pairwise(self.replicas) if later != earlier]
        return sum(first != second for first, second in pairwise(rises))


class Deployment:
    """Like Kubernetes, it removes pods that are still starting first, and then the newest."""

    def __init__(self, spec: RankSpec, block_tokens: int, replicas: int, startup_seconds: float) -> None:
        self._simulation = Simulation(Scenario([spec] * replicas, block_tokens))
        self._spec = spec
        self._startup_seconds = startup_seconds
        self._ready_at: list[float] = []
        self._replicas: list[int] = []
        self._rank_seconds = 0.0

    def run(
        self, requests: Sequence[TraceRequest], seconds: float, target_seconds: float, hpa: Hpa, metric: Metric
    ) -> Result:
        for step in range(int(seconds / UPDATE_SECONDS)):
            self._simulation.clock.at(step * UPDATE_SECONDS, self._step, hpa, metric)
        answers = self._simulation.run(requests)
        return Result(
            self._rank_seconds / 3600,
            sum(each.first_token_seconds <= target_seconds for each in answers) / len(requests),
            len(requests) - len(answers),
            sum(each.cached_tokens for each in answers) / sum(each.prompt_tokens for each in answers),
            self._replicas,
        )

    def _step(self, hpa: Hpa, metric: Metric) -> None:
        simulation, now = self._simulation, self._simulation.clock.now
        while self._ready_at and self._ready_at[0] <= now:
            del self._ready_at[0]
            simulation.add_ranks([self._spec])
        simulation.remove_drained()
        serving = [each.id for each in simulation.instances if each.state == "serving"]
        current = len(serving) + len(self._ready_at)
        wanted = hpa.replicas(metric(simulation), current, now)
        self._ready_at += [now + self._startup_seconds] * (wanted - current)
        for _ in range(current - wanted):
            if self._ready_at:
                self._ready_at.pop()
            else:
                simulation.drain(serving.pop())
        self._replicas.append(wanted)
        self._rank_seconds += UPDATE_SECONDS * (len(simulation.instances) + len(self._ready_at))
