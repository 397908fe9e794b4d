"""CPU for a token, a request and a follow-up turn: ours beside the Rust routers', in one run."""

import argparse
import os
import statistics
import sys
from pathlib import Path

import uvloop

from bench import envoy, namespace, peers
from bench.overhead import rig
from bench.overhead.workloads import WORKLOADS, measure

ROUTERS = (rig.OURS, "vllm-router:kv_aware", "smg:cache_aware", "dynamo:kv")
TOOLS_TEMPLATE = Path(__file__).parents[2] / "tests" / "vectors" / "tools.jinja"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overhead", description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--routers", nargs="+", choices=(*ROUTERS, envoy.PICKER), default=ROUTERS)
    parser.add_argument("--baseline", type=Path, metavar="FOLDER", help="another checkout of ours to run beside these")
    parser.add_argument("--template", type=Path, default=TOOLS_TEMPLATE, help="the chat template of agent-turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=1, help="our front ends")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.baseline and not (args.baseline / "coordinator" / "__main__.py").is_file():
        parser.error(f"{args.baseline} is not a checkout of kv-coordinator")
    if not args.in_namespace:
        rig.tokenizer_folder()
        for package in {peers.package_of(name) for name in args.routers} & peers.VERSIONS.keys():
            peers.install(package)
        command = namespace.command("bench.overhead", *sys.argv[1:], "--in-namespace")
        os.execvp(command[0], command)
    namespace.set_up_loopback()
    names = [*args.routers, *([rig.BASELINE] if args.baseline else [])]
    rows = [_row(work, _compare(work, names, args)) for work in args.work]
    print("\nMicroseconds, as the median of the rounds; in brackets, our parts and ours over each other router's\n")
    print(f"| Work | {' | '.join(names)} |", "|---|" + "--:|" * len(names), *rows, sep="\n")


def _compare(work: str, names: list[str], args: argparse.Namespace) -> dict[str, list[dict[str, float]]]:
    """For each router and round, microseconds by role. The routers take turns, each on a fresh fleet."""
    workload = WORKLOADS[work]
    costs: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for _ in range(args.rounds):
        for name in names:
            with (
                rig.model_folder(args.template if workload.has_tools else None) as model,
                rig.engines(
                    *workload.engine_flags, "--model", model, for_dynamo=peers.package_of(name) == "dynamo"
                ) as fleet,
                rig.router(name, fleet, "--processes", args.processes, checkout=args.baseline) as router,
            ):
                by_role = uvloop.run(measure(router, workload))
            costs[name].append(by_role)
            parts = ", ".join(f"{role} {cost:.1f}" for role, cost in by_role.items())
            print(f"{work}: {name}: {sum(by_role.values()):.1f} us ({parts})", flush=True)
    return costs


def _row(work: str, costs: dict[str, list[dict[str, float]]]) -> str:
    medians = {name: statistics.median(sum(each.values()) for each in rounds) for name, rounds in costs.items()}
    cells = []
    for name, median in medians.items():
        digits = 1 if median < 100 else 0
        if name in (rig.OURS, envoy.PICKER):
            roles = [role for role in ("front end", "conductor", "Envoy") if role in costs[name][0]]
            parts = [statistics.median(each[role] for each in costs[name]) for role in roles]
            note = f" ({' + '.join(f'{part:,.{digits}f}' for part in parts)})"
        else:
            note = f" ({medians[rig.OURS] / median:.2f})" if rig.OURS in medians else ""
        cells.append(f"{median:,.{digits}f}{note}")
    return f"| {work} | {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
