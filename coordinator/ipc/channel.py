"""Typed messages between our own processes: each is a 4-byte big-endian length and then msgpack."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Struct

log = logging.getLogger(__name__)

MAX_FRAME_BYTES = 256 << 20
MAX_UNSENT_BYTES = 2 * MAX_FRAME_BYTES


class Message(Struct, tag=True, array_like=True):
    """Fields travel by position, so new ones go last and have defaults."""


class Call(Message):
    """Answered by one Reply with the same id. `Channel.call` sets the id."""

    id: int


class Reply(Message):
    """The answer to the Call with the same id."""

    id: int


R = TypeVar("R", bound=Reply)


class FrameError(ValueError):
    """A frame is longer than the limit."""


class FrameReader:
    """Cuts a byte stream into frames, however it was split on the way."""

    def __init__(self, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        self.max_frame_bytes = max_frame_bytes
        self._partial = bytearray()

    def feed(self, data: bytes | bytearray) -> Iterator[memoryview]:
        """The frames that are now whole. Only one that came in several parts is copied. Raises FrameError."""
        if partial := self._partial:
            partial += data
            if self._frame_end(partial, 0) > len(partial):
                return
            data, self._partial = partial, bytearray()
        view, start = memoryview(data), 0
        while start < len(data):
            if (end := self._frame_end(data, start)) > len(data):
                self._partial += view[start:]
                return
            yield view[start + 4 : end]
            start = end

    def _frame_end(self, data: bytes | bytearray, start: int) -> int:
        size = int.from_bytes(data[start : start + 4]) if start + 4 <= len(data) else 0
        if size > self.max_frame_bytes:
            raise FrameError(f"a frame of {size} bytes is over the limit of {self.max_frame_bytes}")
        return start + 4 + size


class Channel(asyncio.Protocol):
    """One connection. Replies resolve their calls; every other message goes to `on_message`."""

    def __init__(
        self,
        decoder: msgspec.msgpack.Decoder[Any],
        on_message: Callable[[Any], None],
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self.frames = FrameReader()
        self._decode = decoder.decode
        self._on_message = on_message
        self._on_close = on_close
        self._encode_into = msgspec.msgpack.Encoder().encode_into
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._unsent = bytearray()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._last_id = 0

    @property
    def is_open(self) -> bool:
        return self._transport is not None and not self._transport.is_closing()

    def send(self, message: Message) -> None:
        """Messages sent in one turn of the loop share a write. On a closed channel they are dropped."""
        if self._transport is None:
            return
        unsent = self._unsent
        start = len(unsent)
        if not start:
            self._loop.call_soon(self._flush)
        try:
            self._encode_into(message, unsent, start + 4)
        except Exception:
            del unsent[start:]
            raise
        unsent[start : start + 4] = (len(unsent) - start - 4).to_bytes(4)

    async def call(self, message: Call, reply_type: type[R], timeout_seconds: float) -> R:
        """Raises ConnectionError if the channel closes first, and TimeoutError."""
        if not self.is_open:
            raise ConnectionError("the channel is closed")
        self._last_id = message.id = call_id = self._last_id + 1
        reply = self._calls[call_id] = self._loop.create_future()
        try:
            self.send(message)
            async with asyncio.timeout(timeout_seconds):
                result = await reply
        finally:
            del self._calls[call_id]
        if not isinstance(result, reply_type):
            raise ConnectionError(f"expected {reply_type.__name__}, got {type(result).__name__}")
        return result

    def close(self) -> None:
        """Sends what is waiting, then closes."""
        self._flush()
        if self._transport is not None:
            self._transport.close()

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        frames = self.frames.feed(data)
        while self.is_open:
            try:
                if (frame := next(frames, None)) is None:
                    return
                message = self._decode(frame)
            except (FrameError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                log.warning("closing a connection that sent a bad message: %s", error)
                self.abort()
                return
            if not isinstance(message, Reply):
                self._on_message(message)
            elif (reply := self._calls.get(message.id)) is not None and not reply.done():
                reply.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        for reply in self._calls.values():
            if not reply.done():
                reply.set_exception(ConnectionError("the channel closed"))
        self._on_close()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, bytearray()
        transport = self._transport
        if not unsent or transport is None or transport.is_closing():
            return
        transport.write(unsent)
        if transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            log.warning("closing a connection whose peer has stopped reading")
            transport.abort()
