"""What a chat pays for moving between front ends: each turn opens a connection, which the kernel gives to any."""

import argparse
import statistics

import httpx
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from bench.overhead import rig
from bench.overhead.workloads import WORKLOADS, measure


def predicted_share(router: rig.Router) -> float:
    """The cached tokens that we predicted, over those that the engines reported."""
    families = text_string_to_metric_families(httpx.get(f"{router.admin_url}/metrics", trust_env=False).text)
    totals = {family.name: sum(sample.value for sample in family.samples) for family in families}
    return totals["kv_coordinator_predicted_cached_tokens"] / totals["kv_coordinator_reported_cached_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overhead.moving", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, turn = parser.parse_args().rounds, WORKLOADS["turn"]
    costs: dict[int, list[float]] = {1: [], 2: [], 4: []}
    for _ in range(rounds):
        for processes, each in costs.items():
            with (
                rig.engines(*turn.engine_flags) as fleet,
                rig.router(rig.OURS, fleet, "--processes", processes) as router,
            ):
                each.append(sum(uvloop.run(measure(router, turn, keep_alive=False)).values()))
                print(f"  {processes}: {each[-1]:.0f} us, predicted over reported {predicted_share(router):.4f}")
    medians = {processes: statistics.median(each) for processes, each in costs.items()}
    for processes, median in medians.items():
        print(f"{processes} front ends: {median:.0f} us a turn, {median / medians[1]:.2f} times one")


if __name__ == "__main__":
    main()
