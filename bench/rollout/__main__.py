"""Replaces every engine under the agent workload, over real sockets, while a second fleet gets it undisturbed.

Each old engine is drained through the admin API, and its process is killed as soon as it has left the fleet.
"""

import argparse
import asyncio
import contextlib
import gc
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil
import uvloop
from msgspec.structs import replace

from bench.rollout.fleet import Fleet, running_fleet
from bench.rollout.schedule import Schedule, add_arguments, schedule_of
from bench.ttft import scaled
from bench.ttft.client import Client
from bench.ttft.replay import EngineTotals, Replay
from bench.ttft.simulated import describe
from bench.ttft.workloads import RANKS, WORKLOADS, Workload
from coordinator.process.file_limit import raise_file_limit
from coordinator.simulate.summary import Answer, Summary, summarise
from coordinator.simulate.trace import TraceRequest

MOST_SLOWDOWN = 1.5


class CountedReplay(Replay):
    """Keeps the answers to the requests that were sent during the rollout, and counts every try that failed."""

    def __init__(self, fleet: Fleet, schedule: Schedule, speed: float) -> None:
        super().__init__(Client(fleet.port), speed, partial(scaled.body, as_ids=True), lambda: EngineTotals(0, 0))
        self.counted: list[Answer] = []
        self.lost = 0
        self._schedule = schedule

    async def _try(
        self, request: TraceRequest, body: bytes, on_first_token: Callable[[float], object]
    ) -> Answer | None:
        if (answer := await super()._try(request, body, on_first_token)) is None:
            self.lost += 1
        elif self._schedule.start_seconds <= request.arrival_seconds <= self._schedule.end_seconds:
            self.counted.append(answer)
        return answer


async def run(
    fleet: Fleet, rolls: bool, workload: Workload, requests: Sequence[TraceRequest], arguments: argparse.Namespace
) -> tuple[Summary, bool]:
    """The figures, and whether every request was answered."""
    schedule, speed = schedule_of(arguments), arguments.speed
    replay = CountedReplay(fleet, schedule, speed)

    async def replace_engine(number: int) -> None:
        await asyncio.sleep(schedule.begins(number) / speed)
        await fleet.replace(http, number, schedule.drain_seconds / speed)

    async with httpx.AsyncClient(base_url=fleet.admin_url, timeout=60, trust_env=False) as http:
        async with asyncio.TaskGroup() as tasks:
            for number in range(RANKS) if rolls else ():
                tasks.create_task(replace_engine(number))
            if workload.agents:
                tasks.create_task(replay.closed_loop(requests, schedule.loop(workload, arguments.seed)))
            else:
                tasks.create_task(replay.open_loop([r for r in requests if r.arrival_seconds <= schedule.end_seconds]))
            await asyncio.sleep(schedule.start_seconds / speed)
            before = await fleet.totals(http)
        after = await fleet.totals(http)
    cached, prompt = (after[name] - before[name] for name in ("reported_cached_tokens", "reported_prompt_tokens"))
    summary = replace(summarise(replay.counted, len(replay.counted)), cached_share=cached / max(prompt, 1))
    print(
        f"{'rolling' if rolls else 'calm'}: {summary.requests} requests, {describe(summary)}; {replay.lost} lost, "
        f"{after['retries']:.0f} retried by the coordinator, {after['fallbacks']:.0f} routed by load alone, "
        f"{fleet.replaced} engines replaced; sends {1000 * np.percentile(replay.send_lags_seconds, 99):.0f} ms late"
        + ("; overloaded" if replay.overloaded else "")
    )
    return summary, not (replay.lost or replay.overloaded)


@contextlib.contextmanager
def two_fleets(workload: Workload, speed: float) -> Iterator[list[Fleet]]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        scaled.write_model(folder)
        yield [stack.enter_context(running_fleet(workload.ranks()[0], folder, speed)) for _ in range(2)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.rollout", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--speed", type=float, default=6.0, help="how much faster than the trace time runs")
    arguments = parser.parse_args()
    if not (arguments.traces / "agent_trace.jsonl").is_file():
        parser.error(f"{arguments.traces / 'agent_trace.jsonl'} is missing")
    workload = WORKLOADS[arguments.workload]
    requests = workload.requests(arguments.traces, arguments.seed)
    if not workload.agents and requests[-1].arrival_seconds < schedule_of(arguments).end_seconds:
        parser.error(f"the workload ends after {requests[-1].arrival_seconds:.0f} s, before the last drain does")
    raise_file_limit()

    async def both(calm: Fleet, rolling: Fleet) -> Sequence[tuple[Summary, bool]]:
        return await asyncio.gather(
            *(run(one, one is rolling, workload, requests, arguments) for one in (calm, rolling))
        )

    with two_fleets(workload, arguments.speed) as fleets:
        gc.freeze()
        psutil.cpu_percent()
        (calm, calm_served), (rolling, rolling_served) = uvloop.run(both(*fleets))
        busy_percent = psutil.cpu_percent()
    slowdown = rolling.mean_seconds / calm.mean_seconds
    print(f"mean time to first token: {slowdown:.2f} times calm; machine {busy_percent:.0f}% busy")
    return int(not (calm_served and rolling_served and slowdown <= MOST_SLOWDOWN))


if __name__ == "__main__":
    sys.exit(main())
