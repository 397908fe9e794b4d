"""One run: traffic and faults side by side, and then the accounts."""

import asyncio
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import aiohttp

from bench.chaos.faults import break_conductor, break_engines
from bench.chaos.fleet import RANKS, Fleet
from bench.chaos.lossy_events import EventCounts, relay_events
from bench.chaos.traffic import Traffic
from bench.chaos.usage import api_keys

REQUEST_TIMEOUT_SECONDS = 60
_LEDGER = ("open_requests", "rank_in_flight", "queue_length")


@dataclass(frozen=True)
class Plan:
    tokenizer: str
    requests: int = 10_000
    """At least this many: traffic goes on until the faults' round is complete, and a stream has been continued."""
    clients: int = 32
    seed: int = 1
    disaggregated: bool = False
    calm_seconds: float = 4.0
    """The mean time from an engine's recovery to the next fault."""
    timeout_seconds: float = 900.0


@dataclass
class Report:
    replies: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)
    events: EventCounts = field(default_factory=EventCounts)
    metrics: dict[str, float] = field(default_factory=dict)
    usage: dict[tuple[str, str], float] = field(default_factory=dict)
    """The usage counters, by team and kind."""
    estimated: dict[tuple[str, str], float] = field(default_factory=dict)
    left_over: dict[str, float] = field(default_factory=dict)
    """What the ledger and the engines still hold at the end."""
    seconds: float = 0.0
    log: str = ""

    @property
    def passed(self) -> bool:
        return not self.failures and not any(self.left_over.values())


async def run(plan: Plan) -> Report:
    report = Report()
    timeout = aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(limit=0)) as session:
        with Fleet(session) as fleet:
            roles = ["prefill", "decode"] * 2 if plan.disaggregated else ["mixed"] * 3
            fleet.start(plan.tokenizer, roles, api_keys(plan.clients))
            traffic = Traffic(session, fleet.url, plan.tokenizer, plan.seed)
            report.replies, report.failures = traffic.counts, traffic.failures
            ports = [(w.events_port + rank, w.relayed_port + rank) for w in fleet.workers for rank in range(RANKS)]
            relays = [
                asyncio.create_task(relay_events(*pair, random.Random(f"{plan.seed}/events/{index}"), report.events))
                for index, pair in enumerate(ports)
            ]
            try:
                async with asyncio.timeout(plan.timeout_seconds):
                    await fleet.wait_for_workers()
                    await fleet.wait_for_conductor()
                    await _storm(plan, fleet, traffic, report)
                    await _settle(fleet, report)
                    report.usage, report.estimated = await fleet.usage(), await fleet.usage("usage_estimated_tokens")
                    report.failures += traffic.usage.differences(report.usage, plan.disaggregated)
            except TimeoutError:
                report.failures.append(f"not finished after {plan.timeout_seconds:g} s")
            finally:
                for relay in relays:
                    relay.cancel()
            report.log = fleet.serve.output()
    if "Traceback" in report.log:
        report.failures.append("serve logged a traceback")
    return report


async def _storm(plan: Plan, fleet: Fleet, traffic: Traffic, report: Report) -> None:
    numbers = itertools.count()

    async def has_continued_a_stream() -> bool:
        return (await fleet.metrics()).get("continued_streams_total", 0) > 0

    async def repeat(fault_round: Callable[[Fleet, random.Random, Counter[str], float], Awaitable[None]]) -> None:
        draw = random.Random(f"{plan.seed}/{fault_round.__name__}")
        while True:
            await fault_round(fleet, draw, report.faults, plan.calm_seconds)
            enough = traffic.counts.total() - traffic.counts["abandoned"] >= plan.requests
            # Whether a fault meets a stream in mid-reply is chance, and without one the run has not tried that path.
            if enough and (fault_round is not break_engines or await has_continued_a_stream()):
                return

    async def client() -> None:
        while not all(task.done() for task in faults):
            await traffic.send(next(numbers))

    started = time.monotonic()
    async with asyncio.TaskGroup() as group:
        faults = [group.create_task(repeat(fault_round)) for fault_round in (break_engines, break_conductor)]
        for _ in range(plan.clients):
            group.create_task(client())
    report.seconds = time.monotonic() - started


async def _settle(fleet: Fleet, report: Report) -> None:
    for _ in range(25):
        report.metrics = await fleet.metrics()
        report.left_over = {name: report.metrics.get(name, math.nan) for name in _LEDGER}
        engines = [await fleet.metrics(f"http://{worker.id}") for worker in fleet.workers]
        report.left_over["engine_requests"] = sum(
            engine["vllm:num_requests_running"] + engine["vllm:num_requests_waiting"] for engine in engines
        )
        if not any(report.left_over.values()):
            return
        await asyncio.sleep(0.2)
