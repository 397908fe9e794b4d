"""A real engine dies in the middle of a reply."""

from typing import Any

import openai

from bench.real_vllm.engine import MODEL
from bench.real_vllm.fleet import Engines, read_metric, require, serve

OUTPUT_TOKENS = 120
KILL_AFTER_CHUNKS = 20


def check_failover(engines: Engines) -> str:
    """A stream survives `kill -9` of its vLLM, with the text of an undisturbed run."""
    both = engines.two_ranks, engines.one_rank
    request: dict[str, Any] = {
        "model": MODEL,
        "messages": [{"role": "user", "content": "Write a long story about a lighthouse keeper."}],
        "max_tokens": OUTPUT_TOKENS,
        "temperature": 0,
    }
    with serve(*both) as serving, openai.OpenAI(base_url=f"{serving.url}/v1", api_key="none", max_retries=0) as client:
        undisturbed = client.chat.completions.create(**request)
        stream = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        chunks = [next(stream) for _ in range(KILL_AFTER_CHUNKS)]
        next(engine for engine in both if engine.id == stream.response.headers["x-kv-instance"]).kill()
        chunks += stream
        continued = read_metric(serving.admin_url, "kv_coordinator_continued_streams_total")
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    expected, usage = undisturbed.choices[0].message.content, chunks[-1].usage
    require(continued == 1, "the stream was over before the engine died")
    require(text == expected, f"the text differs:\n{text!r}\n{expected!r}")
    require(len({chunk.id for chunk in chunks}) == 1, "the id changed")
    counts = (usage.prompt_tokens, usage.completion_tokens)
    require(counts == (undisturbed.usage.prompt_tokens, undisturbed.usage.completion_tokens), f"wrong usage: {usage}")
    return f"killed after {KILL_AFTER_CHUNKS} chunks; one id, and the text and usage {counts} of an undisturbed run"
