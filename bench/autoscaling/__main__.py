"""Simulates a day of coding agents on fixed and autoscaled fleets, and prints a Markdown table.

    python -m bench.autoscaling agent_trace.jsonl [--scalers desired:5 fixed:8 queue:1:300 open:4:300]

A scaler is `desired:TARGET_SECONDS`, `fixed:RANKS`, or `queue` or `open` with the requests for one replica and the
HPA's scale-down window.
"""

import argparse
import math
from pathlib import Path

from msgspec.structs import replace

from bench.autoscaling import scalers
from bench.autoscaling.day import Day
from bench.autoscaling.fleet import Deployment
from bench.autoscaling.scalers import Hpa, Metric
from bench.ttft.workloads import BLOCK_TOKENS, USUAL_SPEEDS
from coordinator.config.schema import Autoscaling
from coordinator.simulate.agents import conversations
from coordinator.simulate.engine import RankSpec
from coordinator.simulate.trace import read_trace
from engine_adapters.npu_worker.core.cost import CostModel

FIRST_REPLICAS, MAX_REPLICAS = 3, 24
CACHE_BLOCKS = 1100
MAX_SEQUENCES = 32
TOKENS_A_STEP = 8
"""Decoding is most of a simulation's cost, so a step stands for this many, and takes as long as they would."""
MANIFEST_WINDOW_SECONDS = 60.0
SCALERS = (
    *("desired:5", "fixed:8", "fixed:11"),
    *("queue:1:900", "queue:0.5:1800", "queue:0.25:300", "queue:0.1:900", "open:4:900", "open:3:300"),
)


def coarse_steps(cost: CostModel) -> CostModel:
    names = ("decode_step_seconds", "decode_sequence_seconds", "decode_context_seconds")
    return replace(cost, **{name: TOKENS_A_STEP * getattr(cost, name) for name in names})


def parse_scaler(text: str) -> tuple[int, Hpa, Metric]:
    """The replicas at the start, the autoscaler and its metric."""
    match text.split(":"):
        case ["fixed", ranks]:
            return int(ranks), Hpa(int(ranks), int(ranks), 0.0), lambda _: int(ranks)
        case ["desired", target]:
            metric = scalers.desired_instances(Autoscaling(first_token_seconds=float(target)))
            return FIRST_REPLICAS, Hpa(1, MAX_REPLICAS, MANIFEST_WINDOW_SECONDS), metric
        case ["queue" | "open" as kind, per_replica, window]:
            metric = (scalers.queue_length if kind == "queue" else scalers.open_requests)(float(per_replica))
            return FIRST_REPLICAS, Hpa(1, MAX_REPLICAS, float(window)), metric
    raise SystemExit(f"unknown scaler {text!r}; see --help")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--scalers", nargs="+", default=SCALERS)
    parser.add_argument("--hours", type=float, default=3.0, help="the length of the day")
    parser.add_argument("--peak-starts-per-minute", type=float, default=6.0, help="of conversations")
    parser.add_argument("--startup-seconds", type=float, default=180.0)
    parser.add_argument("--target-seconds", type=float, default=5.0, help="the time to first token that counts as met")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--replicas", action="store_true", help="also print the replicas every five minutes")
    args = parser.parse_args()
    day = Day(3600 * args.hours, args.peak_starts_per_minute / 60, seed=args.seed)
    requests = [
        each._replace(output_tokens=math.ceil(each.output_tokens / TOKENS_A_STEP))
        for each in day.requests(conversations(read_trace(args.trace))[1])
    ]
    spec = RankSpec(coarse_steps(USUAL_SPEEDS), CACHE_BLOCKS, max_sequences=MAX_SEQUENCES)
    print(f"{len(requests)} requests\n")
    print(
        "| Scaler | Rank-hours | Within target | Refused | Cached share | Most ranks | Reversals |\n" + "|---" * 7 + "|"
    )
    for text in args.scalers:
        replicas, hpa, metric = parse_scaler(text)
        deployment = Deployment(spec, BLOCK_TOKENS, replicas, args.startup_seconds)
        result = deployment.run(requests, day.seconds, args.target_seconds, hpa, metric)
        print(
            f"| {text} | {result.rank_hours:.1f} | {result.within_target:.1%} | {result.refused} "
            f"| {result.cached_share:.2f} | {max(result.replicas)} | {result.reversals} |",
            *(result.replicas[::20] if args.replicas else ()),
            flush=True,
        )


if __name__ == "__main__":
    main()
