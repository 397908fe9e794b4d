"""Memory and metric series over a long run, while blocks are evicted, clients leave and instances come and go."""

import argparse
import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter

import aiohttp
import uvloop

from bench import peers
from bench.overhead import rig
from bench.overhead.traffic import post, random_prompt, session

MIB = 1 << 20
REQUESTS_PER_SECOND = 20
SECONDS_PER_INSTANCE = 1.5
SAMPLES = 10


async def chat(client: aiohttp.ClientSession, rng: random.Random, counts: Counter[str]) -> None:
    messages = []
    for _ in range(4):
        messages.append({"role": "user", "content": random_prompt(rng, 400)})
        leaves = rng.random() < 0.1
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.02 if leaves else None):
                await post(client, "/v1/chat/completions", messages=messages, max_tokens=8, stream=True)
        messages.append({"role": "assistant", "content": "Yes."})
        counts["requests"] += 1


async def keep_chatting(client: aiohttp.ClientSession, counts: Counter[str]) -> None:
    rng = random.Random(5)
    async with asyncio.TaskGroup() as chats:
        while True:
            chats.create_task(chat(client, rng, counts))
            await asyncio.sleep(4 / REQUESTS_PER_SECOND)


async def keep_joining(admin: aiohttp.ClientSession, spare: peers.Engine, counts: Counter[str]) -> None:
    for number in itertools.count():
        name = f"visitor-{number}"
        (await admin.post("/instances", json={"model": rig.MODEL, "url": spare.url, "id": name})).raise_for_status()
        await asyncio.sleep(SECONDS_PER_INSTANCE)
        (await admin.delete(f"/instances/{name}")).raise_for_status()
        while name in await (await admin.get("/instances")).text():
            await asyncio.sleep(0.1)
        counts["instances"] += 1


async def soak(router: rig.Router, spare: peers.Engine, minutes: float) -> None:
    counts: Counter[str] = Counter()
    async with session(router.url) as client, session(router.admin_url or "") as admin, asyncio.TaskGroup() as group:
        tasks = [
            group.create_task(keep_chatting(client, counts)),
            group.create_task(keep_joining(admin, spare, counts)),
        ]
        began = time.monotonic()
        for _ in range(SAMPLES):
            await asyncio.sleep(minutes * 60 / SAMPLES)
            lines = (await (await admin.get("/metrics")).text()).splitlines()
            series = sum(not line.startswith("#") and "visitor-" not in line for line in lines)
            visitors = {line.split("visitor-")[1].split('"')[0] for line in lines if "visitor-" in line}
            memory = ", ".join(f"{role} {size / MIB:.0f}" for role, size in router.memory_bytes().items())
            print(
                f"{(time.monotonic() - began) / 60:4.1f} min: {counts['requests']} requests, {counts['instances']} "
                f"instances came and went, {series} series and those of {len(visitors)} visitors; MiB: {memory}",
                flush=True,
            )
        for task in tasks:
            task.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overhead.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    args = parser.parse_args()
    flags = ("--token-rate", 100, "--num-blocks", 4000, "--kv-replay-batches", 200)
    with rig.engines(*flags) as fleet, rig.router(rig.OURS, fleet[:-1]) as router:
        uvloop.run(soak(router, fleet[-1], args.minutes))


if __name__ == "__main__":
    main()
