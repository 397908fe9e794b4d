"""What the parts share: a worker on the real model, prompts that no cache has seen, and a streamed request."""

import json
import random
import time
from typing import NamedTuple

import httpx

from bench.real_vllm.engine import MODEL
from coordinator.launch import Server, start_worker

_ORDINARY_TOKENS = range(1000, 40_000)


class Streamed(NamedTuple):
    first_token_seconds: float
    output_tokens: int
    cached_tokens: int


def real_worker(port: int, threads: int) -> Server:
    flags = ("--model", MODEL, "--device", "cpu", "--dtype", "float32", "--threads", threads)
    return start_worker(port, *flags, timeout_seconds=600)


def new_prompt(rng: random.Random, tokens: int) -> list[int]:
    return rng.choices(_ORDINARY_TOKENS, k=tokens)


def connect(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, timeout=600, trust_env=False)


async def complete(client: httpx.AsyncClient, prompt: list[int], max_tokens: int) -> Streamed:
    body = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started, first_token_seconds, last = time.perf_counter(), 0.0, ""
    async with client.stream("POST", "/v1/completions", json=body) as reply:
        reply.raise_for_status()
        async for line in reply.aiter_lines():
            if line.startswith("data: {"):
                first_token_seconds = first_token_seconds or time.perf_counter() - started
                last = line
    usage = json.loads(last.removeprefix("data: "))["usage"]
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Streamed(first_token_seconds, usage["completion_tokens"], cached_tokens)
