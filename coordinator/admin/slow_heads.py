"""A deadline for a request's headers, for which uvicorn would wait for ever."""

import asyncio
from collections.abc import Callable

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from coordinator.admin.documents import error_reply


def protocol_with_deadline(timeout_seconds: Callable[[], float]) -> type[asyncio.Protocol]:
    class Protocol(H11Protocol):
        _head_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._start_timer()

        def data_received(self, data: bytes) -> None:
            # The unread body of a request that has been answered is held to the same deadline.
            if self.cycle is None or self.cycle.response_complete:
                self._start_timer()
            super().data_received(data)

        def handle_events(self) -> None:
            before = self.cycle
            super().handle_events()
            if self.cycle is not before or self.transport.get_protocol() is not self:
                self._stop_timer()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_timer()
            super().connection_lost(exc)

        def _start_timer(self) -> None:
            self._head_timer = self._head_timer or self.loop.call_later(timeout_seconds(), self._refuse)

        def _stop_timer(self) -> None:
            if self._head_timer is not None:
                self._head_timer.cancel()
                self._head_timer = None

        def _refuse(self) -> None:
            if self.conn.our_state is h11.IDLE and self.conn.trailing_data[0]:
                reply = error_reply(408, f"the headers did not arrive in {timeout_seconds():g} s")
                headers = [*reply.raw_headers, (b"connection", b"close")]
                head = h11.Response(status_code=408, headers=headers, reason=b"Request Timeout")
                self.transport.write(self.conn.send(head) + self.conn.send(h11.Data(bytes(reply.body))))
            self.transport.close()

    return Protocol
