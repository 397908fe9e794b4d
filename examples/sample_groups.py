"""Samples a group of completions for each prompt from a fleet, as an RL rollout does.

    python examples/sample_groups.py http://engine-0:8000 http://engine-1:8000 < prompts.txt

It reads one prompt a line, and writes one line of JSON for each. A group's samples share their prompt, so the router
sends them to a rank that computes it once, while the groups spread over the fleet.
"""

import asyncio
import json
import sys

import httpx

from coordinator import Router

GROUP_SIZE = 4
OPEN_GROUPS = 16


async def sample(router: Router, http: httpx.AsyncClient, prompt: str) -> dict[str, object]:
    async with router.route({"prompt": prompt, "max_tokens": 16, "temperature": 1.0}) as placement:
        try:
            reply = await http.post(placement.url + placement.path, content=placement.body, headers=placement.headers)
        except httpx.TransportError:
            placement.failed()
            raise
        completion = reply.raise_for_status().json()
        placement.usage(completion)
    return {
        "text": completion["choices"][0]["text"],
        "rank": f"{placement.instance}/{placement.dp_rank}",
        "cached_tokens": placement.cached_tokens,
    }


async def main(engines: list[str], prompts: list[str]) -> None:
    room = asyncio.Semaphore(OPEN_GROUPS)
    async with Router(engines) as router, httpx.AsyncClient(timeout=600, trust_env=False) as http:

        async def group(number: int, prompt: str) -> None:
            async with room:
                samples = await asyncio.gather(*(sample(router, http, prompt) for _ in range(GROUP_SIZE)))
            print(json.dumps({"prompt": number, "samples": samples}))

        await asyncio.gather(*(group(number, prompt) for number, prompt in enumerate(prompts)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:], [line.strip() for line in sys.stdin if line.strip()]))
