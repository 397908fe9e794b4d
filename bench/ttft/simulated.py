"""Runs the benchmark's workloads through our scheduler in virtual time, which takes seconds and no peers."""

import argparse
import json
from pathlib import Path

import msgspec

from bench.ttft.workloads import BLOCK_TOKENS, WORKLOADS, Workload
from coordinator.config.schema import Scheduling
from coordinator.simulate.agents import LoopSummary
from coordinator.simulate.simulation import Scenario, Simulation
from coordinator.simulate.summary import Summary, summarise

ROUND_TRIP_SECONDS = 0.02
"""About 3 ms of real time, at the clock of the runs over sockets."""


def simulate(workload: Workload, traces: Path, scheduling: Scheduling, seed: int) -> Summary:
    requests = workload.requests(traces, seed)
    simulation = Simulation(Scenario(workload.ranks(), BLOCK_TOKENS, scheduling, ROUND_TRIP_SECONDS))
    if workload.agents:
        return simulation.run_agents(requests, workload.loop(seed))
    return summarise(simulation.run(requests), len(requests))


def describe(summary: Summary) -> str:
    text = (
        f"cached {summary.cached_share:.3f}, mean {summary.mean_seconds:.2f}, median {summary.median_seconds:.2f}, "
        f"p99 {summary.p99_seconds:.1f}, worst {summary.worst_seconds:.0f}"
    )
    if summary.output_token_seconds:
        text += f", {1000 * summary.output_token_seconds:.1f} ms an output token"
    if isinstance(summary, LoopSummary):
        text += f", {summary.turns_per_minute:.0f} turns a minute, {summary.refusals} refusals"
    return text + (f", {summary.unserved} unserved" if summary.unserved else "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.ttft.simulated", description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder with conversation_, synthetic_ and agent_trace.jsonl")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--scheduler", type=json.loads, default={}, help="the `scheduler` settings, as JSON")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    scheduling = msgspec.convert(arguments.scheduler, Scheduling)
    for name in arguments.workloads:
        summary = simulate(WORKLOADS[name], arguments.traces, scheduling, arguments.seed)
        print(f"{name} (simulated): {describe(summary)}", flush=True)


if __name__ == "__main__":
    main()
