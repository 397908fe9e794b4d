"""Publishes one rank's KV events over ZMQ as vLLM does, and replays recent ones on request."""

import asyncio
import itertools
import time
from collections import deque
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from engine_adapters.npu_worker.core.events import Event
from engine_adapters.npu_worker.request import SetupError

HIGH_WATER_BATCHES = 100_000
_MAX_BUFFER_BYTES = 256 << 20
_END_OF_REPLAY = b"\xff" * 8
_TOPIC = b""


class EventPublisher:
    """One rank's ZMQ sockets for KV events, with a buffer of recent batches for replay."""

    def __init__(self, rank: int, endpoint: str, replay_endpoint: str | None, replay_batches: int) -> None:
        self._rank = rank
        self.replay_batches = replay_batches
        self._buffer: deque[tuple[bytes, bytes]] = deque()
        self._buffer_bytes = 0
        self._next_sequence = 0
        self._live: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUB)
        self._replay = zmq.asyncio.Context.shadow(zmq.Context.instance()).socket(zmq.ROUTER)
        try:
            self.endpoint = _bind(self._live, endpoint)
            self.replay_endpoint = replay_endpoint and _bind(self._replay, replay_endpoint)
        except SetupError:
            self._live.close(0)
            self._replay.close(0)
            raise
        self._task = asyncio.create_task(self._serve_replays())

    def publish(self, events: list[Event]) -> None:
        number = self._next_sequence.to_bytes(8)
        payload = msgspec.msgpack.encode((time.time(), events, self._rank))
        self._next_sequence += 1
        self._live.send_multipart((_TOPIC, number, payload))
        if self.replay_endpoint:
            self._buffer.append((number, payload))
            self._buffer_bytes += len(payload)
            while len(self._buffer) > self.replay_batches or self._buffer_bytes > _MAX_BUFFER_BYTES:
                self._buffer_bytes -= len(self._buffer.popleft()[1])

    def close(self) -> None:
        self._task.cancel()
        self._live.close(0)
        self._replay.close(0)

    async def _serve_replays(self) -> None:
        while True:
            client, *frames = await self._replay.recv_multipart()
            if len(frames) != 2 or len(frames[1]) != 8:
                continue
            oldest = self._next_sequence - len(self._buffer)
            skipped = min(max(0, int.from_bytes(frames[1]) - oldest), len(self._buffer))
            for count, (number, payload) in enumerate(list(itertools.islice(self._buffer, skipped, None)), 1):
                await self._replay.send_multipart((client, b"", _TOPIC, number, payload))
                if count % 256 == 0:
                    await asyncio.sleep(0)
            await self._replay.send_multipart((client, b"", b"", _END_OF_REPLAY, b""))


def _bind(socket: zmq.Socket[Any], endpoint: str) -> str:
    """Returns the address as bound, with `*` for every interface."""
    socket.setsockopt(zmq.SNDHWM, HIGH_WATER_BATCHES)
    socket.setsockopt(zmq.MAXMSGSIZE, 4096)
    socket.setsockopt(zmq.IPV6, "[" in endpoint)
    try:
        socket.bind(endpoint)
    except zmq.ZMQError as error:
        raise SetupError(
            f"cannot publish KV events on {endpoint}: {zmq.strerror(error.errno or 0)}; "
            "choose other ports with --kv-events-port and --kv-replay-port"
        ) from error
    bound = socket.getsockopt_string(zmq.LAST_ENDPOINT)
    return bound.replace("//0.0.0.0:", "//*:").replace("//[::]:", "//*:")
