"""Replays the agent trace as chats with exact token ids, and with no tokenizer, a wrong template or an image.

It passes if each of the three gets 95% of the cached share that exact ids get, and no less than vllm-router.
"""

import argparse
import sys
from pathlib import Path

from bench import peers
from bench.ttft.__main__ import OPEN_LOOP_SPEED, line_of, side_by_side
from bench.ttft.chats import CASES
from bench.ttft.results import Plan
from bench.ttft.routers import OURS

PEER = "vllm-router:cache_aware"
LEAST_RATIO = 0.95


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.ttft.without_ids", description=__doc__)
    add = parser.add_argument
    add("traces", type=Path, help="a folder with agent_trace.jsonl")
    add("--cases", nargs="+", choices=CASES[1:], default=CASES[1:])
    add("--no-peer", action="store_true", help="leave vllm-router out")
    add("--speed", type=float, default=OPEN_LOOP_SPEED, help="how much faster than the trace time runs")
    add("--limit", type=int, help="use only this many requests")
    arguments = parser.parse_args()
    if not (trace := arguments.traces / "agent_trace.jsonl").is_file():
        parser.error(f"{trace} is missing")
    wanted: list[tuple[str, str | None]] = [(OURS, case) for case in ("exact", *arguments.cases)]
    if not arguments.no_peer:
        peers.install(peers.package_of(PEER))
        # It is also given the trace as completions, in case it does better on those.
        wanted += [(PEER, "exact"), (PEER, None)]
    plans = [Plan("agent", router, arguments.speed, limit=arguments.limit, chats=case) for router, case in wanted]
    runs = list(side_by_side(plans, arguments.traces))
    for run in runs:
        print(f"{run.plan.chats or 'completions'}: {line_of(run)}")
    if len(runs) < len(plans):
        return 1

    exact = runs[0].summary.cached_share
    peer = max((run.summary.cached_share for run in runs if run.plan.router == PEER), default=0.0)
    print("\n| Router | Requests | Cached share | Of exact | Mean seconds to first token |\n|---|---|--:|--:|--:|")
    for run in runs:
        share = run.summary.cached_share
        seconds = "overloaded" if run.overloaded else f"{run.summary.mean_seconds:.2f}"
        ratio = share / exact if exact else 0.0
        print(f"| {run.plan.router} | {run.plan.chats or 'completions'} | {share:.3f} | {ratio:.1%} | {seconds} |")
    least = max(LEAST_RATIO * exact, peer)
    return int(any(run.overloaded or run.summary.cached_share < least for run in runs if run.plan.router == OURS))


if __name__ == "__main__":
    sys.exit(main())
