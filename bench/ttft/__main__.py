"""Replays traces over real sockets through each router in turn, in front of the same modelled fleet."""

import argparse
import resource
import sys
import tempfile
from pathlib import Path

import msgspec

from bench.peers import PEERS
from bench.ttft import report, runs, scaled
from bench.ttft.formulas import FORMULAS
from bench.ttft.workloads import BLOCK_TOKENS, RANKS, WORKLOADS
from coordinator.simulate.summary import pooled_share
from coordinator.simulate.trace import TraceError


def main() -> int:
    routers = (runs.OURS, *PEERS)
    parser = argparse.ArgumentParser(prog="python -m bench.ttft", description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder with conversation_, synthetic_ and agent_trace.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--routers", nargs="*", choices=routers, default=routers)
    parser.add_argument("--no-simulated", action="store_true", help="leave out the simulated rows")
    parser.add_argument("--limit", type=int, help="use only this many requests of each workload")
    parser.add_argument("--speed", type=float, default=20.0, help="how much faster than the trace time runs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="rewritten after each run")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    # An overloaded router leaves thousands of connections open.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    results = report.Results(arguments.speed, arguments.seed, [])
    try:
        with tempfile.TemporaryDirectory() as model:
            scaled.write_model(Path(model))
            print(report.HEADER)
            for name in arguments.workloads:
                _compare(name, Path(model), arguments, results)
    except TraceError as error:
        print(error, file=sys.stderr)
        return 2
    print("", *filter(None, (each.verdict() for each in results.comparisons)), sep="\n")
    if arguments.plot:
        report.plot(results, arguments.plot)
    return 0


def _compare(name: str, model: Path, arguments: argparse.Namespace, results: report.Results) -> None:
    workload = WORKLOADS[name]
    requests, ranks = workload.requests(arguments.traces, arguments.seed, arguments.limit), workload.ranks()
    comparison = report.Comparison(name, pooled_share(requests, RANKS * workload.cache_blocks, BLOCK_TOKENS), [])
    results.comparisons.append(comparison)

    def keep(run: runs.Run) -> None:
        comparison.runs.append(run)
        print(report.row(name, run), flush=True)
        if arguments.json:
            arguments.json.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")

    for router in arguments.routers:
        keep(runs.over_sockets(router, requests, ranks, model, arguments.speed))
    if not arguments.no_simulated:
        for router in (runs.OURS, *(() if workload.real_outputs else FORMULAS)):
            keep(runs.simulated(router, requests, ranks))


if __name__ == "__main__":
    sys.exit(main())
