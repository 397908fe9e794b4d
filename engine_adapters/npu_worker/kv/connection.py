"""One blocking socket between two cache managers, on which every wait ends at a deadline."""

import contextlib
import math
import socket
import struct
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate, islice
from typing import TypeVar

from engine_adapters.npu_worker.kv import frames
from engine_adapters.npu_worker.kv.types import Mismatch, TransferError

F = TypeVar("F", bound=frames.TransferFrame)

# The most that one system call takes. Smaller batches cost measurably more.
_BATCH_BUFFERS = 1024


class Connection:
    """A blocking socket to a peer, whose methods raise OSError or TransferError.

    Only `interrupt` may be called from another thread.
    """

    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # With the kernel keeping the time, one call moves a whole batch. Python's timeouts poll between small reads.
        sock.settimeout(None)
        self._socket = sock
        self.deadline = 0.0

    def allow(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    def seconds_left(self) -> float:
        seconds = self.deadline - time.monotonic()
        if seconds <= 0:
            raise TimeoutError("timed out")
        return seconds

    def send(self, frame: frames.TransferFrame) -> None:
        self.write([memoryview(frames.encode(frame))])

    def receive(self, kind: type[F], max_bytes: int = frames.MAX_FRAME_BYTES) -> F:
        size = int.from_bytes(self.read(4))
        if size > max_bytes:
            raise TransferError(f"the peer sent a frame of {size} bytes; is it a KV transfer port?")
        frame = frames.decode(self.read(size))
        if isinstance(frame, kind):
            return frame
        if isinstance(frame, frames.TransferRefused):
            raise (Mismatch if frame.mismatch else TransferError)(frame.reason)
        raise TransferError(f"the peer sent {type(frame).__name__} in place of {kind.__name__}")

    def read(self, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into([memoryview(data)])
        return data

    def read_into(self, buffers: Iterable[memoryview]) -> None:
        self._move(
            buffers, socket.SO_RCVTIMEO, lambda batch: self._socket.recvmsg_into(batch, 0, socket.MSG_WAITALL)[0]
        )

    def write(self, buffers: Iterable[memoryview]) -> None:
        self._move(buffers, socket.SO_SNDTIMEO, self._socket.sendmsg)

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def stop_reading(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._socket.close()

    def _move(self, buffers: Iterable[memoryview], timer: int, call: Callable[[list[memoryview]], int]) -> None:
        source = filter(None, buffers)
        batch: list[memoryview] = []
        while batch := batch or list(islice(source, _BATCH_BUFFERS)):
            microseconds = math.ceil(self.seconds_left() * 1e6)
            self._socket.setsockopt(socket.SOL_SOCKET, timer, struct.pack("ll", *divmod(microseconds, 1_000_000)))
            try:
                moved = call(batch)
            except BlockingIOError:
                raise TimeoutError("timed out") from None
            if not moved:
                raise ConnectionError("the connection closed")
            batch = _rest(batch, moved)


def _rest(buffers: list[memoryview], moved_bytes: int) -> list[memoryview]:
    ends = list(accumulate(map(len, buffers)))
    whole = bisect_right(ends, moved_bytes)
    return [buffers[whole][moved_bytes - ends[whole] :], *buffers[whole + 1 :]] if whole < len(buffers) else []
