"""Time to first token with a 2,000-token prefix, cold and then warm, each with a new 16-token question.

Each request is for one token.
"""

import asyncio
import random
from statistics import median

from bench.worker.client import Completion, complete, connect, new_prompt, real_worker
from coordinator.demo.launch import free_ports, local_url

PREFIX_TOKENS = 2000
QUESTION_TOKENS = 16
TARGET_RATIO = 0.15


def run(rounds: int, threads: int) -> bool:
    port = free_ports()
    with real_worker(port, threads):
        replies = asyncio.run(_ask(local_url(port), rounds))
    cold, warm = (median(reply.seconds for reply in replies[start::2]) for start in (0, 1))
    print(f"\nTime to first token, {PREFIX_TOKENS}-token prefix, {threads} thread(s), median of {rounds}")
    print(f"  cold {cold:.3f} s ({replies[0].cached_tokens} tokens cached)")
    print(f"  warm {warm:.3f} s ({replies[1].cached_tokens} tokens cached): {warm / cold:.3f} times cold")
    return warm / cold <= TARGET_RATIO


async def _ask(url: str, rounds: int) -> list[Completion]:
    rng = random.Random(1)
    async with connect(url) as client:
        await complete(client, new_prompt(rng, 64), 1)
        prefixes = [new_prompt(rng, PREFIX_TOKENS) for _ in range(rounds)]
        return [
            await complete(client, prefix + new_prompt(rng, QUESTION_TOKENS), 1)
            for prefix in prefixes
            for _ in ("cold", "warm")
        ]
