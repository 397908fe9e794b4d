"""The units of work. Each workload warms the router, calls `begin`, and returns how many units followed."""

import asyncio
import io
import json
import random
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import aiohttp

from bench.overhead.rig import Router
from bench.overhead.traffic import post, random_prompt, session, source_code

STREAMS, STREAM_TOKENS, TOKENS_PER_SECOND = 200, 400, 40
CLIENTS, REQUESTS_EACH, PROMPT_TOKENS = 16, 100, 256
SMALL_CACHE_BLOCKS = 2000
FILLING_REQUESTS_EACH = 40
"""Their prompts are 1.3 times what four small caches hold, so that every rank is evicting afterwards."""
CHATS, HISTORY_BYTES, TURN_BYTES, TURNS = 8, 100_000, 2_000, 25
TOOLS, SYSTEM_BYTES, EARLIER_CALLS, RESULT_BYTES = 20, 12_000, 50, 1_000


class Workload(NamedTuple):
    """Traffic, and the flags of the engines that serve it."""

    run: Callable[[aiohttp.ClientSession, Callable[[], None]], Awaitable[int]]
    engine_flags: tuple[object, ...]
    has_tools: bool = False
    """The model's own template ignores tools, so such traffic is given another."""


async def tokens(client: aiohttp.ClientSession, begin: Callable[[], None]) -> int:
    rng = random.Random(1)
    prompts = [random_prompt(rng, 16) for _ in range(STREAMS)]
    await post(client, "/v1/completions", prompt="warm", max_tokens=2, stream=True)

    async def stream(number: int) -> None:
        await asyncio.sleep(number / STREAMS)
        await post(client, "/v1/completions", prompt=prompts[number], max_tokens=STREAM_TOKENS, stream=True)

    begin()
    await asyncio.gather(*map(stream, range(STREAMS)))
    return STREAMS * STREAM_TOKENS


async def requests(client: aiohttp.ClientSession, begin: Callable[[], None], warm_up: int = 5, **body: object) -> int:
    rng = random.Random(2)

    async def send(count: int) -> None:
        for _ in range(count):
            await post(client, "/v1/completions", prompt=random_prompt(rng, PROMPT_TOKENS), max_tokens=1, **body)

    await asyncio.gather(*(send(warm_up) for _ in range(CLIENTS)))
    begin()
    await asyncio.gather(*(send(REQUESTS_EACH) for _ in range(CLIENTS)))
    return CLIENTS * REQUESTS_EACH


async def turns(client: aiohttp.ClientSession, begin: Callable[[], None]) -> int:
    code, span = source_code(), HISTORY_BYTES + TURNS * TURN_BYTES
    chats: list[list[dict[str, str]]] = [[] for _ in range(CHATS)]

    async def say(chat: int, start: int, size: int) -> None:
        chats[chat].append({"role": "user", "content": code[chat * span + start : chat * span + start + size]})
        reply = await post(client, "/v1/chat/completions", messages=chats[chat], max_tokens=1)
        chats[chat].append({"role": "assistant", "content": json.loads(reply)["choices"][0]["message"]["content"]})

    async def follow_up(chat: int) -> None:
        for turn in range(TURNS):
            await say(chat, HISTORY_BYTES + turn * TURN_BYTES, TURN_BYTES)

    await asyncio.gather(*(say(chat, 0, HISTORY_BYTES) for chat in range(CHATS)))
    await asyncio.sleep(0.5)
    begin()
    await asyncio.gather(*map(follow_up, range(CHATS)))
    return CHATS * TURNS


async def agent_turns(client: aiohttp.ClientSession, begin: Callable[[], None]) -> int:
    text = io.StringIO(source_code()).read
    system, tools = text(SYSTEM_BYTES), []
    for number in range(TOOLS):
        properties = {name: {"type": "string", "description": text(80)} for name in ("path", "from", "to", "why")}
        parameters = {"type": "object", "properties": properties, "required": ["path"]}
        function = {"name": f"tool_{number}", "description": text(900), "parameters": parameters}
        tools.append({"type": "function", "function": function})

    def call_and_result(number: int) -> list[dict[str, object]]:
        function = {"name": "tool_1", "arguments": json.dumps({"path": f"src/file_{number}.py", "why": text(40)})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        return [
            {"role": "assistant", "content": f"Next → file {number}.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": text(RESULT_BYTES)},
        ]

    async def say(chat: list[dict[str, object]], turns: int, calls_each: int) -> None:
        for _ in range(turns):
            for _ in range(calls_each):
                chat += call_and_result(len(chat))
            await post(client, "/v1/chat/completions", messages=chat, tools=tools, max_tokens=1)

    chats: list[list[dict[str, object]]] = [
        [{"role": "system", "content": system}, {"role": "user", "content": text(500)}] for _ in range(CHATS)
    ]
    await asyncio.gather(*(say(chat, 1, EARLIER_CALLS) for chat in chats))
    await asyncio.sleep(0.5)
    begin()
    await asyncio.gather(*(say(chat, TURNS, 1) for chat in chats))
    return CHATS * TURNS


async def measure(router: Router, workload: Workload, keep_alive: bool = True) -> dict[str, float]:
    """Microseconds a unit, by role."""
    before: dict[str, float] = {}
    await asyncio.sleep(2)  # The peers report ready before they have checked every engine.
    async with session(router.url, keep_alive) as client:
        units = await workload.run(client, lambda: before.update(router.cpu_seconds()))
    await asyncio.sleep(0.1)  # The last events are still on their way.
    return {role: (seconds - before[role]) / units * 1e6 for role, seconds in router.cpu_seconds().items()}


WORKLOADS = {
    "token": Workload(tokens, ("--token-rate", TOKENS_PER_SECOND)),
    "request": Workload(requests, ("--zero-cost",)),
    "streamed-request": Workload(
        partial(requests, warm_up=FILLING_REQUESTS_EACH, stream=True),
        ("--zero-cost", "--num-blocks", SMALL_CACHE_BLOCKS),
    ),
    "turn": Workload(turns, ("--zero-cost",)),
    "agent-turn": Workload(agent_turns, ("--zero-cost",), has_tools=True),
}
