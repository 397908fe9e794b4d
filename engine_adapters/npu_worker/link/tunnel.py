"""Carries many local connections over one WebSocket. Each has its own window, so a slow reader holds up only itself."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import cast

from engine_adapters.npu_worker.link import frames
from engine_adapters.npu_worker.link.frames import Close, Credit, Data, Frame, Heartbeat, LinkError, Receive, Send

WINDOW_BYTES = 256 << 10
MAX_STREAMS = 16_384
HEARTBEAT_SECONDS = 2.0
SILENT_HEARTBEATS = 8
LINGER_SECONDS = 60.0

# A sender stops after the read that empties its window, and one read brings at most 256 KiB.
_MAX_UNCREDITED_BYTES = WINDOW_BYTES + (512 << 10)
_BATCH_BYTES = 1 << 20
_FRAME_OVERHEAD_BYTES = 32


class Stream(asyncio.Protocol):
    """One local connection, whose other half is at the far end of the link."""

    def __init__(self, tunnel: "Tunnel", stream_id: int) -> None:
        self.id = stream_id
        self._tunnel = tunnel
        self._transport: asyncio.Transport | None = None
        self._early = bytearray()
        self._window_bytes = WINDOW_BYTES
        self._uncredited_bytes = 0
        self._reader_is_slow = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.id not in self._tunnel.streams:
            self._transport.abort()
        elif self._early:
            self._transport.write(bytes(self._early))
            self._early.clear()
            self._credit()

    def data_received(self, data: bytes) -> None:
        if self.id in self._tunnel.streams and self._transport is not None:
            self._tunnel.send(Data(self.id, data))
            self._window_bytes -= len(data)
            if self._window_bytes <= 0:
                self._transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        if self._tunnel.streams.pop(self.id, None):
            self._tunnel.send(Close(self.id))

    def pause_writing(self) -> None:
        self._reader_is_slow = True

    def resume_writing(self) -> None:
        self._reader_is_slow = False
        self._credit()

    def deliver(self, data: bytes) -> None:
        self._uncredited_bytes += len(data)
        if self._uncredited_bytes > _MAX_UNCREDITED_BYTES:
            raise LinkError("the other end sent more than a stream's window")
        if self._transport is None:
            self._early += data
        elif not self._transport.is_closing():
            self._transport.write(data)
            self._credit()

    def widen(self, size_bytes: int) -> None:
        was_paused = self._window_bytes <= 0
        self._window_bytes = min(WINDOW_BYTES, self._window_bytes + size_bytes)
        if was_paused and self._window_bytes > 0 and self._transport and not self._transport.is_closing():
            self._transport.resume_reading()

    def close(self) -> None:
        """What has arrived is still passed on, unless the reader takes too long over it."""
        if self._transport is not None:
            if self._transport.get_write_buffer_size():
                asyncio.get_running_loop().call_later(LINGER_SECONDS, self.abort)
            self._transport.close()

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def _credit(self) -> None:
        if self._uncredited_bytes >= WINDOW_BYTES // 2 and not self._reader_is_slow:
            self._tunnel.send(Credit(self.id, self._uncredited_bytes))
            self._uncredited_bytes = 0


class Tunnel:
    """Carries many streams over one WebSocket, with flow control for each."""

    def __init__(self, on_frame: Callable[[Frame], None]) -> None:
        """`on_frame` gets the frames that only one end understands, and raises LinkError for those that it does not."""
        self.streams: dict[int, Stream] = {}
        self._on_frame = on_frame
        self._unsent: deque[Frame] = deque()
        self._has_unsent = asyncio.Event()
        self._silent_heartbeats = 0
        self._closed = False

    def add(self, stream_id: int) -> Stream:
        """With no room, the stream is not in `streams`, and it drops its connection."""
        stream = Stream(self, stream_id)
        if not self._closed and len(self.streams) < MAX_STREAMS:
            self.streams[stream_id] = stream
        return stream

    def send(self, frame: Frame) -> None:
        """Frames that are waiting together, such as one step's tokens for all requests, share a message."""
        self._unsent.append(frame)
        self._has_unsent.set()

    async def run(self, send: Send, receive: Receive) -> None:
        """Ends only by raising, and then breaks every stream."""
        tasks = [asyncio.create_task(job) for job in (self._write(send), self._read(receive), self._beat())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            raise next(filter(None, [task.exception() for task in done]))
        finally:
            for task in tasks:
                task.cancel()
            self.close()

    def close(self) -> None:
        self._closed = True
        while self.streams:
            self.streams.popitem()[1].abort()

    async def _write(self, send: Send) -> None:
        while await self._has_unsent.wait():
            batch, size_bytes = [], 0
            while self._unsent and size_bytes < _BATCH_BYTES:
                batch.append(frame := self._unsent.popleft())
                size_bytes += _FRAME_OVERHEAD_BYTES + (len(frame.data) if isinstance(frame, Data) else 0)
            if not self._unsent:
                self._has_unsent.clear()
            await send(frames.encode(batch))

    async def _read(self, receive: Receive) -> None:
        while True:
            message = await receive()
            self._silent_heartbeats = 0
            for frame in frames.decode(message):
                # A frame for an unknown stream was sent before the other end saw our Close.
                if isinstance(frame, Data):
                    if stream := self.streams.get(frame.stream):
                        stream.deliver(frame.data)
                elif isinstance(frame, Credit):
                    if stream := self.streams.get(frame.stream):
                        stream.widen(frame.size_bytes)
                elif isinstance(frame, Close):
                    if stream := self.streams.pop(frame.stream, None):
                        stream.close()
                elif not isinstance(frame, Heartbeat):
                    self._on_frame(frame)

    async def _beat(self) -> None:
        # Beats are counted, not timed, so that a stall of our own loop is not taken for the other end's silence.
        unsendable_heartbeats = 0
        while self._silent_heartbeats < SILENT_HEARTBEATS:
            self.send(Heartbeat())
            oldest = self._unsent[0]
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._silent_heartbeats += 1
            unsendable_heartbeats = unsendable_heartbeats + 1 if self._unsent and self._unsent[0] is oldest else 0
            if unsendable_heartbeats >= SILENT_HEARTBEATS:
                raise LinkError("the other end has stopped reading")
        raise LinkError(f"no heartbeat for {HEARTBEAT_SECONDS * SILENT_HEARTBEATS:.0f} s")
