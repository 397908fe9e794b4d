"""Seeded requests, and the verdict on each reply."""

import json
import random
from collections import Counter
from typing import Any, Literal

import aiohttp

from bench.chaos.fleet import MODEL
from bench.chaos.usage import ASKING, LEAVING, SILENT, UsageBook, key_of
from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.npu_worker.backends.script import Script

PREFIXES = 60
ABANDONED_SHARE = 0.03


class Traffic:
    """`counts` holds right, wrong and lost replies; and the extra requests whose clients left on purpose."""

    def __init__(self, session: aiohttp.ClientSession, url: str, tokenizer: str, seed: int) -> None:
        self._session = session
        self._url = url
        self._seed = seed
        self._renderer = ChatRenderer.load(tokenizer)
        self._script = Script(self._renderer.tokenizer)
        draw = random.Random(seed)
        self._prefixes = [self._words(draw, draw.randint(50, 400)) for _ in range(PREFIXES)]
        self.counts: Counter[str] = Counter()
        self.failures: list[str] = []
        self.usage = UsageBook()

    def _words(self, draw: random.Random, count: int) -> str:
        return self._renderer.decode(draw.choices(self._script.words, k=count))

    async def send(self, number: int) -> None:
        draw = random.Random(f"{self._seed}/{number}")
        text = draw.choice(self._prefixes) + self._words(draw, draw.randint(5, 40))
        body: dict[str, Any] = {"model": MODEL, "max_tokens": draw.randint(1, 40)}
        route: Literal["chat", "completions"] = "chat" if draw.random() < 0.5 else "completions"
        body |= {"messages": [{"role": "user", "content": text}]} if route == "chat" else {"prompt": text}
        team = ASKING
        if (form := draw.random()) < 0.5:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        elif form < 0.75:
            body, team = body | {"stream": True}, SILENT
        url = f"{self._url}/v1/{'chat/' * (route == 'chat')}completions"
        try:
            if draw.random() < ABANDONED_SHARE:
                long = body | {"stream": True, "max_tokens": 2000}
                (await self._session.post(url, json=long, headers=key_of(LEAVING))).close()
                self.counts["abandoned"] += 1
            async with self._session.post(url, json=body, headers=key_of(team)) as reply:
                raw = await reply.text()
            verdict = (
                self._judge(team, self._renderer.encode(route, body)[0], body, raw) if reply.status == 200 else "lost"
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            verdict, raw = "lost", repr(error)
        self.counts[verdict] += 1
        if verdict != "right":
            self.failures.append(f"request {number} {verdict}: {raw[-400:]}")

    def _judge(self, team: str, prompt_ids: list[int], body: dict[str, Any], raw: str) -> str:
        payloads = [raw]
        if body.get("stream"):
            payloads = [line.removeprefix("data: ") for line in raw.split("\n") if line.startswith("data: ")]
            if not payloads or payloads.pop() != "[DONE]":
                return "lost"
        documents = [json.loads(payload) for payload in payloads]
        if not documents or any("error" in document for document in documents):
            return "lost"
        choices = [choice for document in documents for choice in document["choices"]]
        text = "".join(
            c.get("text") or (c.get("delta") or c.get("message") or {}).get("content") or "" for c in choices
        )
        usage = documents[-1].get("usage") or {}
        self.usage.add(team, len(prompt_ids), body["max_tokens"], usage)
        counts = (len(prompt_ids), body["max_tokens"]) if team == ASKING else (None, None)
        right = (
            text == self._renderer.decode(self._script.continuation(prompt_ids, body["max_tokens"]))
            and (usage.get("prompt_tokens"), usage.get("completion_tokens")) == counts
            and [choice["finish_reason"] for choice in choices if choice.get("finish_reason")] == ["length"]
            and len({document["id"] for document in documents}) == 1
        )
        return "right" if right else "wrong"
