"""Replays traces over real sockets through each router, in front of the same modelled fleet."""

import argparse
import contextlib
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from bench import namespace, peers
from bench.ttft import results, routers
from bench.ttft.results import Plan, Run
from bench.ttft.simulated import describe
from bench.ttft.workloads import WORKLOADS

OPEN_LOOP_SPEED = 6.0
CLOSED_LOOP_SPEED = 10.0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.ttft", description=__doc__)
    add = parser.add_argument
    add("traces", type=Path, help="a folder with conversation_, synthetic_ and agent_trace.jsonl")
    add("results", type=Path, help="a folder that gets a JSON file for each run; bench.ttft.report reads it")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    choices = f"of {', '.join(routers.NAMES)}; flags after a peer's name, in the same quotes, replace its chosen ones"
    add("--routers", nargs="+", default=[routers.OURS, "dynamo:tuned"], help=choices)
    add("--parallel", type=int, default=2, metavar="N", help="runs at a time (default: %(default)s)")
    add("--speed", type=float, help="how much faster than the trace time runs (default: 6; 10 in a closed loop)")
    add("--limit", type=int, help="use only this many requests of each workload")
    add("--seed", type=int, default=0)
    arguments = parser.parse_args()
    try:
        names = [routers.split(router)[0] for router in arguments.routers]
    except ValueError as error:
        parser.error(str(error))
    for trace in {arguments.traces / f"{WORKLOADS[name].trace}_trace.jsonl" for name in arguments.workloads}:
        if not trace.is_file():
            parser.error(f"{trace} is missing")
    if arguments.parallel < 1:
        parser.error("--parallel must be at least 1")
    for package in set(map(peers.package_of, names)) & peers.VERSIONS.keys():
        peers.install(package)
    arguments.results.mkdir(parents=True, exist_ok=True)
    plans = [
        Plan(name, router, arguments.speed or _usual_speed(name), arguments.seed, arguments.limit)
        for name in arguments.workloads
        for router in arguments.routers
    ]
    finished = 0
    for start in range(0, len(plans), arguments.parallel):
        for run in side_by_side(plans[start : start + arguments.parallel], arguments.traces):
            results.save(run, arguments.results)
            print(line_of(run), flush=True)
            finished += 1
    return int(finished < len(plans))


def _usual_speed(workload: str) -> float:
    return CLOSED_LOOP_SPEED if WORKLOADS[workload].agents else OPEN_LOOP_SPEED


def side_by_side(plans: Sequence[Plan], traces: Path) -> Iterator[Run]:
    """Starts the runs together once all are ready. One that fails says why, and leaves the others alone."""
    with contextlib.ExitStack() as stack:
        children = []
        for plan in plans:
            command = namespace.command("bench.ttft.runs", msgspec.json.encode(plan).decode(), traces)
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            children.append(stack.enter_context(child))
        for child in [child for child in children if child.stdout.readline()]:
            print("go", file=child.stdin, flush=True)
        for plan, child in zip(plans, children, strict=True):
            if line := child.stdout.readline():
                yield msgspec.json.decode(line, type=Run)
            else:
                print(f"{plan.workload}, {plan.router}: the run failed", file=sys.stderr)


def line_of(run: Run) -> str:
    parts = [f"overloaded after {run.summary.requests:,} requests" if run.overloaded else describe(run.summary)]
    if run.turns_per_minute is not None:
        parts.append(f"{run.turns_per_minute:.0f} turns a minute")
    parts += [f"{run.refusals} refusals", f"{run.engine_requests_each:.2f} engine requests each"]
    if run.events_applied_share is not None:
        parts.append(f"{run.events_applied_share:.1%} of KV events applied")
    parts.append(f"machine {run.machine_cpu_share:.0%} busy, sends {1000 * run.send_lag_p99_seconds:.0f} ms late")
    parts.append("CPU seconds: " + ", ".join(f"{part} {seconds:.1f}" for part, seconds in run.cpu_seconds.items()))
    return f"{run.plan.workload}, {run.plan.router}: {'; '.join([*parts, *run.doubts()])}"


if __name__ == "__main__":
    sys.exit(main())
