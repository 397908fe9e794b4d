"""What one front end holds: thousands of streams, and a million-token prompt beside streams that must not stall."""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import time

import aiohttp
import uvloop

from bench.overhead import rig
from bench.overhead.traffic import post, random_prompt, session
from coordinator.process.file_limit import raise_file_limit

MIB = 1 << 20
OPEN_STREAMS = 5000
WITNESSES = 20
TOKENS_PER_SECOND = 40


async def many_streams(router: rig.Router) -> None:
    rng, idle_bytes = random.Random(3), router.memory_bytes()["front end"]
    async with session(router.url) as client, session(router.admin_url or "") as admin:

        async def stream(number: int) -> None:
            await asyncio.sleep(number / 1000)
            await post(client, "/v1/completions", prompt=random_prompt(rng, 32), max_tokens=20, stream=True)

        streams = asyncio.gather(*map(stream, range(OPEN_STREAMS)))
        most_open = most_bytes = 0
        while not streams.done():
            await asyncio.sleep(1)
            metrics = await (await admin.get("/metrics")).text()
            most_open = max(most_open, int(float(metrics.split("\nkv_coordinator_open_requests ")[1].split()[0])))
            most_bytes = max(most_bytes, router.memory_bytes()["front end"])
        await streams
    each = (most_bytes - idle_bytes) / most_open / 1024
    print(f"streams: {most_open} open at once, all {OPEN_STREAMS} complete, {each:.0f} KiB each in the front end")


async def witness(client: aiohttp.ClientSession, arrivals: list[float], model: str = "witness") -> None:
    body = {"model": model, "prompt": "Count", "max_tokens": 20_000, "stream": True}
    async with client.post("/v1/completions", json=body) as reply:
        async for _ in reply.content.iter_any():
            arrivals.append(time.monotonic())


async def large_prompts(router: rig.Router) -> None:
    rng = random.Random(4)
    bodies = {
        tokens: json.dumps({"model": rig.MODEL, "prompt": random_prompt(rng, tokens), "max_tokens": 1}).encode()
        for tokens in (250_000, 500_000, 1_000_000)
    }
    async with session(router.url) as client:
        streams: list[list[float]] = [[] for _ in range(WITNESSES)]
        tasks = [asyncio.create_task(witness(client, arrivals)) for arrivals in streams]
        await asyncio.sleep(3)

        def gaps(since: float) -> list[float]:
            return [late - early for each in streams for early, late in itertools.pairwise(each) if late > since]

        ordinary, idle_bytes = statistics.median(gaps(0)), router.memory_bytes()["front end"]
        print(f"no large prompt: median gap {ordinary * 1000:.0f} ms, longest {max(gaps(0)) * 1000:.0f} ms")
        for tokens, body in bodies.items():
            began, cpu_before, peak_bytes = time.monotonic(), sum(router.cpu_seconds().values()), 0
            headers = {"content-type": "application/json"}
            sending = asyncio.ensure_future(client.post("/v1/completions", data=body, headers=headers))
            while not sending.done():
                await asyncio.sleep(0.1)
                peak_bytes = max(peak_bytes, router.memory_bytes()["front end"])
            async with await sending as reply:
                reply.raise_for_status()
            await asyncio.sleep(1)
            cpu_seconds, longest = sum(router.cpu_seconds().values()) - cpu_before, max(gaps(began))
            print(
                f"{tokens} tokens ({reply.headers['x-kv-reason']}): {cpu_seconds:.2f} s of CPU with the streams, "
                f"{(peak_bytes - idle_bytes) / MIB:.0f} MiB over idle, "
                f"longest gap {longest * 1000:.0f} ms = {longest / ordinary:.1f} ordinary gaps"
            )
        for task in tasks:
            task.cancel()


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.overhead.capacity", description=__doc__).parse_args()
    raise_file_limit()
    with rig.engines("--token-rate", 1, "--max-num-seqs", 4096) as fleet, rig.router(rig.OURS, fleet) as router:
        uvloop.run(many_streams(router))
    # The streams come from an engine of their own, which the large prompt cannot stall.
    with (
        rig.engines("--zero-cost", "--max-model-len", 1_100_000, "--num-blocks", 140_000, count=1) as large,
        rig.engines("--token-rate", TOKENS_PER_SECOND, "--served-model-name", "witness", count=1) as witnesses,
        rig.router(rig.OURS, large + witnesses) as router,
    ):
        uvloop.run(large_prompts(router))


if __name__ == "__main__":
    main()
