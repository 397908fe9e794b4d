"""The official clients against two real ranks: our ids and predictions must be the engine's."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import anthropic
import httpx
import openai

from bench.real_engines.client import new_text
from bench.real_engines.engines import BLOCK_SIZE, MESSAGES, RESPONSES
from bench.real_engines.fleet import EVENT_SECONDS, Setup, require
from bench.real_engines.install import MODEL

CONVERSATIONS = 6
SYSTEM_TOKENS = 200
QUESTIONS = ("Which shop comes first?", "What did it sell?", "Name another shop.", "Say goodbye.")


@dataclass(frozen=True)
class Turn:
    """Where one request of a conversation went, and what was cached for it."""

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


def _converse(client: openai.OpenAI) -> list[Turn]:
    messages: list[Any] = [{"role": "system", "content": new_text(SYSTEM_TOKENS)}]
    turns = []
    for question in QUESTIONS:
        time.sleep(EVENT_SECONDS)
        messages.append({"role": "user", "content": question})
        stream = client.chat.completions.create(
            model=MODEL,
            messages=messages,
            max_tokens=12,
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


def check_chats(setup: Setup) -> str:
    """Streamed chats, three at a time, return to their rank, and predicted cached tokens equal reported ones."""
    with (
        openai.OpenAI(base_url=f"{setup.serving.url}/v1", api_key="none", max_retries=0) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        chats = list(pool.map(_converse, [client] * CONVERSATIONS))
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
        client.messages.stream(model=MODEL, system=system, messages=messages, max_tokens=4) as stream,
    ):
        usage = stream.get_final_message().usage
    cached = usage.cache_read_input_tokens or 0
    prompt = usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0)
    return _turn(stream.response.headers, cached, prompt)


def _send_response(url: str, system: str, messages: list[Any]) -> Turn:
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        stream = client.responses.create(
            model=MODEL, instructions=system, input=messages, max_output_tokens=4, stream=True
        )
        last: Any = list(stream)[-1]
    usage = last.response.usage
    return _turn(stream.response.headers, usage.input_tokens_details.cached_tokens, usage.input_tokens)


def _check_api(setup: Setup, send: Callable[[str, str, list[Any]], Turn]) -> str:
    system = new_text(SYSTEM_TOKENS)
    history = [
        {"role": "user", "content": "Which shop comes first?"},
        {"role": "assistant", "content": "The café, I think."},
        {"role": "user", "content": "What did it sell?"},
    ]
    chat = {"model": MODEL, "messages": [{"role": "system", "content": system}, *history]}
    turns = []
    for messages in (history[:1], history, history):
        time.sleep(EVENT_SECONDS)
        turns.append(send(setup.serving.url, system, messages))
    _require_affinity(turns)
    ours = setup.serving.admin("POST", "/explain?token_ids=true", chat)["token_ids"]
    theirs = httpx.post(f"{setup.engines[0].url}/tokenize", json=chat, timeout=60).json()["tokens"]
    require(ours == theirs, "our ids for the same chat differ from /tokenize")
    # /tokenize does not take this API's bodies. But the events hold the engine's ids, and all of them matched ours.
    last = turns[-1]
    require(last.prompt_tokens == len(theirs), f"{last} has {len(theirs)} tokens as a chat")
    require(last.prompt_tokens - last.predicted_tokens <= BLOCK_SIZE, f"a repeat did not match in full: {last}")
    return f"predicted = reported = {last.reported_tokens} of {last.prompt_tokens} tokens"


def check_clients(setup: Setup) -> str:
    """The `anthropic` client and the `openai` client's Responses work, with the engine's own ids and cached tokens."""
    senders = {MESSAGES: _send_message, RESPONSES: _send_response}
    results = [f"{route} {_check_api(setup, send)}" for route, send in senders.items() if route in setup.pinned_routes]
    return f"{'; '.join(results)}; chat ids equal /tokenize"
