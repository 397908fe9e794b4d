"""An engine's reply to one leg, from the moment that the request is written."""

import asyncio
from collections.abc import Callable

from coordinator.core.fleet import RankId
from coordinator.core.records import FailureCause
from coordinator.proxy.http import sse
from engine_adapters.apis import Api
from engine_adapters.apis.error_events import ERROR_HINT

MAX_HELD_BYTES = 64 << 20
"""A reply is held until it is whole, so that a break can still be retried. A larger one is passed on as it comes."""
_BUSY_STATUSES = (429, 503, 529)
"""Both engines answer 503 when their queue is full. One that is down fails its health probes as well."""

CommentSink = Callable[[bytes, bytes], None]
"""Takes a stream's header lines and some of its comments."""


class LegFailure(Exception):
    """A call to an engine failed in a way that another rank might not."""

    def __init__(self, rank: RankId, cause: FailureCause, detail: str, reply: "EngineResponse | None" = None) -> None:
        """`detail` is logged, so it never quotes the engine, whose errors can quote the prompt."""
        super().__init__(detail)
        self.rank = rank
        self.cause: FailureCause = cause
        self.detail = detail
        self.reply = reply
        """The engine's own error, for the client if nothing better comes."""


class EngineResponse:
    """Holds bytes until the reply is `ready`: whole, or for a stream, at its first token. Then a sink may take over."""

    def __init__(self, rank: RankId, api: Api, streamed: bool, deadline: float) -> None:
        """`streamed` is whether the request asked for a stream."""
        self.rank = rank
        self.api = api
        self.deadline = deadline
        self.status = 0
        self.headers = b""
        self.is_event_stream = False
        self.ready = False
        self.complete = False
        self.ended_by_close = False
        self.failure: LegFailure | None = None
        self.may_move = False
        """Whether a gateway may have sent the request to another rank, and has not yet said which."""
        self.moved = False
        self.paused = False
        self.transport: asyncio.Transport | None = None
        """Set while the engine is still working on this reply."""
        self.sink: Callable[[bytes], None] = self._hold
        self.shortcut: Callable[[bytes], bool] | None = None
        """Is offered the connection's bytes, framing included, and says whether it has taken them."""
        self.on_comment: CommentSink | None = None
        """Is given the comments that come before the first token, which are then not held."""
        self._streamed = streamed
        self._splitter = sse.EventSplitter()
        self._held: list[bytes] = []
        self._held_bytes = 0
        self._changed: asyncio.Future[None] | None = None

    def held(self) -> bytes:
        return b"".join(self._held)

    def take_held(self) -> bytes:
        held = self.held()
        self._held.clear()
        return held

    def error_status(self) -> int | None:
        """The status of an error, including one that came in a 200 reply before any output."""
        if self.status >= 400:
            return self.status
        held = self.held()
        if not self.is_event_stream:
            return self.api.error_status(sse.json_object(held)) if self.api.may_have_failed(held) else None
        if ERROR_HINT not in held:
            return None
        for event in sse.each_event(held):
            if status := self.api.error_status(sse.payload(event)):
                return status
            if self.api.token_marker in event:
                break
        return None

    def as_failure(self) -> LegFailure | None:
        """For an error that another rank might not give."""
        status = self.error_status()
        cause = None if status is None else cause_of_status(status)
        return cause and LegFailure(self.rank, cause, f"the engine answered {status}", self)

    def was_cut_short(self) -> bool:
        """For generated text that HTTP calls complete: nothing, a stream with no output, or part of a JSON document."""
        if not self.is_event_stream:
            if not self._held_bytes or (self._streamed and self.held().isspace()):
                return True
            return self.ended_by_close and not self._streamed and not sse.is_json(self.held())
        held = self.held()
        return self.api.token_marker not in held and not self.api.has_finished(held)

    async def wait_ready(self) -> None:
        while not self.ready:
            await self._change()

    async def wait_complete(self) -> None:
        while not self.complete:
            await self._change()

    def feed(self, data: bytes) -> None:
        if self.is_event_stream:
            data = self._splitter.feed(data)
            # An engine's HTTP server goes on sending comments when its core has frozen, so they are no sign of life.
            if sse.only_comments(data):
                if self.ready or self.on_comment is None or self.status != 200:
                    self.sink(data)
                elif self.failure is None:
                    self.on_comment(self.headers, data)
                return
        self.moved = True
        if data:
            self.sink(data)

    def finish(self, by_close: bool = False) -> None:
        self.transport = None
        if rest := bytes(self._splitter.partial):
            if self.status != 200 or rest.rstrip().endswith(b"[DONE]"):
                self.sink(rest)
            elif sse.payload(rest):
                # Whole but for its blank line. Half an event is dropped: it would corrupt whatever follows it.
                self.sink(rest.rstrip() + b"\n\n")
        if self.failure is None:
            self.ready = self.complete = True
            self.ended_by_close = by_close
            self._wake()

    def fail(self, cause: FailureCause, detail: str) -> None:
        if self.failure is None:
            self.complete = False
            self.failure = LegFailure(self.rank, cause, detail)
            self.close()
            self._wake()

    def close(self) -> None:
        """If the engine is still working, this drops the connection, which is how engines are told to stop."""
        self.sink, self.shortcut = _discard, None
        transport, self.transport = self.transport, None
        if transport is not None:
            transport.abort()

    def pause(self) -> None:
        self.paused = True
        if self.transport is not None:
            self.transport.pause_reading()

    def resume(self) -> None:
        self.paused = False
        if self.transport is not None:
            self.transport.resume_reading()

    def _hold(self, data: bytes) -> None:
        self._held.append(data)
        self._held_bytes += len(data)
        has_token = (
            self._streamed and self.status == 200 and (self.api.token_marker in data or not self.is_event_stream)
        )
        if not self.ready and (has_token or self._held_bytes > MAX_HELD_BYTES):
            self.ready = True
            self._wake()
        elif self._held_bytes > 2 * MAX_HELD_BYTES:
            self.fail("broken", "the reply is too large")

    async def _change(self) -> None:
        if self.failure is None:
            self._changed = asyncio.get_running_loop().create_future()
            await self._changed
        else:
            raise self.failure

    def _wake(self) -> None:
        if self._changed is not None and not self._changed.done():
            self._changed.set_result(None)


def cause_of_status(status: int) -> FailureCause | None:
    """None for a refusal of the request itself."""
    if status in _BUSY_STATUSES:
        return "busy"
    return "error_reply" if status >= 500 and status != 501 else None


def _discard(data: bytes) -> None:
    pass
