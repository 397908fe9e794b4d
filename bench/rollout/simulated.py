"""The rolling replacement in virtual time, beside a calm run and one that drains each engine at once."""

import argparse
from pathlib import Path

from msgspec.structs import replace

from bench.rollout.schedule import Schedule, add_arguments, schedule_of
from bench.ttft.simulated import ROUND_TRIP_SECONDS, describe
from bench.ttft.workloads import BLOCK_TOKENS, RANKS, WORKLOADS, Workload
from coordinator.simulate.engine import RankSpec
from coordinator.simulate.simulation import Scenario, Simulation
from coordinator.simulate.summary import Summary, summarise


class RollingSimulation(Simulation):
    """A simulation whose engines can be replaced."""

    def replace_engine(self, number: int, spec: RankSpec, drain_seconds: float) -> None:
        self.add_ranks([spec])
        self._change(number, drain_ends=self.clock.now + drain_seconds)
        self.clock.after(drain_seconds, lambda: self._change(number, state="draining", drain_ends=None))

    def _change(self, number: int, **fields: object) -> None:
        self._instances[number] = replace(self._instances[number], **fields)
        self.state.set_fleet(self._instances, self.clock.now)
        self._poll()


def simulate(workload: Workload, traces: Path, schedule: Schedule, drain_seconds: float | None, seed: int) -> Summary:
    """With no `drain_seconds`, no engine is replaced."""
    requests, ranks = workload.requests(traces, seed), workload.ranks()
    simulation = RollingSimulation(Scenario(ranks, BLOCK_TOKENS, round_trip_seconds=ROUND_TRIP_SECONDS))
    for number in range(RANKS) if drain_seconds is not None else ():
        simulation.clock.at(schedule.begins(number), simulation.replace_engine, number, ranks[number], drain_seconds)
    if workload.agents:
        return simulation.run_agents(requests, schedule.loop(workload, seed))
    simulation.run(requests := [each for each in requests if each.arrival_seconds <= schedule.end_seconds])
    counted = [number for number, each in enumerate(requests) if each.arrival_seconds >= schedule.start_seconds]
    return summarise([simulation.answers[number] for number in counted if number in simulation.answers], len(counted))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.rollout.simulated", description=__doc__)
    add_arguments(parser)
    arguments = parser.parse_args()
    workload, schedule, calm_seconds = WORKLOADS[arguments.workload], schedule_of(arguments), 0.0
    for name, drain_seconds in (("calm", None), ("gradual", schedule.drain_seconds), ("at once", 0.0)):
        summary = simulate(workload, arguments.traces, schedule, drain_seconds, arguments.seed)
        calm_seconds = calm_seconds or summary.mean_seconds
        print(
            f"{name} (simulated): {describe(summary)}; {summary.mean_seconds / calm_seconds:.2f} times calm", flush=True
        )


if __name__ == "__main__":
    main()
