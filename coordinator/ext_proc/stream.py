"""The gRPC call that a gateway opens for one HTTP request."""

import asyncio
from collections import deque

import grpc

from coordinator.ext_proc import messages
from coordinator.ext_proc.messages import PIECE_BYTES, GatewayMessage

MAX_UNSENT_BYTES = 1 << 20
"""With more of a reply than this waiting for a slow client, no more of it is read."""


class GatewayStream:
    """Lets answers be given without waiting, and sends them in order.

    A message costs far more than its bytes, so the parts of a reply that wait for their turn go out as one.
    """

    def __init__(self, context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        self._context = context
        self._answers: deque[bytes] = deque()
        self._reply = bytearray()
        self._is_held = False
        self._reply_ends = False
        self._ends_with_trailers = False
        self._is_closing = False
        self._failure: str | None = None
        self._has_work = asyncio.Event()
        self._has_room = asyncio.Event()

    async def receive(self) -> GatewayMessage | None:
        """None when the gateway has no more to say. Raises what `messages.decode` does."""
        while len(self._reply) > MAX_UNSENT_BYTES:
            self._has_room.clear()
            await self._has_room.wait()
        try:
            raw = await self._context.read()
        except grpc.aio.AbortError:
            return None
        return messages.decode(raw) if isinstance(raw, bytes) else None

    def send(self, answer: bytes) -> None:
        """For all that comes before the reply's body."""
        self._answers.append(answer)
        self._has_work.set()

    def send_reply_body(self, data: bytes) -> None:
        self._reply += data
        self._has_work.set()

    def hold_reply(self) -> None:
        """For when the end is about to follow, so that it shares a message with the last of the body."""
        self._is_held = True

    def end_reply(self, with_trailers: bool) -> None:
        self._reply_ends, self._ends_with_trailers = True, with_trailers
        self._has_work.set()

    def close(self, failure: str | None = None) -> None:
        """Ends the call once all has been sent.

        After a call that ends well, a gateway passes on whatever it has not been answered about. So any request that
        has not had its whole reply needs a `failure`.
        """
        if not self._is_closing:
            self._is_closing, self._failure = True, failure
            self._has_work.set()

    async def send_until_closed(self) -> None:
        while True:
            if self._answers:
                await self._context.write(self._answers.popleft())
            elif self._reply_ends or (self._reply and (self._is_closing or not self._is_held)):
                await self._context.write(self._next_piece())
            elif not self._is_closing:
                self._has_work.clear()
                await self._has_work.wait()
            elif self._failure is None:
                return
            else:
                await self._context.abort(grpc.StatusCode.ABORTED, self._failure)

    def _next_piece(self) -> bytes:
        piece = bytes(self._reply[:PIECE_BYTES])
        del self._reply[:PIECE_BYTES]
        self._has_room.set()
        if self._reply or not self._reply_ends:
            return messages.body_piece("response_body", piece, is_last=False)
        self._reply_ends = False
        if self._ends_with_trailers:
            self._answers.append(messages.trailers("response_trailers"))
        return messages.body_piece("response_body", piece, is_last=not self._ends_with_trailers)
