"""The official clients against two real ranks: our ids and predictions must be the engine's."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import anthropic
import httpx
import openai

from bench.real_vllm.engine import BLOCK_SIZE, MODEL, RealVllm
from bench.real_vllm.fleet import Engines, ledger_text, require, serve

CONVERSATIONS = 6
THINKING_SECONDS = 0.25
"""A reply's last token can complete a block, and that event would race with a follow-up sent in the same instant."""
QUESTIONS = ("Which shop comes first?", "What did it sell?", "Name another shop.", "Say goodbye.")


@dataclass(frozen=True)
class Turn:
    rank: str
    predicted_tokens: int
    reported_tokens: int
    prompt_tokens: int


def _turn(headers: Mapping[str, str], reported_tokens: int, prompt_tokens: int) -> Turn:
    return Turn(headers["x-kv-dp-rank"], int(headers["x-kv-predicted-cached-tokens"]), reported_tokens, prompt_tokens)


def _require_affinity(chat: list[Turn]) -> None:
    require(len({turn.rank for turn in chat}) == 1, f"a conversation changed rank: {chat}")
    require(all(turn.reported_tokens for turn in chat[1:]), f"a follow-up missed: {chat}")
    require(all(turn.predicted_tokens == turn.reported_tokens for turn in chat), f"a wrong prediction: {chat}")


def _converse(client: openai.OpenAI, seed: int) -> list[Turn]:
    messages: list[Any] = [{"role": "system", "content": ledger_text(20, seed)}]
    turns = []
    for question in QUESTIONS:
        time.sleep(THINKING_SECONDS)
        messages.append({"role": "user", "content": question})
        stream = client.chat.completions.create(
            model=MODEL,
            messages=messages,
            max_tokens=24,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        chunks = list(stream)
        text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        messages.append({"role": "assistant", "content": text})
        usage: Any = chunks[-1].usage
        turns.append(_turn(stream.response.headers, usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens))
    return turns


def check_chats(engines: Engines) -> str:
    """Streamed multi-turn chats return to their rank, and predicted cached tokens equal reported ones."""
    with (
        serve(engines.two_ranks) as serving,
        openai.OpenAI(base_url=f"{serving.url}/v1", api_key="none", max_retries=0) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        chats = list(pool.map(lambda seed: _converse(client, seed), range(CONVERSATIONS)))
    for chat in chats:
        _require_affinity(chat)
    require(len({chat[0].rank for chat in chats}) == 2, "one rank took every conversation")
    follow_ups = [turn for chat in chats for turn in chat[1:]]
    return (
        f"{len(follow_ups)} follow-ups in {len(chats)} chats on 2 ranks returned to their rank; predicted = reported"
        f" on every turn ({sum(turn.reported_tokens for turn in follow_ups)} of"
        f" {sum(turn.prompt_tokens for turn in follow_ups)} follow-up prompt tokens cached)"
    )


def _send_message(url: str, system: str, messages: list[Any]) -> Turn:
    with (
        anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client,
        client.messages.stream(model=MODEL, system=system, messages=messages, max_tokens=8) as stream,
    ):
        usage = stream.get_final_message().usage
    cached = usage.cache_read_input_tokens or 0
    return _turn(stream.response.headers, cached, usage.input_tokens + cached)


def _send_response(url: str, system: str, messages: list[Any]) -> Turn:
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        stream = client.responses.create(
            model=MODEL, instructions=system, input=messages, max_output_tokens=8, stream=True
        )
        last: Any = list(stream)[-1]
    usage = last.response.usage
    return _turn(stream.response.headers, usage.input_tokens_details.cached_tokens, usage.input_tokens)


def _check_api(engine: RealVllm, send: Callable[[str, str, list[Any]], Turn], seed: int) -> str:
    system = ledger_text(20, seed)
    history = [
        {"role": "user", "content": "Which shop comes first?"},
        {"role": "assistant", "content": "The café, I think."},
        {"role": "user", "content": "What did it sell?"},
    ]
    chat = {"model": MODEL, "messages": [{"role": "system", "content": system}, *history]}
    with serve(engine) as serving:
        turns = []
        for messages in (history[:1], history, history):
            time.sleep(THINKING_SECONDS)
            turns.append(send(serving.url, system, messages))
        ours = serving.explain(chat)["token_ids"]
    _require_affinity(turns)
    theirs = httpx.post(f"{engine.url}/tokenize", json=chat, timeout=60).json()["tokens"]
    require(ours == theirs, "our ids for the same chat differ from /tokenize")
    # /tokenize does not take this API's bodies. But the events hold the engine's ids, and all of them matched ours.
    last = turns[-1]
    require(last.prompt_tokens == len(theirs), f"{last} has {len(theirs)} tokens as a chat")
    require(last.prompt_tokens - last.predicted_tokens <= BLOCK_SIZE, f"a repeat did not match in full: {last}")
    return f"predicted = reported = {last.reported_tokens} of {last.prompt_tokens} tokens"


def check_clients(engines: Engines) -> str:
    """The `anthropic` client and /v1/responses work, with the engine's own ids and cached tokens."""
    messages = _check_api(engines.two_ranks, _send_message, 100)
    # This release cannot pin /v1/responses, so a prediction can be exact only with one rank.
    responses = _check_api(engines.one_rank, _send_response, 101)
    return f"/v1/messages on two ranks, {messages}; /v1/responses on one, {responses}; chat ids equal /tokenize"
