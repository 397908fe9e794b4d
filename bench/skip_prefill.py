"""What `scheduler.skip_prefill` changes on a simulated prefill/decode fleet: python -m bench.skip_prefill TRACE..."""

import argparse
from pathlib import Path

from coordinator.config.schema import Scheduling
from coordinator.simulate.engine import RankSpec
from coordinator.simulate.simulation import Scenario, Simulation
from coordinator.simulate.summary import summarise
from coordinator.simulate.trace import paced, read_trace
from engine_adapters.npu_worker.core.cost import CostModel

BLOCK_TOKENS = 512
CACHE_BLOCKS = 1_000_000 // BLOCK_TOKENS
JITTER_SECONDS = 3.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path, help="JSON Lines in Mooncake's format")
    parser.add_argument("--prefill-ranks", type=int, default=6)
    parser.add_argument("--decode-ranks", type=int, default=4)
    parser.add_argument("--limit", type=int, default=1000, help="use only the first N requests")
    args = parser.parse_args()
    ranks = [RankSpec(CostModel(), CACHE_BLOCKS, "prefill")] * args.prefill_ranks
    ranks += [RankSpec(CostModel(), CACHE_BLOCKS, "decode")] * args.decode_ranks
    print("| Trace | `skip_prefill` | Skipped | Mean, s | Median, s | p99, s | Between tokens, ms |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for trace in args.traces:
        requests = paced(read_trace(trace, BLOCK_TOKENS)[: args.limit], 1.0, JITTER_SECONDS, 0)
        for skips in (False, True):
            simulation = Simulation(Scenario(ranks, BLOCK_TOKENS, Scheduling(skip_prefill=skips)))
            result = summarise(simulation.run(requests), len(requests))
            gap_ms = 1000 * (result.output_token_seconds or 0)
            skipped = sum(job.placement is not None and job.placement.decode_rank is None for job in simulation.jobs)
            print(
                f"| {trace.stem} | {str(skips).lower()} | {skipped / len(requests):.0%} | {result.mean_seconds:.3f} | "
                f"{result.median_seconds:.3f} | {result.p99_seconds:.2f} | {gap_ms:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
