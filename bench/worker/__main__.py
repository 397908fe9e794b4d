"""python -m bench.worker [throughput] [prefix] [routing] [--no-vllm] [--rounds N] [--threads N]"""

import argparse
import os

from bench.worker import prefix, routing, throughput

PARTS = ("throughput", "prefix", "routing")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.worker", description="Exits with 1 if a target is missed.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--no-vllm", action="store_true", help="leave out vLLM's CPU build")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count() or 1, help="for each engine, run one at a time")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if min(flags.rounds, flags.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    runs = {
        "throughput": lambda: throughput.run(flags.rounds, flags.threads, with_vllm=not flags.no_vllm),
        "prefix": lambda: prefix.run(flags.rounds, flags.threads),
        "routing": lambda: routing.run(flags.threads),
    }
    missed = [part for part in flags.parts or PARTS if not runs[part]()]
    if missed:
        parser.exit(1, f"missed the target: {', '.join(missed)}\n")


main()
