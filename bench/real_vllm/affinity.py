"""The official clients against two real ranks: our ids and predictions must be the engine's."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import anthropic
import httpx
import openai

from bench.real_vllm.engine import MODEL
from bench.real_vllm.fleet import Engines, ledger_text, require, serve

CONVERSATIONS = 6
QUESTIONS = ("Which shop comes first?", "What did it sell?", "Name another shop.", "Say goodbye.")


@dataclass(frozen=True)
class Turn:
    rank: str
    predicted_tokens: int
    reported_tokens: int
    prompt_tokens: int


def _converse(client: openai.OpenAI, seed: int) -> list[Turn]:
    messages: list[Any] = [{"role": "system", "content": ledger_text(20, seed)}]
    turns = []
    for question in QUESTIONS:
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
        headers = stream.response.headers
        predicted = int(headers["x-kv-predicted-cached-tokens"])
        cached = usage.prompt_tokens_details.cached_tokens
        turns.append(Turn(headers["x-kv-dp-rank"], predicted, cached, usage.prompt_tokens))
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
        require(len({turn.rank for turn in chat}) == 1, f"a conversation changed rank: {chat}")
        require(all(turn.reported_tokens for turn in chat[1:]), f"a follow-up missed: {chat}")
        require(all(turn.predicted_tokens == turn.reported_tokens for turn in chat), f"a wrong prediction: {chat}")
    require(len({chat[0].rank for chat in chats}) == 2, "one rank took every conversation")
    follow_ups = [turn for chat in chats for turn in chat[1:]]
    return (
        f"{len(follow_ups)} follow-ups in {len(chats)} chats on 2 ranks returned to their rank; predicted = reported"
        f" on every turn ({sum(turn.reported_tokens for turn in follow_ups)} of"
        f" {sum(turn.prompt_tokens for turn in follow_ups)} follow-up prompt tokens cached)"
    )


def check_clients(engines: Engines) -> str:
    """The `anthropic` client and /v1/responses work, with the engine's own ids and cached tokens."""
    engine = engines.two_ranks
    history: list[Any] = [
        {"role": "user", "content": "Which shop comes first?"},
        {"role": "assistant", "content": "The café, I think."},
        {"role": "user", "content": "What did it sell?"},
    ]
    with (
        serve(engine) as serving,
        anthropic.Anthropic(base_url=serving.url, api_key="none", max_retries=0) as messages_client,
        openai.OpenAI(base_url=f"{serving.url}/v1", api_key="none", max_retries=0) as client,
    ):

        def message(system: str, messages: list[Any]) -> tuple[Any, int, int]:
            with messages_client.messages.stream(model=MODEL, system=system, messages=messages, max_tokens=8) as stream:
                usage = stream.get_final_message().usage
                cached = usage.cache_read_input_tokens or 0
                return stream.response.headers, cached, usage.input_tokens + cached

        def response(system: str, messages: list[Any]) -> tuple[Any, int, int]:
            stream = client.responses.create(
                model=MODEL, instructions=system, input=messages, max_output_tokens=8, stream=True
            )
            last: Any = list(stream)[-1]
            usage = last.response.usage
            return stream.response.headers, usage.input_tokens_details.cached_tokens, usage.input_tokens

        results = []
        for seed, send in enumerate((message, response), 100):
            system = ledger_text(20, seed)
            first, _, _ = send(system, history[:1])
            second, cached, prompt_tokens = send(system, history)
            name, predicted = send.__name__, int(second["x-kv-predicted-cached-tokens"])
            require(first["x-kv-dp-rank"] == second["x-kv-dp-rank"], f"{name}: the follow-up changed rank")
            require(predicted == cached > 0, f"{name}: predicted {predicted}, reported {cached}")

            chat = {"model": MODEL, "messages": [{"role": "system", "content": system}, *history]}
            theirs = httpx.post(f"{engine.url}/tokenize", json=chat, timeout=60).json()["tokens"]
            require(serving.explain(chat)["token_ids"] == theirs, "our chat ids differ from /tokenize")
            require(prompt_tokens == len(theirs), f"{name}: {prompt_tokens} prompt tokens, {len(theirs)} as a chat")
            # The blocks that the engine has just announced hold its ids: a full match shows that ours are the same.
            third, cached, _ = send(system, history)
            predicted = int(third["x-kv-predicted-cached-tokens"])
            require(
                predicted == cached == (prompt_tokens - 1) // 32 * 32, f"{name}: {predicted} and {cached} on a repeat"
            )
            results.append(f"{name}s: predicted = reported = {cached} of {prompt_tokens}")
    return "; ".join(results) + "; our chat ids equal /tokenize"
