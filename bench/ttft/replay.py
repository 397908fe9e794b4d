"""Sends a workload to a router, in an open loop or as agents in a closed one. Times are trace seconds."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from bench.ttft import scaled
from bench.ttft.client import Client
from coordinator.simulate.agents import Agents, ClosedLoop
from coordinator.simulate.summary import Answer, Summary, summarise
from coordinator.simulate.trace import TraceRequest

OVERLOADED_SECONDS = 60.0
"""An open loop is cut off once its mean, with waiting requests counted by their age, passes this."""
STUCK_SECONDS = 900.0
RETRY_SECONDS = 10.0


class EngineTotals(NamedTuple):
    """The fleet's counters, which include whatever a router sends of its own accord."""

    computed_tokens: float
    requests: float


class Replay:
    """One run's clock, requests and figures."""

    def __init__(
        self,
        client: Client,
        speed: float,
        body_of: Callable[[TraceRequest], bytes],
        read_totals: Callable[[], EngineTotals],
    ) -> None:
        self._client = client
        self._speed = speed
        self._body_of = body_of
        self._read_totals = read_totals
        self._start = 0.0
        self._answers: list[Answer] = []
        self._waiting: dict[int, float] = {}
        self.overloaded = False
        self.refusals = 0
        self.sent = 0
        self.engine_requests_each = 0.0
        self.send_lags_seconds: list[float] = []
        """How late each request left, by the real clock."""

    async def open_loop(self, requests: Sequence[TraceRequest]) -> Summary:
        """Sends each request at its time, whatever has become of the earlier ones."""
        before = await asyncio.to_thread(self._read_totals)
        self._start = time.perf_counter()
        sending = asyncio.create_task(self._send_all(requests))
        while not (self.overloaded or sending.done()):
            await asyncio.wait([sending], timeout=0.5)
            self.overloaded = self._is_overloaded()
        await self._stop(sending)
        return await self._with_totals(summarise(self._answers, self.sent), before)

    async def closed_loop(self, requests: Sequence[TraceRequest], loop: ClosedLoop) -> Summary:
        agents = Agents(requests, loop)
        self._start = time.perf_counter()
        playing = asyncio.create_task(self._play_all(agents))
        await asyncio.wait([playing], timeout=loop.count_from_seconds / self._speed)
        self._answers.clear()
        before = await asyncio.to_thread(self._read_totals)
        await asyncio.wait([playing], timeout=(loop.end_seconds - self._now()) / self._speed)
        summary = agents.summary()
        self.refusals = summary.refusals
        counted = await self._with_totals(summary, before)
        await self._stop(playing)
        return counted

    def _now(self) -> float:
        return (time.perf_counter() - self._start) * self._speed

    async def _sleep_until(self, when: float) -> None:
        if (seconds := (when - self._now()) / self._speed) > 0:
            await asyncio.sleep(seconds)
        self.send_lags_seconds.append(max(self._now() - when, 0.0) / self._speed)

    async def _send_all(self, requests: Sequence[TraceRequest]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for number, request in enumerate(requests):
                body = self._body_of(request)
                await self._sleep_until(request.arrival_seconds)
                tasks.create_task(self._send(number, request, body))

    async def _send(self, number: int, request: TraceRequest, body: bytes) -> None:
        request = request._replace(arrival_seconds=self._now())
        self._waiting[number] = request.arrival_seconds
        self.sent += 1
        while not await self._try(request, body, lambda _: self._waiting.pop(number, None)):
            self._waiting[number] = request.arrival_seconds
            self.refusals += 1
            await self._sleep_until(self._now() + RETRY_SECONDS)

    async def _play_all(self, agents: Agents) -> None:
        async with asyncio.TaskGroup() as tasks:
            for agent, start in enumerate(agents.starts):
                tasks.create_task(self._play(agents, agent, start))

    async def _play(self, agents: Agents, agent: int, when: float) -> None:
        while True:
            await self._sleep_until(when)
            turn = agents.turn(agent, self._now())
            answer = await self._try(turn, self._body_of(turn), lambda now: agents.first_token(agent, now))
            when = agents.finished(agent, answer, self._now()) if answer else agents.refused(agent, self._now())

    async def _try(
        self, request: TraceRequest, body: bytes, on_first_token: Callable[[float], object]
    ) -> Answer | None:
        """The wait counts from the request's arrival time, which is that of its first try."""
        first_token_at, words = 0.0, scaled.output_words(request)

        def first_token() -> None:
            nonlocal first_token_at
            first_token_at = self._now()
            on_first_token(first_token_at)

        if not await self._client.complete(body, words, first_token) or not first_token_at:
            return None
        steps = (words - 1) * scaled.TOKENS_A_WORD
        gap = (self._now() - first_token_at) / steps if steps else None
        self._answers.append(Answer(scaled.prompt_words(request), 0, first_token_at - request.arrival_seconds, gap))
        return self._answers[-1]

    def _is_overloaded(self) -> bool:
        now = self._now()
        ages = [now - sent for sent in self._waiting.values()]
        total = sum(ages) + sum(answer.first_token_seconds for answer in self._answers)
        return total > OVERLOADED_SECONDS * (len(ages) + len(self._answers)) or max(ages, default=0) > STUCK_SECONDS

    async def _with_totals(self, summary: Summary, before: EngineTotals) -> Summary:
        """A reply's usage would count the blocks that its own slices computed as cached, so the engines are asked."""
        prompt_tokens, answers = sum(answer.prompt_tokens for answer in self._answers), len(self._answers)
        after = await asyncio.to_thread(self._read_totals)
        self.engine_requests_each = (after.requests - before.requests) / max(answers, 1)
        computed_share = (after.computed_tokens - before.computed_tokens) / max(prompt_tokens, 1)
        return replace(summary, cached_share=max(1 - computed_share, 0.0))

    async def _stop(self, task: asyncio.Task[None]) -> None:
        """Raises what the task failed with, if it did."""
        task.cancel()
        await asyncio.wait([task])
        self._client.close()
        if not task.cancelled():
            task.result()
