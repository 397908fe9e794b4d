"""Carries one HTTP request through the engine. However it ends, its sequences end with it."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from engine_adapters.npu_worker.api.exchange import ClientGone, Exchange, Json
from engine_adapters.npu_worker.api.replies import Choice, Reply
from engine_adapters.npu_worker.dispatcher import Dispatcher
from engine_adapters.npu_worker.request import EngineUnavailable, Output, Request

_OUTPUTS_A_WRITE = 64
"""Bounds what is built for a slow reader, since every event of /generate repeats the whole reply."""

AskForPrefill = Callable[[Json], Coroutine[Any, Any, None]]


class Generation:
    """Submits one HTTP request's sequences to the engine, sends their output, and stops them if the client goes."""

    def __init__(self, dispatcher: Dispatcher, exchange: Exchange, ask_for_prefill: AskForPrefill | None) -> None:
        self._dispatcher = dispatcher
        self._exchange = exchange
        self._ask_for_prefill = ask_for_prefill
        self._loop = asyncio.get_running_loop()
        self._arrived: list[tuple[Choice, Output]] = []
        self._waiter: asyncio.Future[None] = self._loop.create_future()
        self._tasks: list[asyncio.Task[None]] = []
        self._gone = False
        self._stream = False

    async def run(self, requests: list[Request], choices: list[Choice], reply: Reply, stream: bool) -> None:
        self._stream = stream
        try:
            for request, choice in zip(requests, choices, strict=True):
                self._dispatcher.submit(request, partial(self._on_output, choice))
            self._tasks.append(self._loop.create_task(self._watch_client()))
            if stream:
                await self._exchange.start_stream()
            await self._relay(reply, len(choices))
        finally:
            for request in requests:
                self._dispatcher.stop(request.id)
            for task in self._tasks:
                task.cancel()

    async def _relay(self, reply: Reply, unfinished: int) -> None:
        backlog = False
        while unfinished:
            if not backlog:
                await self._waiter
                self._waiter = self._loop.create_future()
            if self._gone:
                raise ClientGone
            arrived = self._arrived[:_OUTPUTS_A_WRITE]
            del self._arrived[:_OUTPUTS_A_WRITE]
            backlog = bool(self._arrived)
            events: list[Json] = []
            for choice, output in arrived:
                if output.finish_reason == "error":
                    await self._exchange.reply_error(output.error_status, output.error or "the engine failed")
                    return
                if output.finish_reason == "abort":
                    raise EngineUnavailable("the engine is shutting down")
                choice.total.extend(output)
                unfinished -= output.finish_reason is not None
                if self._stream:
                    reply.add_events(events, choice, output)
            if events:
                await self._exchange.send_events(events if unfinished else events + reply.last_events(), not unfinished)
        if not self._stream:
            await self._exchange.reply_json(reply.whole())

    def _on_output(self, choice: Choice, output: Output) -> None:
        if not output.token_ids and output.finish_reason is None:
            if output.kv_transfer_params is not None and self._ask_for_prefill is not None:
                self._tasks.append(self._loop.create_task(self._ask_for_prefill(output.kv_transfer_params)))
            return
        self._arrived.append((choice, output))
        if (self._stream or output.finish_reason is not None) and not self._waiter.done():
            self._waiter.set_result(None)

    async def _watch_client(self) -> None:
        while (await self._exchange.receive())["type"] != "http.disconnect":
            pass
        self._gone = True
        if not self._waiter.done():
            self._waiter.set_result(None)
