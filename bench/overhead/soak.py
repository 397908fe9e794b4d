"""Memory and failures over a long run, with evictions, hostile clients, and instances that come and go.

A bounded cache that fills looks like a leak. So the large ones are filled first, the same traffic then runs
unmeasured while the smaller tables fill, and only what follows counts. A leak lifts the least that a process holds.
"""

import argparse
import asyncio
import itertools
import random
import time
from collections import Counter
from statistics import median
from typing import NamedTuple

import aiohttp
import uvloop

from bench import peers
from bench.overhead import rig
from bench.overhead.hostile_clients import CLIENTS, MIB, MODEL, swallowing_engine
from bench.overhead.traffic import post, random_prompt, session
from coordinator.conductor.conversations import turns
from coordinator.process.file_limit import raise_file_limit
from coordinator.routing.content import MAX_PARTS
from coordinator.telemetry.request_log import RECENT_REQUESTS
from coordinator.tokenizer.model import CACHE_BYTES

SAMPLES = 10
REQUEST_SECONDS = 60
"""An ordinary request that takes longer has failed."""
FILLING_TOKENS = 30_000
FILLING_CLIENTS = 16
BYTES_PER_PART = 12
"""What the conductor keeps of each part of a conversation."""
FLAT_GROWTH = 0.05
"""Of a process's least memory, from the first three samples to the last three."""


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


async def fill_caches(client: aiohttp.ClientSession, model: str) -> None:
    """With prompts that are tokenized here, and that an engine refuses unread. A piece takes over twice its text."""
    text = random_prompt(random.Random(), FILLING_TOKENS)
    for number in range(CACHE_BYTES // (2 * len(text))):
        body = {"model": model, "prompt": f"{number}{text}", "max_tokens": -1}
        async with client.post("/v1/completions", json=body) as reply:
            await reply.read()


async def fill_conversations(client: aiohttp.ClientSession) -> None:
    """The conductor's two tables, of chats whose ids were right and of the others, and with them the request log."""
    rng = random.Random()
    short = ((rig.MODEL, random_prompt(rng, 64)) for _ in range(RECENT_REQUESTS))
    count = turns.MAX_BYTES // (MAX_PARTS * BYTES_PER_PART)
    long = ((MODEL, [str(number), *["a"] * MAX_PARTS]) for number in range(count))
    chats = itertools.chain(long, short)

    async def send() -> None:
        for model, content in chats:
            messages = [{"role": "user", "content": content}]
            await post(client, "/v1/chat/completions", model=model, messages=messages, max_tokens=1)

    await asyncio.gather(*(send() for _ in range(FILLING_CLIENTS)))


async def memory_range(router: rig.Router, seconds: float) -> dict[str, tuple[int, int]]:
    """By role, the least and the most MiB in readings half a second apart."""
    readings, end = [router.memory_bytes()], time.monotonic() + seconds
    while time.monotonic() < end:
        await asyncio.sleep(0.5)
        readings.append(router.memory_bytes())
    sizes = {role: [each.get(role, 0) // MIB for each in readings] for role in readings[0]}
    return {role: (min(each), max(each)) for role, each in sizes.items()}


async def series_of(admin: aiohttp.ClientSession) -> str:
    lines = (await (await admin.get("/metrics")).text()).splitlines()
    series = sum(not line.startswith("#") and "visitor-" not in line for line in lines)
    visitors = {line.split("visitor-")[1].split('"')[0] for line in lines if "visitor-" in line}
    return f"{series} series and those of {len(visitors)} visitors"


def report(samples: list[dict[str, tuple[int, int]]], minutes: float) -> bool:
    """Prints the table, and returns whether memory was flat."""
    ends = [f"{minutes * number / SAMPLES:g}" for number in range(1, SAMPLES + 1)]
    print(f"\n| Least MiB in the period up to minute | {' | '.join(ends)} | Growth | Most at any time |")
    print("|---|" + "--:|" * (SAMPLES + 2))
    growths = []
    for role in samples[0]:
        least, most = zip(*(sample[role] for sample in samples), strict=True)
        growths.append(median(least[-3:]) / median(least[:3]) - 1)
        print(f"| {role.capitalize()} | {' | '.join(map(str, least))} | {growths[-1]:+.1%} | {max(most)} |")
    return max(growths) <= FLAT_GROWTH


async def soak(router: rig.Router, spare: peers.Engine, warm_up_minutes: float, minutes: float, pace: Pace) -> bool:
    """Returns whether it passed. Failures count in the warm-up too."""
    counts: Counter[str] = Counter()
    processes, samples = router.processes(), []
    async with session(router.url) as client, session(router.admin_url or "") as admin, asyncio.TaskGroup() as group:
        print(f"at the start, MiB: {await memory_range(router, 1)}", flush=True)
        for model in (rig.MODEL, MODEL):
            await fill_caches(client, model)
        await fill_conversations(client)
        print(f"with the caches full: {await memory_range(router, 1)}", flush=True)
        tasks = [
            group.create_task(keep_chatting(client, pace, counts)),
            group.create_task(keep_hostile(router.url, pace, counts)),
            group.create_task(keep_joining(admin, spare, pace, counts)),
        ]
        print(f"in the warm-up: {await memory_range(router, warm_up_minutes * 60)}", flush=True)
        began = time.monotonic()
        for _ in range(SAMPLES):
            samples.append(await memory_range(router, minutes * 60 / SAMPLES))
            print(
                f"{(time.monotonic() - began) / 60:4.1f} min: {counts['requests']} ordinary requests, "
                f"{counts['failed']} failed; {counts['hostile']} hostile clients; {counts['instances']} instances came "
                f"and went; {await series_of(admin)}; MiB: {samples[-1]}",
                flush=True,
            )
        for task in tasks:
            task.cancel()
    is_flat, ended = report(samples, minutes), sum(not each.is_running() for each in processes)
    print(f"\nmemory {'was' if is_flat else 'was NOT'} flat; {counts['failed']} failed; {ended} processes restarted")
    return is_flat and not counts["failed"] and not ended


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overhead.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--warm-up-minutes", type=float, default=5)
    parser.add_argument("--light", action="store_true", help="take about a fifth of a core")
    args = parser.parse_args()
    raise_file_limit()
    flags = ("--token-rate", 100, "--num-blocks", 4000, "--kv-replay-batches", 200)
    with (
        rig.engines(*flags) as fleet,
        swallowing_engine() as swallowing,
        rig.router(rig.OURS, [*fleet[:-1], swallowing]) as router,
    ):
        passed = uvloop.run(soak(router, fleet[-1], args.warm_up_minutes, args.minutes, LIGHT if args.light else FULL))
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
