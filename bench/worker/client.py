"""What the parts share: a worker on the real model, prompts that no cache has seen, and a timed request."""

import random
import time
from typing import NamedTuple

import httpx

from bench.real_engines.install import MODEL
from coordinator.demo.launch import Server, start_worker

_ORDINARY_TOKENS = range(1000, 40_000)


class Completion(NamedTuple):
    seconds: float
    output_tokens: int
    cached_tokens: int


def real_worker(port: int, threads: int) -> Server:
    flags = ("--model", MODEL, "--device", "cpu", "--dtype", "float32", "--threads", threads)
    return start_worker(port, *flags, timeout_seconds=600)


def new_prompt(rng: random.Random, tokens: int) -> list[int]:
    return rng.choices(_ORDINARY_TOKENS, k=tokens)


def connect(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, timeout=600, trust_env=False)


async def complete(client: httpx.AsyncClient, prompt: list[int], max_tokens: int) -> Completion:
    body = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    started = time.perf_counter()
    usage = (await client.post("/v1/completions", json=body)).raise_for_status().json()["usage"]
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Completion(time.perf_counter() - started, usage["completion_tokens"], cached_tokens)
