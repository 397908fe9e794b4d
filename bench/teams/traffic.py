"""Teams of clients in closed loops, and what each of their requests got."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import aiohttp

from bench.teams.fleet import MAX_RUNNING, STEP_SECONDS, prefill_seconds
from bench.ttft.scaled import MODEL, VOCABULARY

Requests = Callable[[random.Random], Iterator[tuple[list[int], int]]]
"""One client's prompts, each with the length of its reply."""


class Team(NamedTuple):
    """Clients that each send their next request after the last reply and a pause."""

    name: str
    clients: int
    requests: Requests
    mean_pause_seconds: float = 0.0


class Reply(NamedTuple):
    """A request that was served in full."""

    team: str
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int

    @property
    def work_seconds(self) -> float:
        """By the workers' own costs: the uncached prefill, and for each output token its part of a full step."""
        decoding = (self.output_tokens - 1) * STEP_SECONDS / MAX_RUNNING
        return prefill_seconds(self.prompt_tokens - self.cached_tokens) + decoding


def unseen(prompt_tokens: int, least_output: int, most_output: int) -> Requests:
    def requests(draw: random.Random) -> Iterator[tuple[list[int], int]]:
        while True:
            yield _ids(draw, prompt_tokens), draw.randint(least_output, most_output)

    return requests


def conversations(draw: random.Random) -> Iterator[tuple[list[int], int]]:
    """Of 3 to 9 turns, each of which repeats the one before and adds to it."""
    while True:
        history = _ids(draw, 64)
        for _ in range(draw.randint(3, 9)):
            history = history + _ids(draw, draw.randint(64, 192))
            yield history, 4


async def play(url: str, teams: Sequence[Team], seed: str, warm_up_seconds: float, seconds: float) -> list[Reply]:
    """The replies that ended in the `seconds` after the warm-up."""
    replies: list[Reply] = []

    async def client(session: aiohttp.ClientSession, team: Team, number: int) -> None:
        draw = random.Random(f"{seed} {team.name} {number}")
        for prompt, output_tokens in team.requests(draw):
            await asyncio.sleep(draw.uniform(0, 2 * team.mean_pause_seconds))
            replies.append(await _send(session, team.name, prompt, output_tokens))

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector) as session, asyncio.TaskGroup() as group:
        tasks = [group.create_task(client(session, team, each)) for team in teams for each in range(team.clients)]
        await asyncio.sleep(warm_up_seconds)
        replies.clear()
        await asyncio.sleep(seconds)
        for task in tasks:
            task.cancel()
    return replies


async def _send(session: aiohttp.ClientSession, team: str, prompt: list[int], output_tokens: int) -> Reply:
    body = {"model": MODEL, "prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    sent, first_token_seconds, text = time.perf_counter(), 0.0, bytearray()
    async with session.post("/v1/completions", json=body, headers={"x-api-key": team}, raise_for_status=True) as reply:
        async for chunk in reply.content.iter_any():
            text += chunk
            if not first_token_seconds and b'"text"' in text:
                first_token_seconds = time.perf_counter() - sent
    usage = json.loads(text.split(b"data: ")[-2])["usage"]
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Reply(team, first_token_seconds, usage["prompt_tokens"], cached_tokens, usage["completion_tokens"])


def _ids(draw: random.Random, count: int) -> list[int]:
    return draw.choices(range(1, len(VOCABULARY)), k=count)
