"""The arguments of `kv-coordinator simulate`."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from coordinator.config.schema import Policy
from engine_adapters.discovery.addresses import MAX_RANKS

MAX_AGENTS = 100_000
MAX_MINUTES = 24 * 60
_SUFFIXES = {"k": 1000, "m": 1_000_000}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "traces",
        type=Path,
        nargs="+",
        metavar="TRACE",
        help="JSON Lines in Mooncake's format, or our recordings; several are read as one",
    )

    add = parser.add_argument_group("sweep", "Each takes several values; every combination is run.").add_argument
    add("--policy", **_several(_policy), help=f"of {', '.join(get_args(Policy))} (default: all)")
    add("--ranks", **_several(_ranks), help="fleet sizes (default: 8, or as many as --speeds lists)")
    add("--pd-ratio", **_several(_ratio), metavar="P:D", help="prefill to decode ranks, or 'mixed' (the default)")
    add("--cache-tokens", **_several(_tokens), metavar="N", help="a rank's KV cache, as in 500k (default: 1M)")
    add("--load", **_several(_positive), metavar="X", help="multiplies the arrival rate (default: 1)")
    add("--agents", **_several(_agents), metavar="N", help="in place of the trace's times, N agents in a closed loop")

    add = parser.add_argument_group("closed loop", "With --agents.").add_argument
    add("--think-seconds", type=_positive, metavar="S", help="the mean pause between a reply and the next turn (5)")
    add("--minutes", type=_minutes, metavar="M", help="how long turns are counted, after 10 minutes of warm-up (25)")

    add = parser.add_argument_group("engines").add_argument
    add("--speeds", type=Path, metavar="FILE", help="prefill speeds saved from the admin port's /speeds")
    add("--prefill-tokens-per-second", type=_positive, default=10_000.0, metavar="N", help="without --speeds (10000)")
    add("--decode-step-seconds", type=_positive, default=0.02, metavar="S", help="for a batch of one (0.02)")
    add("--batch-tokens", type=_tokens, default=8192, metavar="N", help="the most tokens in a step (8192)")
    add("--max-sequences", type=_tokens, default=256, metavar="N", help="the most requests in a step (256)")
    add("--long-prefill-token-threshold", type=_tokens, metavar="N", help="a prompt's most in a step, as in vLLM")

    add = parser.add_argument_group("traffic").add_argument
    add("--model", metavar="NAME", help="use only the requests that were recorded for this model")
    add("--default-output-tokens", type=_tokens, metavar="N", help="for requests with no output length (1)")
    add("--limit", type=_tokens, metavar="N", help="use only the first N requests")
    add("--max-output-tokens", type=_tokens, metavar="N", help="cut replies short; 1 models prefill alone, quickly")
    add("--jitter-seconds", type=_positive, metavar="S", help="delay arrivals at random, for a trace's coarse clock")
    add("--seed", type=int, default=0, help="for the jitter and the agents")
    add("--trace-block-tokens", type=_tokens, default=512, metavar="N", help="tokens for each id in the trace (512)")
    add("--trace-time-unit", choices=("s", "ms", "us", "ns"), help="of the trace's timestamps (ms)")

    add = parser.add_argument_group("targets", "The smallest fleet that meets them is named.").add_argument
    add("--target-mean-seconds", type=_positive, metavar="S", help="to first token")
    add("--target-p99-seconds", type=_positive, metavar="S", help="to first token")
    add("--target-output-token-seconds", type=_positive, metavar="S", help="the mean gap between tokens")

    add = parser.add_argument_group("output").add_argument
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE, or print it in place of the table")
    add("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf; needs the `plot` extra")


def run(args: argparse.Namespace) -> int:
    """0, or 1 if targets were given and no fleet met them, or 2 for bad input."""
    from coordinator.simulate.command import simulate

    return simulate(args)


def _several(parse: Callable[[str], object]) -> dict[str, Any]:
    """Values may be separated by spaces or commas, and the flag may be repeated."""

    class Extend(argparse.Action):
        def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
            try:
                parsed = [parse(word) for value in values for word in _split(value)]
            except argparse.ArgumentTypeError as error:
                raise argparse.ArgumentError(self, str(error)) from None
            setattr(namespace, self.dest, list(dict.fromkeys([*(getattr(namespace, self.dest) or ()), *parsed])))

    def _split(value: str) -> list[str]:
        # In a count of tokens a comma may group thousands, and in a load it may be a decimal point.
        return [value] if parse in (_tokens, _positive) else value.strip(",").split(",")

    return {"nargs": "+", "action": Extend}


def _policy(text: str) -> str:
    name = text.strip().lower().replace("-", "_")
    if name not in get_args(Policy):
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(get_args(Policy))}")
    return name


def _positive(text: str) -> float:
    try:
        if 1e-9 <= float(text) <= 1e9:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1e-9 to 1e9, such as 1.5")


def _tokens(text: str) -> int:
    found = re.fullmatch(r"(\d{1,3}(?:[,_]\d{3})+|\d+(?:\.\d+)?)([km]?)", text.strip().lower())
    value = float(re.sub("[,_]", "", found[1])) * _SUFFIXES.get(found[2], 1) if found else 0
    if not 1 <= value <= 1e10:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 8192, 500k or 2M")
    return round(value)


def _ranks(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= MAX_RANKS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks from 1 to {MAX_RANKS}")
    return int(text)


def _agents(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= MAX_AGENTS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of agents from 1 to {MAX_AGENTS}")
    return int(text)


def _minutes(text: str) -> float:
    if _positive(text) > MAX_MINUTES:
        raise argparse.ArgumentTypeError(f"{text!r} is more than a day; give at most {MAX_MINUTES} minutes")
    return float(text)


def _ratio(text: str) -> tuple[int, int] | None:
    if text.strip().lower() == "mixed":
        return None
    found = re.fullmatch(r"([1-9]\d*):([1-9]\d*)", text.strip())
    if found is None:
        raise argparse.ArgumentTypeError(f"{text!r} is neither 'mixed' nor a ratio such as 3:1")
    return int(found[1]), int(found[2])
