"""Checks on a real model that holding requests in the queue does not starve the engine's batch.

The same cold prompts go through `predicted_latency`, which queues, and `load_balance`, which does not.
"""

import argparse
import asyncio
import random
import statistics
import time

import httpx

from coordinator.demo.launch import free_ports, local_url, start_coordinator, start_worker

CLIENTS = 24
WARM_UP_REQUESTS = 6
OUTPUT_TOKENS = 8


async def _load(url: str, model: str, prompts: list[list[int]], clients: int) -> tuple[float, float]:
    """Seconds for all prompts, and the mean seconds to a first token."""
    pending, waits = iter(prompts), []

    async def client(http: httpx.AsyncClient) -> None:
        for prompt in pending:
            body = {"model": model, "prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "stream": True}
            sent = time.perf_counter()
            async with http.stream("POST", f"{url}/v1/completions", json=body) as reply:
                arrivals = [time.perf_counter() async for _ in reply.raise_for_status().aiter_raw()]
            waits.append(arrivals[0] - sent)

    started = time.perf_counter()
    async with httpx.AsyncClient(timeout=600, trust_env=False) as http:
        await asyncio.gather(*(client(http) for _ in range(clients)))
    return time.perf_counter() - started, statistics.mean(waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=48)
    arguments = parser.parse_args()
    draw, engine = random.Random(0), free_ports()
    lengths = [int(2 ** draw.uniform(4, 8.5)) for _ in range(WARM_UP_REQUESTS + arguments.requests)]
    with start_worker(engine, "--model", arguments.model, "--block-size", 16):
        for policy in ("predicted_latency", "load_balance"):
            prompts = [draw.choices(range(100, 10_000), k=length) for length in lengths]
            port = free_ports()
            with start_coordinator(port, free_ports(), "--engine", local_url(engine), "--policy", policy):
                asyncio.run(_load(local_url(port), arguments.model, prompts[:WARM_UP_REQUESTS], 1))
                seconds, wait = asyncio.run(
                    _load(local_url(port), arguments.model, prompts[WARM_UP_REQUESTS:], CLIENTS)
                )
            rate = sum(lengths[WARM_UP_REQUESTS:]) / seconds
            print(f"{policy}: {rate:.0f} prompt tokens a second, mean first token {wait:.2f} s", flush=True)


if __name__ == "__main__":
    main()
