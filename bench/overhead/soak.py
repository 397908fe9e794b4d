"""Memory and failures over a long run, with evictions, hostile clients, and instances that come and go."""

import argparse
import asyncio
import itertools
import random
import time
from collections import Counter
from typing import NamedTuple

import aiohttp
import uvloop

from bench import peers
from bench.overhead import rig
from bench.overhead.hostile_clients import CLIENTS, MIB, swallowing_engine
from bench.overhead.traffic import post, random_prompt, session
from coordinator.process.file_limit import raise_file_limit

SAMPLES = 10
REQUEST_SECONDS = 60
"""An ordinary request that takes longer has failed."""


class Pace(NamedTuple):
    """How hard the run presses."""

    requests_per_second: float
    seconds_per_instance: float
    seconds_between_hostile: float
    largest_hostile_bytes: int


FULL = Pace(20, 1.5, 1, 64 * MIB)
LIGHT = Pace(6, 10, 5, 16 * MIB)


async def chat(client: aiohttp.ClientSession, rng: random.Random, counts: Counter[str]) -> None:
    messages = []
    for _ in range(4):
        messages.append({"role": "user", "content": random_prompt(rng, 400)})
        leaves = rng.random() < 0.1
        try:
            async with asyncio.timeout(0.02 if leaves else REQUEST_SECONDS):
                await post(client, "/v1/chat/completions", messages=messages, max_tokens=8, stream=True)
        except (TimeoutError, RuntimeError, aiohttp.ClientError) as error:
            if not (leaves and isinstance(error, TimeoutError)):
                counts["failed"] += 1
                print(f"an ordinary request failed: {error!r}", flush=True)
        messages.append({"role": "assistant", "content": "Yes."})
        counts["requests"] += 1


async def keep_chatting(client: aiohttp.ClientSession, pace: Pace, counts: Counter[str]) -> None:
    rng = random.Random(5)
    async with asyncio.TaskGroup() as chats:
        while True:
            chats.create_task(chat(client, rng, counts))
            await asyncio.sleep(4 / pace.requests_per_second)


async def keep_hostile(url: str, pace: Pace, counts: Counter[str]) -> None:
    for name, client in itertools.cycle(CLIENTS.items()):
        request = await asyncio.to_thread(client.make, min(client.size_bytes, pace.largest_hostile_bytes))
        statuses = await asyncio.to_thread(client.send, url, request)
        counts["hostile"] += 1
        if unexpected := [status for status in statuses if not status.startswith(("2", "4", "left"))]:
            print(f"the client {name} got {', '.join(unexpected)}", flush=True)
        await asyncio.sleep(pace.seconds_between_hostile)


async def keep_joining(admin: aiohttp.ClientSession, spare: peers.Engine, pace: Pace, counts: Counter[str]) -> None:
    for number in itertools.count():
        name = f"visitor-{number}"
        (await admin.post("/instances", json={"model": rig.MODEL, "url": spare.url, "id": name})).raise_for_status()
        await asyncio.sleep(pace.seconds_per_instance)
        (await admin.delete(f"/instances/{name}")).raise_for_status()
        while name in await (await admin.get("/instances")).text():
            await asyncio.sleep(0.1)
        counts["instances"] += 1


async def soak(router: rig.Router, spare: peers.Engine, minutes: float, pace: Pace) -> int:
    """Returns how many ordinary requests failed."""
    counts: Counter[str] = Counter()
    async with session(router.url) as client, session(router.admin_url or "") as admin, asyncio.TaskGroup() as group:
        tasks = [
            group.create_task(keep_chatting(client, pace, counts)),
            group.create_task(keep_hostile(router.url, pace, counts)),
            group.create_task(keep_joining(admin, spare, pace, counts)),
        ]
        began = time.monotonic()
        for _ in range(SAMPLES):
            await asyncio.sleep(minutes * 60 / SAMPLES)
            lines = (await (await admin.get("/metrics")).text()).splitlines()
            series = sum(not line.startswith("#") and "visitor-" not in line for line in lines)
            visitors = {line.split("visitor-")[1].split('"')[0] for line in lines if "visitor-" in line}
            memory = ", ".join(f"{role} {size / MIB:.0f}" for role, size in router.memory_bytes().items())
            print(
                f"{(time.monotonic() - began) / 60:4.1f} min: {counts['requests']} ordinary requests, "
                f"{counts['failed']} failed; {counts['hostile']} hostile clients; {counts['instances']} instances came "
                f"and went; {series} series and those of {len(visitors)} visitors; MiB: {memory}",
                flush=True,
            )
        for task in tasks:
            task.cancel()
    return counts["failed"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overhead.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--light", action="store_true", help="take about a fifth of a core")
    args = parser.parse_args()
    raise_file_limit()
    flags = ("--token-rate", 100, "--num-blocks", 4000, "--kv-replay-batches", 200)
    with (
        rig.engines(*flags) as fleet,
        swallowing_engine() as swallowing,
        rig.router(rig.OURS, [*fleet[:-1], swallowing]) as router,
    ):
        failed = uvloop.run(soak(router, fleet[-1], args.minutes, LIGHT if args.light else FULL))
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
