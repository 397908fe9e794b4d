"""Output tokens a second at 16 concurrent requests, prefill included, with no prefix hits.

The servers are measured over HTTP; `generate` is called in this process. The engines take turns.
"""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

from bench.real_engines.engines import RealVllm
from bench.real_engines.install import MODEL
from bench.worker.client import complete, connect, new_prompt, real_worker
from coordinator.demo.launch import free_ports, local_url

CONCURRENCY = 16
Jobs = list[tuple[list[int], int]]

WORKLOADS = {
    # The best case for a static batch: nothing is padded and nothing waits for the longest reply.
    "equal lengths": [(64, 48)] * CONCURRENCY,
    "mixed lengths": [(19 + 6 * index, 18 + 4 * (index * 7 % CONCURRENCY)) for index in range(CONCURRENCY)],
}
"""(prompt tokens, output tokens) of each request. Both add up to the same totals."""


def run(rounds: int, threads: int, with_vllm: bool) -> bool:
    rng = random.Random(0)
    with ExitStack() as stack:
        vllm = RealVllm(threads=threads, events=False, cache_tokens=16384) if with_vllm else None
        if vllm is not None:
            stack.callback(vllm.stop)
        port = free_ports()
        stack.enter_context(real_worker(port, threads))
        engines: dict[str, Callable[[Jobs], object]] = {
            "npu-worker": partial(_serve, local_url(port)),
            "generate": partial(_generate, _load(threads)),
        }
        if vllm is not None:
            engines["vLLM"] = partial(_serve, stack.enter_context(vllm).url)
        for engine in engines.values():
            engine([(new_prompt(rng, 8), 2) for _ in range(CONCURRENCY)])

        print(f"\nOutput tokens a second, {CONCURRENCY} concurrent, float32, {threads} thread(s), median of {rounds}")
        met = True
        for workload, lengths in WORKLOADS.items():
            rates: dict[str, list[float]] = {name: [] for name in engines}
            for _ in range(rounds):
                jobs = [(new_prompt(rng, prompt), output) for prompt, output in lengths]
                for name, engine in engines.items():
                    started = time.perf_counter()
                    engine(jobs)
                    rates[name].append(sum(output for _, output in jobs) / (time.perf_counter() - started))
            ours = median(rates["npu-worker"])
            for name, own in rates.items():
                ratio = "" if name == "npu-worker" else f"  npu-worker is {ours / median(own):.2f} times this"
                print(f"  {workload}  {name:<10} {median(own):6.1f} ({min(own):.1f} to {max(own):.1f}){ratio}")
            met &= ours >= median(rates["generate"])
    return met


def _serve(url: str, jobs: Jobs) -> None:
    async def together() -> None:
        async with connect(url) as client:
            replies = await asyncio.gather(*(complete(client, *job) for job in jobs))
        if [(reply.output_tokens, reply.cached_tokens) for reply in replies] != [(output, 0) for _, output in jobs]:
            raise RuntimeError(f"{url} did other work than was asked: {replies}")

    asyncio.run(together())


def _load(threads: int) -> Any:
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    torch.set_num_threads(threads)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").eval()


def _generate(model: Any, jobs: Jobs) -> None:
    import torch

    width, longest = max(len(prompt) for prompt, _ in jobs), max(output for _, output in jobs)
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in jobs])
    with torch.inference_mode():
        output = model.generate(
            ids, attention_mask=(ids != 0).long(), do_sample=False, max_new_tokens=longest, eos_token_id=None
        )
    if output.shape[1] != width + longest:
        raise RuntimeError("generate stopped early")
