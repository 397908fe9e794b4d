"""Long prompts sent in slices: the same text and the same work, and short prompts that need not wait for them."""

import statistics
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from bench.real_engines.client import Json, new_text, request_body, send, streamed
from bench.real_engines.engines import CHAT, RealEngine
from bench.real_engines.fleet import Serving, Setup, require, serve

LONG_TOKENS = 3800
"""Nearly the context. A slice is sized by the engine's fixed time for a request, which is large on a CPU."""
SHORT_PROMPTS, SHORT_TOKENS = 5, 24
OUTPUT_TOKENS = 6
WARM_UP_TOKENS = (24, 48, 384, 24, 96, 192, 24, 48, 384, 96)
MOST_TOKENS_RATIO = 1.02
LEAST_THROUGHPUT_RATIO = 0.95
LEAST_SHORT_SPEEDUP = 2.0
NO_SLICES = "nothing was sliced, as happens on a busy core, where each request costs the engine too much"


@dataclass(frozen=True)
class Workload:
    """A long prompt, and short ones that follow at even gaps while it is computed."""

    long: Json
    short: list[Json]
    gap_seconds: float


@dataclass(frozen=True)
class Run:
    """What one workload gave and cost."""

    texts: list[str]
    seconds: float
    short_seconds: float
    """The mean time to a short prompt's one token."""
    computed_tokens: int
    slices: int


def _chat(tokens: int, max_tokens: int = 1) -> Json:
    return streamed(CHAT, request_body(CHAT, new_text(tokens), "What did the last shop sell?", max_tokens))


def _warm_up(serving: Serving) -> float:
    """Shows the scheduler the engine's speed, as it slices nothing before. Returns the seconds for a prompt token."""
    seconds_per_token = []
    for tokens in WARM_UP_TOKENS:
        started = time.monotonic()
        reply = send(serving.url, CHAT, _chat(tokens))
        require(reply.succeeded, f"a request failed: {reply}")
        seconds_per_token.append((time.monotonic() - started) / reply.prompt_tokens)
    return min(seconds_per_token)


def _workload(seconds_per_token: float) -> Workload:
    long = _chat(LONG_TOKENS, OUTPUT_TOKENS)
    gap_seconds = LONG_TOKENS * seconds_per_token / (SHORT_PROMPTS + 1)
    return Workload(long, [_chat(SHORT_TOKENS) for _ in range(SHORT_PROMPTS)], gap_seconds)


def _run(url: str, engine: RealEngine, workload: Workload) -> Run:
    salt = {"cache_salt": uuid.uuid4().hex}  # So that the same prompts are cold in every run.

    def ask(body: Json, delay_seconds: float) -> tuple[str, float]:
        time.sleep(delay_seconds)
        sent = time.monotonic()
        reply = send(url, CHAT, body | salt)
        require(reply.succeeded, f"a request failed: {reply}")
        return reply.text, time.monotonic() - sent

    bodies = [workload.long, *workload.short]
    delays = [0.0] + [(index + 0.5) * workload.gap_seconds for index in range(SHORT_PROMPTS)]
    tokens, requests, started = engine.computed_tokens(), engine.finished_requests(), time.monotonic()
    with ThreadPoolExecutor(len(bodies)) as pool:
        texts, latencies = zip(*pool.map(ask, bodies, delays), strict=True)
    return Run(
        texts=list(texts),
        seconds=time.monotonic() - started,
        short_seconds=statistics.mean(latencies[1:]),
        computed_tokens=engine.computed_tokens() - tokens,
        slices=engine.finished_requests() - requests - len(bodies),
    )


def _total(runs: list[Run]) -> Run:
    return Run(
        texts=[text for run in runs for text in run.texts],
        seconds=sum(run.seconds for run in runs),
        short_seconds=statistics.mean(run.short_seconds for run in runs),
        computed_tokens=sum(run.computed_tokens for run in runs),
        slices=sum(run.slices for run in runs),
    )


def check_slices(setup: Setup) -> str:
    """With slices: the same text, at most 2% more work, 0.95 times the throughput, short prompts twice as fast."""
    [engine] = setup.engines
    with (
        serve(engine, scheduler={"slice_prefill": False}) as off,
        serve(engine, scheduler={"slice_prefill": True}) as on,
    ):
        seconds_per_token = min(_warm_up(off), _warm_up(on))
        first, second = (_workload(seconds_per_token) for _ in range(2))
        # In this order a drift in the machine's speed falls on both alike.
        order = ((off, first), (on, first), (on, second), (off, second))
        runs = [_run(serving.url, engine, workload) for serving, workload in order]
    whole, sliced = _total([runs[0], runs[3]]), _total([runs[1], runs[2]])
    tokens_ratio = sliced.computed_tokens / whole.computed_tokens
    throughput_ratio = whole.seconds / sliced.seconds
    short_speedup = whole.short_seconds / sliced.short_seconds
    summary = (
        f"two long prompts took {sliced.slices} slices;"
        f" {tokens_ratio:.3f} times the tokens computed ({sliced.computed_tokens} and {whole.computed_tokens});"
        f" {throughput_ratio:.2f} times the throughput ({sliced.seconds:.1f} s and {whole.seconds:.1f} s);"
        f" short prompts {short_speedup:.1f} times as fast"
        f" ({sliced.short_seconds:.2f} s and {whole.short_seconds:.2f} s)"
    )
    require(whole.slices == 0, f"{whole.slices} slices were sent with slices off")
    require(sliced.slices > 0, f"{NO_SLICES}: {summary}")
    require(sliced.texts == whole.texts, f"the texts differ:\n{sliced.texts}\n{whole.texts}\n{summary}")
    require(tokens_ratio <= MOST_TOKENS_RATIO, f"too many tokens: {summary}")
    require(throughput_ratio >= LEAST_THROUGHPUT_RATIO, f"the same text, but too slow: {summary}")
    require(short_speedup >= LEAST_SHORT_SPEEDUP, f"the same text, but short prompts wait: {summary}")
    return f"the same text; {summary}"


def check_sliced_handoff(setup: Setup) -> str:
    """A long prompt whose start was prefilled in slices gives one engine's text on a pair, for the same work."""
    prefill, reference = setup.engines[0], setup.family.one_rank
    with serve(*setup.engines) as serving:
        workload = _workload(_warm_up(serving))
        sliced = _run(serving.url, prefill, workload)
    whole = _run(reference.url, reference, workload)
    require(sliced.texts == whole.texts, f"the texts differ:\n{sliced.texts}\n{whole.texts}")
    require(sliced.slices > 0, f"{NO_SLICES}: {sliced}")
    require(sliced.computed_tokens <= MOST_TOKENS_RATIO * whole.computed_tokens, f"too many tokens: {sliced}, {whole}")
    return (
        f"one engine's text after {sliced.slices} slices; {sliced.computed_tokens} tokens for {whole.computed_tokens}"
    )
