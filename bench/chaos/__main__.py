"""Kills, freezes and restarts engines and the conductor and drops events, while checking every reply's text.

The seed fixes the requests, the order of the faults and their victims; how they interleave is up to the machine.
Then streams with reasoning and tool calls are cut after each of their events, on the three chat APIs.
"""

import argparse
import sys

import uvloop

from bench.chaos.cuts.__main__ import main as run_cuts
from bench.chaos.run import Plan, Report, run
from bench.chaos.usage import ASKING, SILENT

_KINDS = ("prompt", "cached", "output")


def _listed(counts: dict[str, float] | dict[str, int]) -> str:
    return ", ".join(f"{name} {count:g}" for name, count in sorted(counts.items()))


def _print(report: Report) -> None:
    if not report.passed:
        print(report.log[-6000:], *report.failures[:20], sep="\n")
    replies, metric = report.replies, report.metrics.get
    cached_share = metric("reported_cached_tokens_total", 0) / metric("prompt_tokens_total", 1)
    print(f"replies    right {replies['right']}, wrong {replies['wrong']}, lost {replies['lost']}")
    print(f"faults     {_listed(report.faults)}")
    print(f"           clients left {replies['abandoned']}, event batches dropped {report.events.dropped}")
    print(
        f"recovery   retries {metric('retries_total', 0):g}, streams continued {metric('continued_streams_total', 0):g}"
    )
    print(f"           routed by load alone {metric('fallbacks_total', 0):g}, cached share {cached_share:.2f}")
    for team in (ASKING, SILENT):
        tokens = (
            f"{kind} {report.usage.get((team, kind), 0):.0f} ({report.estimated.get((team, kind), 0):.0f} estimated)"
            for kind in _KINDS
        )
        print(f"usage      {team}: {', '.join(tokens)}")
    print(f"left over  {_listed(report.left_over)}")
    print(f"{'PASS' if report.passed else 'FAIL'} after {report.seconds:.0f} s")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.chaos", description=__doc__)
    parser.add_argument("--requests", type=int, default=Plan.requests, help="at least this many (%(default)s)")
    parser.add_argument("--clients", type=int, default=Plan.clients)
    parser.add_argument("--seed", type=int, default=Plan.seed)
    parser.add_argument("--disaggregated", action="store_true", help="two prefill and two decode workers")
    parser.add_argument("--timeout-seconds", type=float, default=Plan.timeout_seconds)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    report = uvloop.run(run(Plan(**vars(parser.parse_args()))))
    _print(report)
    return run_cuts() | int(not report.passed)


if __name__ == "__main__":
    sys.exit(main())
