"""When each engine is replaced, in trace seconds."""

import argparse
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from bench.ttft.workloads import RANKS, WORKLOADS, Workload
from coordinator.simulate.agents import ClosedLoop


class Schedule(Struct, frozen=True):
    """One after another, a new engine joins and an old one drains. Only requests in that time are counted."""

    start_seconds: float
    drain_seconds: float

    def begins(self, number: int) -> float:
        return self.start_seconds + number * self.drain_seconds

    @property
    def end_seconds(self) -> float:
        return self.begins(RANKS)

    def loop(self, workload: Workload, seed: int) -> ClosedLoop:
        times = {"count_from_seconds": self.start_seconds, "end_seconds": self.end_seconds}
        return replace(workload.loop(seed), start_seconds=self.start_seconds / 2, **times)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("traces", type=Path, help="a folder with agent_trace.jsonl")
    add("--workload", choices=[name for name in WORKLOADS if name.startswith("agent")], default="agent")
    add("--start-seconds", type=float, default=240.0, help="of traffic before the first drain (default: %(default)s)")
    add("--drain-seconds", type=float, default=90.0, help="for each engine (default: %(default)s)")
    add("--seed", type=int, default=0)


def schedule_of(arguments: argparse.Namespace) -> Schedule:
    return Schedule(arguments.start_seconds, arguments.drain_seconds)
