"""A program that uses the installed library. It is copied out of the checkout, and prints what it saw as JSON.

python library_user.py ENGINE_URL MODEL PROMPT_FOR_RANK_0 PROMPT_FOR_RANK_1
"""

import asyncio
import json
import sys

import httpx

import coordinator
from coordinator import Router

EVENT_SECONDS = 1.0


async def main(url: str, model: str, *prompts: str) -> None:
    def chat(prompt: str, question: str) -> dict[str, object]:
        messages = [{"role": "system", "content": prompt}, {"role": "user", "content": question}]
        return {"model": model, "messages": messages, "max_tokens": 1}

    seen = []
    async with Router(engines=[url]) as router, httpx.AsyncClient(timeout=300) as http:
        # These go round the router, which can learn of them only from the engine's events.
        for rank, prompt in enumerate(prompts):
            pin = {"x-data-parallel-rank": str(rank)}
            (await http.post(f"{url}/v1/chat/completions", json=chat(prompt, "Hello."), headers=pin)).raise_for_status()
        await asyncio.sleep(EVENT_SECONDS)
        # Not an order that taking the ranks in turn would get right.
        for warm_rank, question in ((1, "Who sold most?"), (1, "Count the shops."), (0, "Name a shop.")):
            async with router.route(chat(prompts[warm_rank], question)) as placement:
                address = f"{placement.url}/v1/chat/completions"
                reply = await http.post(address, content=placement.body, headers=placement.headers)
            reported = reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]
            turn = {"warm_rank": warm_rank, "rank": placement.dp_rank, "reason": placement.reason}
            seen.append(turn | {"predicted": placement.cached_tokens, "reported": reported})
            await asyncio.sleep(EVENT_SECONDS)
    print(json.dumps({"imported_from": coordinator.__file__, "turns": seen}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
