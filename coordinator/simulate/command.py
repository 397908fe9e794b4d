"""Carries out `kv-coordinator simulate`."""

import argparse
import importlib.util
import sys
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import get_args

from rich.console import Console
from rich.progress import Progress

from coordinator.config.schema import Policy
from coordinator.simulate import report
from coordinator.simulate.agents import ClosedLoop
from coordinator.simulate.engine import RankSpec
from coordinator.simulate.speeds import Speed, SpeedsError, read_speeds
from coordinator.simulate.sweep import Result, Setup, Sweep, Targets, decode_ranks
from coordinator.simulate.trace import Trace, TraceError, TraceRequest, read_traces
from engine_adapters.extras import install_advice
from engine_adapters.npu_worker.core.cost import CostModel

DEFAULT_RANKS = 8
DEFAULT_CACHE_TOKENS = 1_000_000
MAX_FLEET_BLOCKS = 200_000_000
"""Each block takes about 50 bytes of real memory from the start."""
STEP_SHARE_A_SEQUENCE = 0.01
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class UsageError(ValueError):
    """The flags cannot be carried out together, or on this trace."""


def simulate(args: argparse.Namespace) -> int:
    targets = Targets(args.target_mean_seconds, args.target_p99_seconds, args.target_output_token_seconds)
    try:
        _check_outputs(args)
        loop, (requests, warnings) = _loop(args), _trace(args)
        sweep = _sweep(args, requests, loop)
        setups = _setups(args, sweep)
        for warning in warnings:
            print(f"warning: {warning}", file=sys.stderr)
        results = _run(sweep, setups)
        if args.json == "-":
            sys.stdout.write(report.as_json(results, targets, warnings).decode())
        else:
            _show(results, targets)
            if args.json:
                Path(args.json).write_bytes(report.as_json(results, targets, warnings))
        if args.plot:
            report.plot(results, targets, args.plot)
    except (TraceError, SpeedsError, UsageError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    return 0 if targets == Targets() or any(targets.met_by(result.summary) for result in results) else 1


def _check_outputs(args: argparse.Namespace) -> None:
    """Before the work, which can take minutes."""
    inputs = [path.resolve() for path in (*args.traces, args.speeds) if path]
    for path in (Path(name) for name in (args.json, args.plot) if name not in (None, "-")):
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"{path}: give a file in a folder that exists")
        if path.resolve() in inputs:
            raise UsageError(f"{path}: this would overwrite an input")
    if args.plot and args.plot.suffix.lower() not in PLOT_SUFFIXES:
        raise UsageError(f"{args.plot}: a plot's name must end in {', '.join(PLOT_SUFFIXES)}")
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        raise UsageError(f"--plot needs matplotlib; {install_advice('plot')}")


def _trace(args: argparse.Namespace) -> Trace:
    # Agents pause for the tokens that are cut off, so for them a missing length matters even then.
    lengths_unused = args.max_output_tokens == 1 and not args.agents
    default_output_tokens = args.default_output_tokens or (1 if lengths_unused else None)
    return read_traces(args.traces, args.trace_block_tokens, args.model, args.trace_time_unit, default_output_tokens)


def _sweep(args: argparse.Namespace, requests: list[TraceRequest], loop: ClosedLoop) -> Sweep:
    requests = requests[: args.limit]
    if args.max_output_tokens and not args.agents:
        requests = [each._replace(output_tokens=min(each.output_tokens, args.max_output_tokens)) for each in requests]
    usual = CostModel()
    token_seconds = 1 / args.prefill_tokens_per_second
    attention_seconds = usual.prefill_attention_seconds * token_seconds / usual.prefill_token_seconds
    speeds = [Speed(usual.prefill_base_seconds, token_seconds, attention_seconds)]
    step_seconds = args.decode_step_seconds
    costs = [
        CostModel(speed.a, speed.b, speed.c, step_seconds, step_seconds * STEP_SHARE_A_SEQUENCE)
        for speed in (read_speeds(args.speeds) if args.speeds else speeds)
    ]
    batching = {
        "max_batch_tokens": args.batch_tokens,
        "max_sequences": args.max_sequences,
        "long_prefill_tokens": args.long_prefill_token_threshold or 0,
    }
    engines = [RankSpec(cost, 0, **batching) for cost in costs]
    return Sweep(requests, args.trace_block_tokens, engines, loop, args.jitter_seconds or 0.0, args.seed)


def _loop(args: argparse.Namespace) -> ClosedLoop:
    if args.agents and (args.load or args.jitter_seconds):
        raise UsageError("--agents does not use the trace's times, so leave out --load and --jitter-seconds")
    if not args.agents and (args.think_seconds or args.minutes):
        raise UsageError("--think-seconds and --minutes need --agents")
    usual = ClosedLoop(0, max_output_tokens=args.max_output_tokens, output_token_seconds=args.decode_step_seconds)
    end_seconds = usual.count_from_seconds + 60 * args.minutes if args.minutes else usual.end_seconds
    return replace(usual, think_seconds=args.think_seconds or usual.think_seconds, end_seconds=end_seconds)


def _setups(args: argparse.Namespace, sweep: Sweep) -> list[Setup]:
    caches = args.cache_tokens or [DEFAULT_CACHE_TOKENS]
    if min(request.prompt_tokens for request in sweep.requests) >= min(caches) - min(caches) % sweep.block_tokens:
        raise UsageError(f"no prompt of the trace fits in a cache of {min(caches):,} tokens; raise --cache-tokens")
    sizes = args.ranks or [len(sweep.engines) if args.speeds else DEFAULT_RANKS]
    if max(sizes) * (max(caches) // sweep.block_tokens) > MAX_FLEET_BLOCKS:
        raise UsageError(f"a fleet can have {MAX_FLEET_BLOCKS:,} blocks at most; lower --ranks or --cache-tokens")
    setups = [
        Setup(policy, ranks, decode_ranks(ranks, ratio), cache, load, "{}:{}".format(*ratio) if ratio else None, agents)
        for agents, load, cache, ranks, ratio, policy in product(
            args.agents or [None],
            args.load or [1.0],
            caches,
            sizes,
            args.pd_ratio or [None],
            args.policy or get_args(Policy),
        )
        if ranks > 1 or ratio is None
    ]
    if not setups:
        raise UsageError("--pd-ratio needs at least 2 ranks")
    return setups


def _run(sweep: Sweep, setups: list[Setup]) -> list[Result]:
    results: list[Result] = []
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(setups) * len(sweep.requests))
        for setup in setups:
            description = f"{len(results) + 1}/{len(setups)} {setup.policy}, {setup.fleet} ranks"
            progress.update(task, description=description, completed=len(results) * len(sweep.requests))
            results.append(sweep.run(setup, None if setup.agents else partial(progress.advance, task)))
    return results


def _show(results: list[Result], targets: Targets) -> None:
    Console(width=None if sys.stdout.isatty() else 160).print(report.table(results))
    if any(result.summary.unserved for result in results):
        print("Unserved requests were refused by the queue or are larger than a cache. Their times are left out.")
    if targets != Targets():
        print(*report.advice(results, targets), sep="\n")
