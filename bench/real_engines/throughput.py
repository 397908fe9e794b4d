"""Holding requests in our queue must not starve a real engine's batch."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx

from bench.real_engines.client import new_text
from bench.real_engines.engines import RealEngine, RealVllm, read_metric
from bench.real_engines.fleet import Serving, Setup, require, serve
from bench.real_engines.install import MODEL

REQUESTS = 24
OUTPUT_TOKENS = 16
ROUNDS = 2
LEAST_RATIO = 0.95
MAX_RUNNING = 4
LONG_REPLY_TOKENS = (16, 32, 48, 64) * 4


def _burst(url: str, engine_url: str, sizes: Sequence[tuple[int, int]]) -> tuple[float, float]:
    """Sends new prompts with replies of these sizes, all at once. Returns their seconds and the engine's steps."""

    def send(size: tuple[int, int]) -> None:
        prompt = new_text(size[0])
        body = {"model": MODEL, "prompt": prompt, "max_tokens": size[1], "ignore_eos": True, "stream": True}
        reply = client.post(f"{url}/v1/completions", json=body)
        require(reply.text.endswith("data: [DONE]\n\n") and '"error"' not in reply.text, reply.text[-300:])

    steps = read_metric(engine_url, "vllm:iteration_tokens_total_count")
    with httpx.Client(timeout=600) as client, ThreadPoolExecutor(len(sizes)) as pool:
        started = time.monotonic()
        list(pool.map(send, sizes))
        seconds = time.monotonic() - started
    return seconds, read_metric(engine_url, "vllm:iteration_tokens_total_count") - steps


def check_throughput(setup: Setup) -> str:
    """Bursts finish as soon through us as when sent straight to the engine."""
    engine, sizes = setup.engines[0], [((24, 72, 192)[index % 3], OUTPUT_TOKENS) for index in range(REQUESTS)]
    with serve(engine) as serving:
        _burst(serving.url, engine.url, sizes)  # Warms the engine, and shows the scheduler its speed.
        return _compare(serving, engine, sizes, ROUNDS)


def check_full_rank(setup: Setup) -> str:
    """The engine's limit on running sequences is learnt, and holding requests for it costs no throughput."""
    sizes = [(8, tokens) for tokens in LONG_REPLY_TOKENS]
    with RealVllm(arguments=("--max-num-seqs", str(MAX_RUNNING))) as engine, serve(engine) as serving:
        _burst(serving.url, engine.url, sizes * 2)
        limit = serving.admin("GET", f"/instances/{engine.id}")["ranks"][0]["load"]["max_running"]
        require(limit == MAX_RUNNING, f"the limit was learnt as {limit}, and is {MAX_RUNNING}")
        return f"learnt the limit of {limit}; {_compare(serving, engine, sizes, 1)}"


def _compare(serving: Serving, engine: RealEngine, sizes: Sequence[tuple[int, int]], rounds: int) -> str:
    # In this order a drift in the machine's speed falls on both alike.
    order = [engine.url, serving.url, serving.url, engine.url] * rounds
    seconds, steps = dict.fromkeys(order, 0.0), dict.fromkeys(order, 0.0)
    for url in order:
        burst_seconds, burst_steps = _burst(url, engine.url, sizes)
        seconds[url] += burst_seconds
        steps[url] += burst_steps
    queued_seconds = serving.metric("kv_coordinator_queue_seconds_sum")
    (direct_seconds, our_seconds), (direct_steps, our_steps) = seconds.values(), steps.values()
    ratio = direct_seconds / our_seconds
    summary = (
        f"{ratio:.2f} times direct throughput on {2 * rounds} bursts of {len(sizes)} each way"
        f" ({our_seconds:.1f} s and {our_steps:.0f} engine steps; direct {direct_seconds:.1f} s and {direct_steps:.0f})"
        f"; requests spent {queued_seconds:.1f} s in our queue in all"
    )
    require(ratio >= LEAST_RATIO, summary)
    return summary
