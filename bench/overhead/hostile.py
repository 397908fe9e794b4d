"""What each hostile client costs the others: their streams' longest gap, their wait, and the front end's memory."""

import argparse
import asyncio
import itertools
import random
import time
from pathlib import Path

import aiohttp
import uvloop

from bench.overhead import rig
from bench.overhead.capacity import TOKENS_PER_SECOND, WITNESSES, witness
from bench.overhead.hostile_clients import CLIENTS, MIB, MODEL, Client, swallowing_engine
from bench.overhead.traffic import post, random_prompt, session
from coordinator.process.file_limit import raise_file_limit

SETTLING_SECONDS = 0.5


class PeakMemory:
    """The most that the front end has held beyond what it did when this was made, as Linux counts it."""

    def __init__(self, router: rig.Router) -> None:
        (front_end,) = [each for each in router.processes() if "coordinator.proxy" in each.cmdline()]
        self._folder = Path(f"/proc/{front_end.pid}")
        (self._folder / "clear_refs").write_text("5")
        self._idle_bytes = self._peak_bytes()

    def growth_bytes(self) -> int:
        return self._peak_bytes() - self._idle_bytes

    def _peak_bytes(self) -> int:
        return int((self._folder / "status").read_text().split("VmHWM:")[1].split()[0]) << 10


async def keep_asking(client: aiohttp.ClientSession, waits: list[float]) -> None:
    """Prompts for the hostile client's own model, long enough to need its tokenizer's thread."""
    rng = random.Random()
    while True:
        prompt, began = random_prompt(rng, 4000), time.monotonic()
        await post(client, "/v1/completions", model=MODEL, prompt=prompt)
        waits.append(time.monotonic() - began)
        await asyncio.sleep(0.1)


async def measure(router: rig.Router, hostile: Client | None) -> str:
    request = hostile.make(hostile.size_bytes) if hostile else b""
    streams: list[list[float]] = [[] for _ in range(WITNESSES)]
    waits: list[float] = []
    async with session(router.url) as client, asyncio.TaskGroup() as group:
        tasks = [group.create_task(witness(client, arrivals, rig.MODEL)) for arrivals in streams]
        tasks.append(group.create_task(keep_asking(client, waits)))
        while not (all(streams) and len(waits) > 2):
            await asyncio.sleep(0.1)
        memory, began, asked = PeakMemory(router), time.monotonic(), len(waits)
        statuses = await (asyncio.to_thread(hostile.send, router.url, request) if hostile else asyncio.sleep(2, set()))
        seconds, answered = time.monotonic() - began, len(waits)
        await asyncio.sleep(SETTLING_SECONDS)
        while len(waits) == answered:
            await asyncio.sleep(0.1)
        ended = time.monotonic()
        for task in tasks:
            task.cancel()
    gap = max(late - early for each in streams for early, late in itertools.pairwise([*each, ended]) if late > began)
    sent_bytes, grown_bytes = len(request) * (hostile.connections if hostile else 0), memory.growth_bytes()
    times = f"{grown_bytes / sent_bytes:.1f}" if sent_bytes else ""
    return (
        f"{sent_bytes / MIB:.1f} | {', '.join(sorted(statuses))} | {seconds:.2f} | {gap * 1000:.0f} | "
        f"{max(waits[asked:]) * 1000:.0f} | {grown_bytes / MIB:.0f} | {times}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overhead.hostile", description=__doc__)
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--quick", action="store_true", help="one front end for all, which hides memory that it reuses")
    args = parser.parse_args()
    raise_file_limit()
    names = ["none", *args.clients]
    print(
        "| Client | MiB sent | Status | Seconds | Others' longest gap, ms | Their longest request, ms | "
        "MiB over idle | Times the bytes sent |"
    )
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    with (
        swallowing_engine() as swallowing,
        rig.engines("--token-rate", TOKENS_PER_SECOND, count=1) as witnesses,
    ):
        for batch in [names] if args.quick else [[name] for name in names]:
            with rig.router(rig.OURS, [swallowing, *witnesses]) as router:
                for name in batch:
                    print(f"| {name} | {uvloop.run(measure(router, CLIENTS.get(name)))} |", flush=True)


if __name__ == "__main__":
    main()
