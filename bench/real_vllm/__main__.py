"""Checks kv-coordinator against real vLLM on this machine's CPU. The first run installs vLLM into .tools/vllm."""

import argparse
import sys

from bench.real_vllm.affinity import check_chats, check_clients
from bench.real_vllm.doctor import check_doctor
from bench.real_vllm.failover import check_failover
from bench.real_vllm.fleet import CheckFailed, Engines
from bench.real_vllm.throughput import check_throughput

# The doctor comes first, so that its own engines are gone before the shared ones start. Failover kills one of those.
CHECKS = {
    "doctor": check_doctor,
    "chats": check_chats,
    "clients": check_clients,
    "throughput": check_throughput,
    "failover": check_failover,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.real_vllm",
        description=__doc__,
        epilog="\n".join(f"{name:12}{check.__doc__}" for name, check in CHECKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="default: all")
    chosen = parser.parse_args().checks or list(CHECKS)
    if unknown := set(chosen) - set(CHECKS):
        parser.error(f"unknown check {unknown.pop()!r}; choose from {', '.join(CHECKS)}")
    failed = False
    with Engines() as engines:
        for name in (name for name in CHECKS if name in chosen):
            try:
                print(f"PASS {name}: {CHECKS[name](engines)}", flush=True)
            except CheckFailed as failure:
                print(f"FAIL {name}: {failure}", flush=True)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
