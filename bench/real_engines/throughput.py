"""Holding requests in our queue must not starve a real engine's batch."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from bench.real_engines.client import new_text
from bench.real_engines.engines import read_metric
from bench.real_engines.fleet import Setup, require, serve
from bench.real_engines.install import MODEL

REQUESTS = 24
OUTPUT_TOKENS = 16
ROUNDS = 2
LEAST_RATIO = 0.95


def _burst(url: str, engine_url: str) -> tuple[float, float]:
    """Sends new prompts all at once. Returns the seconds and the engine's steps that they took."""

    def send(index: int) -> None:
        prompt = new_text((24, 72, 192)[index % 3])
        body = {"model": MODEL, "prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "stream": True}
        reply = client.post(f"{url}/v1/completions", json=body)
        require(reply.text.endswith("data: [DONE]\n\n") and '"error"' not in reply.text, reply.text[-300:])

    steps = read_metric(engine_url, "vllm:iteration_tokens_total_count")
    with httpx.Client(timeout=600) as client, ThreadPoolExecutor(REQUESTS) as pool:
        started = time.monotonic()
        list(pool.map(send, range(REQUESTS)))
        seconds = time.monotonic() - started
    return seconds, read_metric(engine_url, "vllm:iteration_tokens_total_count") - steps


def check_throughput(setup: Setup) -> str:
    """Bursts finish as soon through us as when sent straight to the engine."""
    engine = setup.engines[0]
    with serve(engine) as serving:
        _burst(serving.url, engine.url)  # Warms the engine, and shows the scheduler its speed.
        # In this order a drift in the machine's speed falls on both alike.
        order = [engine.url, serving.url, serving.url, engine.url] * ROUNDS
        seconds, steps = dict.fromkeys(order, 0.0), dict.fromkeys(order, 0.0)
        for url in order:
            burst_seconds, burst_steps = _burst(url, engine.url)
            seconds[url] += burst_seconds
            steps[url] += burst_steps
        queued_seconds = serving.metric("kv_coordinator_queue_seconds_sum")
    (direct_seconds, our_seconds), (direct_steps, our_steps) = seconds.values(), steps.values()
    ratio = direct_seconds / our_seconds
    summary = (
        f"{ratio:.2f} times direct throughput on {2 * ROUNDS} bursts of {REQUESTS} each way"
        f" ({our_seconds:.1f} s and {our_steps:.0f} engine steps; direct {direct_seconds:.1f} s and {direct_steps:.0f})"
        f"; requests spent {queued_seconds:.1f} s in our queue in all"
    )
    require(ratio >= LEAST_RATIO, summary)
    return summary
