"""Checks kv-coordinator against real vLLM and SGLang on this machine's CPU. The first run installs them into .tools."""

import argparse
import sys
from collections.abc import Callable, Collection

from bench.real_engines.cache import check_eviction, check_pinning, check_predictions, check_tenants
from bench.real_engines.clearing import check_clear
from bench.real_engines.doctor import check_doctor, check_faults
from bench.real_engines.engines import RealEngine, RealSglang, RealVllm
from bench.real_engines.failover import check_failover
from bench.real_engines.fleet import CheckFailed, Family, Layout, Setup
from bench.real_engines.handoff import check_choices, check_handoff, check_skipped_prefill
from bench.real_engines.image_cuts import check_image_cuts
from bench.real_engines.library import check_library
from bench.real_engines.official_clients import check_chats, check_clients
from bench.real_engines.parsed_failover import check_cuts, check_grammar_cuts, check_parsed_failover
from bench.real_engines.record import record
from bench.real_engines.slices import check_sliced_handoff, check_slices
from bench.real_engines.throughput import check_full_rank, check_throughput
from bench.real_engines.usage import check_usage

SETUPS: dict[str, tuple[type[RealEngine], Layout]] = {
    "vllm": (RealVllm, "one rank"),
    "vllm-ranks": (RealVllm, "two ranks"),
    "vllm-pair": (RealVllm, "pair"),
    "sglang": (RealSglang, "one rank"),
    "sglang-ranks": (RealSglang, "two ranks"),
    "sglang-pair": (RealSglang, "pair"),
}
ONE_RANK, TWO_RANKS, PAIRS = ("vllm", "sglang"), ("vllm-ranks", "sglang-ranks"), ("vllm-pair", "sglang-pair")

CHECKS: dict[str, tuple[Callable[[Setup], str], Collection[str]]] = {
    "doctor": (check_doctor, SETUPS),
    "faults": (check_faults, ["vllm-ranks"]),
    "predictions": (check_predictions, SETUPS),
    "pinning": (check_pinning, [*TWO_RANKS, "sglang-pair"]),
    "chats": (check_chats, TWO_RANKS),
    "clients": (check_clients, ONE_RANK + TWO_RANKS),
    "usage": (check_usage, ONE_RANK),
    "eviction": (check_eviction, SETUPS),
    "clear": (check_clear, ONE_RANK),
    "tenants": (check_tenants, SETUPS),
    "library": (check_library, TWO_RANKS),
    "handoff": (check_handoff, PAIRS),
    "skipped-prefill": (check_skipped_prefill, ["vllm-pair"]),
    "choices": (check_choices, PAIRS),
    "throughput": (check_throughput, ["vllm"]),
    "full-rank": (check_full_rank, ["vllm"]),
    "slices": (check_slices, ONE_RANK),
    "sliced-handoff": (check_sliced_handoff, ["vllm-pair"]),
    "parsed-failover": (check_parsed_failover, ["vllm"]),
    "cuts": (check_cuts, ONE_RANK),
    "grammar-cuts": (check_grammar_cuts, ONE_RANK),
    "image-cuts": (check_image_cuts, ["vllm"]),
    "failover": (check_failover, TWO_RANKS + PAIRS),
}
"""Each check and its set-ups, in the order in which they run. `failover` kills the set-up's engines."""


def run_checks(setup_name: str, setup: Setup, chosen: Collection[str]) -> bool:
    """Returns whether all passed."""
    passed = True
    for name, (check, setups) in CHECKS.items():
        if name in chosen and setup_name in setups:
            try:
                print(f"PASS {setup_name} {name}: {check(setup)}", flush=True)
            except CheckFailed as failure:
                print(f"FAIL {setup_name} {name}: {failure}", flush=True)
                passed = False
    return passed


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.real_engines",
        description=__doc__,
        epilog="\n".join(f"{name:17}{check.__doc__}" for name, (check, _) in CHECKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="default: all")
    parser.add_argument("--on", nargs="+", choices=SETUPS, default=list(SETUPS), help="the set-ups; default: all")
    parser.add_argument("--record", action="store_true", help="run no check; record replies into tests/vectors")
    arguments = parser.parse_args()
    for name in arguments.checks:
        if name not in CHECKS:
            parser.error(f"unknown check {name!r}; choose from {', '.join(CHECKS)}")
        if set(CHECKS[name][1]).isdisjoint(arguments.on):
            parser.error(f"{name} runs only on {', '.join(CHECKS[name][1])}")
    return arguments


def main() -> int:
    arguments = _parse_arguments()
    passed = True
    for engine_class in (RealVllm, RealSglang):
        layouts = {name: layout for name, (each, layout) in SETUPS.items() if each is engine_class}
        chosen = [name for name in layouts if name in arguments.on]
        with Family(engine_class) as family:
            if arguments.record and chosen:
                print(f"wrote {record(family.one_rank)}")
                continue
            for name in chosen:
                with Setup(family, layouts[name]) as setup:
                    passed &= run_checks(name, setup, arguments.checks or CHECKS)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
