"""Limits on a request's headers, which uvicorn would read for ever and at any size.

This is the only module that builds on uvicorn's private classes, and the reason why its version is capped.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 << 10


class BoundedHttpProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with a deadline for a request's headers and a limit on their size.

    Give uvicorn `http=partial(BoundedHttpProtocol, header_seconds)`.
    """

    def __init__(self, header_seconds: Callable[[], float], **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._header_seconds = header_seconds
        self._header_timer: asyncio.TimerHandle | None = None
        self._in_headers = False
        self._pending_bytes = 0
        """Read since the parser last passed something on. It is holding them as headers or trailers."""

    @property
    def is_answering(self) -> bool:
        """Whether a whole request has arrived and its reply is not finished."""
        return self.cycle is not None and not (self.cycle.more_body or self.cycle.response_complete)

    @property
    def is_upgraded(self) -> bool:
        """Whether the connection has become a WebSocket."""
        return (
            self.transport is not None and not self.transport.is_closing() and self.transport.get_protocol() is not self
        )

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # The unread body of a request that has been answered is held to the same deadline.
        if self.cycle is None or self.cycle.response_complete:
            self._start_timer()
        self._pending_bytes += len(data)
        super().data_received(data)
        if self._pending_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over the limit of {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._in_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_headers, self._pending_bytes = False, 0
        self._stop_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._pending_bytes = 0
        super().on_body(body)

    def _start_timer(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(self._header_seconds(), self._time_out)

    def _stop_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None

    def _time_out(self) -> None:
        if self._in_headers and not self.transport.is_closing():
            message = f"the headers did not arrive in {self._header_seconds():g} s"
            body = msgspec.json.encode({"error": {"message": message, "code": 408}})
            self.transport.write(
                b"HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\nconnection: close\r\n"
                b"content-length: %d\r\n\r\n%b" % (len(body), body)
            )
        self.transport.close()
