"""Sample traffic: users who each paste a document and then ask about it, turn by turn."""

import json
import random
import time
from collections.abc import Callable
from typing import NamedTuple

import httpx

_SERVICES = ("billing", "search", "checkout", "gateway", "mailer", "storage", "scheduler", "inventory")
_EVENTS = (
    "restarted after a failed health check",
    "answered slowly for two minutes",
    "was rolled back to the previous build",
    "lost its connection to the database",
    "ran out of disk space",
    "recovered without any action",
)
_QUESTIONS = (
    "Summarise this log in one sentence.",
    "Which service failed first?",
    "What would you check next?",
    "Was anything rolled back?",
    "Write a title for the incident report.",
)
ANSWER_TOKENS = 8


class Turn(NamedTuple):
    """What was measured of one request in a demo conversation."""

    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int


def incident_log(rng: random.Random, lines: int) -> str:
    return "\n".join(
        f"{line // 60:02d}:{line % 60:02d} The {rng.choice(_SERVICES)} service {rng.choice(_EVENTS)}."
        for line in range(lines)
    )


def converse(url: str, model: str, users: int, log_lines: int, on_turn: Callable[[], None]) -> list[Turn]:
    """The same conversations in the same order on every call."""
    rng = random.Random(0)
    chats = [[{"role": "system", "content": incident_log(rng, log_lines)}] for _ in range(users)]
    turns = []
    with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
        for question in _QUESTIONS:
            for messages in rng.sample(chats, users):
                messages.append({"role": "user", "content": question})
                answer, turn = _ask(client, model, messages)
                messages.append({"role": "assistant", "content": answer})
                turns.append(turn)
                on_turn()
    return turns


def turn_count(users: int) -> int:
    return users * len(_QUESTIONS)


def _ask(client: httpx.Client, model: str, messages: list[dict[str, str]]) -> tuple[str, Turn]:
    body = {"model": model, "messages": messages, "max_tokens": ANSWER_TOKENS, "temperature": 0, "stream": True}
    body["stream_options"] = {"include_usage": True}
    started, chunks, first_token_seconds = time.monotonic(), [], 0.0
    with client.stream("POST", "/v1/chat/completions", json=body) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                first_token_seconds = first_token_seconds or time.monotonic() - started
                chunks.append(json.loads(line.removeprefix("data: ")))
    if "error" in chunks[-1]:
        raise RuntimeError(chunks[-1]["error"]["message"])
    answer = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    usage = chunks[-1]["usage"]
    return answer, Turn(first_token_seconds, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])
