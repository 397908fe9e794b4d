"""CPU for a token, a request and a follow-up turn: ours beside the Rust routers', in one run."""

import argparse
import statistics

import uvloop

from bench.overhead import rig
from bench.overhead.workloads import WORKLOADS, measure

KV_AWARE, SMG = "vllm-router:kv_aware", "smg:cache_aware"
TARGETS = {
    "token": [(SMG, 1.0), (KV_AWARE, 1.0)],
    "request": [(KV_AWARE, 0.8)],
    "turn": [(SMG, 1.5), (KV_AWARE, 0.2)],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overhead", description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--routers", nargs="+", choices=(rig.OURS, KV_AWARE, SMG), default=(rig.OURS, KV_AWARE, SMG))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=1, help="our front ends")
    args = parser.parse_args()
    for work in args.work:
        workload = WORKLOADS[work]
        totals: dict[str, list[float]] = {name: [] for name in args.routers}
        for _ in range(args.rounds):
            for name in args.routers:
                with (
                    rig.engines(*workload.engine_flags) as fleet,
                    rig.router(name, fleet, "--processes", args.processes) as router,
                ):
                    by_role = uvloop.run(measure(router, workload))
                totals[name].append(sum(by_role.values()))
                parts = ", ".join(f"{role} {cost:.1f}" for role, cost in by_role.items())
                print(f"  {work}: {name}: {totals[name][-1]:.1f} us ({parts})", flush=True)
        medians = {name: statistics.median(costs) for name, costs in totals.items()}
        print(f"{work}, median us: " + ", ".join(f"{name} {cost:.1f}" for name, cost in medians.items()))
        for peer, target in TARGETS[work]:
            if {peer, rig.OURS} <= medians.keys():
                print(f"{work}: {medians[rig.OURS] / medians[peer]:.2f} times {peer} (target: at most {target})")


if __name__ == "__main__":
    main()
