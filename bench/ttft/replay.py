"""An open-loop client: it sends each request at its time, whatever has become of the earlier ones."""

import asyncio
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

import httptools

from bench.ttft import scaled
from coordinator.config.schema import LOOPBACK
from coordinator.simulate.summary import Answer
from coordinator.simulate.trace import TraceRequest

OVERLOADED_SECONDS = 100.0
"""A run is cut off once its mean, with open requests counted by their age, passes this many trace seconds."""
STUCK_SECONDS = 1500.0
IDLE_CONNECTION_SECONDS = 2.0

_HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
_USAGE = re.compile(rb'"(prompt|completion|cached)_tokens":\s*(\d+)')


@dataclass
class Replayed:
    answers: list[Answer]
    sent: int
    overloaded: bool
    send_lags_seconds: list[float]
    """How late each request left, by the real clock."""


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.transport: asyncio.Transport
        self.reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self.first_token_at = self.finished_at = 0.0
        self._parser = httptools.HttpResponseParser(self)
        self._tail = b""

    def ask(self, body: bytes) -> asyncio.Future[bytes]:
        """The end of the reply, which holds its usage; empty if the request failed."""
        self.reply = asyncio.get_running_loop().create_future()
        self.first_token_at, self._tail = 0.0, b""
        self.transport.write(_HEAD % len(body) + body)
        return self.reply

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        self._tail = self._tail[-1024:] + chunk
        if not self.first_token_at and b'"text"' in self._tail:
            self.first_token_at = time.perf_counter()

    def on_message_complete(self) -> None:
        self.finished_at = time.perf_counter()
        if not self.reply.done():
            self.reply.set_result(self._tail if self._parser.get_status_code() == 200 else b"")

    def connection_lost(self, error: Exception | None) -> None:
        if not self.reply.done():
            self.reply.set_result(b"")


class Client:
    def __init__(self, port: int, speed: float) -> None:
        self._port = port
        self._speed = speed
        self._idle: list[_Connection] = []
        self._answers: list[Answer] = []
        self._open: dict[asyncio.Task[None], float] = {}

    async def replay(self, requests: Sequence[TraceRequest], as_ids: bool) -> Replayed:
        bodies = [scaled.body(request, as_ids) for request in requests]
        lags: list[float] = []
        start = next_check = time.perf_counter()
        overloaded = False
        while (len(lags) < len(requests) or self._open) and not overloaded:
            now = time.perf_counter()
            due = start + requests[len(lags)].arrival_seconds / self._speed if len(lags) < len(requests) else now + 0.1
            if now >= next_check:
                next_check, overloaded = now + 0.5, self._overloaded(now)
            elif now < due:
                await asyncio.sleep(max(due - now, 0.001))
            else:
                task = asyncio.create_task(self._request(bodies[len(lags)]))
                self._open[task] = now
                task.add_done_callback(self._open.pop)
                lags.append(now - due)
        for task in self._open:
            task.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)
        for connection in self._idle:
            connection.transport.close()
        return Replayed(self._answers, len(lags), overloaded, lags)

    def _overloaded(self, now: float) -> bool:
        ages = [(now - sent) * self._speed for sent in self._open.values()]
        total = sum(ages) + sum(answer.first_token_seconds for answer in self._answers)
        return total > OVERLOADED_SECONDS * (len(ages) + len(self._answers)) or max(ages, default=0) > STUCK_SECONDS

    async def _request(self, body: bytes) -> None:
        sent = time.perf_counter()
        connection = await self._connection()
        try:
            usage = {name: int(number) for name, number in _USAGE.findall(await connection.ask(body))}
        except asyncio.CancelledError:
            connection.transport.abort()
            raise
        self._idle.append(connection)
        if b"prompt" in usage and connection.first_token_at:
            gaps = usage[b"completion"] - 1
            self._answers.append(
                Answer(
                    usage[b"prompt"],
                    usage.get(b"cached", 0),
                    (connection.first_token_at - sent) * self._speed,
                    (connection.finished_at - connection.first_token_at) * self._speed / gaps if gaps else None,
                )
            )

    async def _connection(self) -> _Connection:
        while self._idle:
            connection = self._idle.pop()
            fresh = time.perf_counter() - connection.finished_at < IDLE_CONNECTION_SECONDS
            if fresh and not connection.transport.is_closing():
                return connection
            connection.transport.close()
        transport, connection = await asyncio.get_running_loop().create_connection(_Connection, LOOPBACK, self._port)
        connection.transport = transport
        return connection
