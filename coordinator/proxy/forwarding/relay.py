"""Carries a streamed reply to the client, and keeps what is needed to continue it if it breaks."""

import asyncio
import time
import zlib
from collections.abc import Callable

from coordinator.proxy.continuation.stream_writer import NotContinuable
from coordinator.proxy.forwarding.call_hold import CallHold
from coordinator.proxy.forwarding.engine_response import EngineResponse, LegFailure, cause_of_status
from coordinator.proxy.forwarding.request_usage import USAGE_HINT, RequestUsage, without_usage_event
from coordinator.proxy.forwarding.sliced_usage import SlicedUsage
from coordinator.proxy.http import sse
from coordinator.proxy.http.exchange import Exchange
from engine_adapters.apis import api_under, error_events
from engine_adapters.apis.error_events import ABORTED_HINT, ERROR_HINT, RECOMPUTED_HINT, may_break
from engine_adapters.apis.usage import last_usage

UNPACKED_PIECES = 200_000
"""Shared out among a front end's streams, within the next two bounds. Packing saves memory and costs CPU."""
LEAST_PIECES_PER_PACK = 128
MOST_PIECES_PER_PACK = 1024
MOST_PARSED_BYTES_PER_PACK = 1 << 20
"""Pieces can be large: each event of SGLang's /generate repeats all the output so far."""
TAIL_PIECES = 4
"""Usage is in one of a stream's last few events."""
END_BYTES = 4096
"""Usage is within this much of the end of a reply that is too large to hold."""
MAX_KEPT_BYTES = 128 << 20

_SMALL_CHUNKS = {b"%x" % size: size + 2 for size in range(1, 2048)}
"""From a chunk's size line to the bytes that follow it. Larger chunks go through the parser, where they are counted."""
_COLON = ord(":")
"""Begins a comment."""


class Relay:
    """Passes one engine reply to the client as it comes."""

    def __init__(
        self,
        exchange: Exchange,
        reply: EngineResponse,
        streams: int,
        keep: bool,
        translate: Callable[[bytes], bytes] | None = None,
        sliced: SlicedUsage | None = None,
        usage: RequestUsage | None = None,
        hold: CallHold | None = None,
    ) -> None:
        """`streams` is how many are open. With `keep`, relayed events stay available; `translate` rewrites them."""
        self.error_message = ""
        """What the engine said as it failed. It can quote the prompt, so it is for the client alone."""
        self.refusal_status: int | None = None
        """Of a 4xx error event that was relayed."""
        self._exchange = exchange
        self._reply = reply
        # A stored response is streamed in the events of the API that made it.
        self._api = reply.api if reply.api.generates else api_under(exchange.path)
        self._translate = translate
        self._sliced = sliced
        self._hold = hold
        self._meter = None if usage is None else usage.meter
        self._hides_usage = usage is not None and usage.hides_event
        is_rewritten = translate is not None or sliced is not None or self._hides_usage
        self._write = self._write_rewritten if is_rewritten else exchange.write
        self._end = b""
        """Of a reply that is not made of events."""
        self._pieces: list[bytes] = []
        self._packs: list[bytes] | None = [] if keep else None
        self._kept_bytes = self._parsed_bytes = 0
        share = UNPACKED_PIECES // max(streams, 1) if keep else 0
        self._pieces_per_pack = min(max(share, LEAST_PIECES_PER_PACK), MOST_PIECES_PER_PACK)

    def tail(self) -> bytes:
        return b"".join(self._pieces[-TAIL_PIECES:])

    def transcript(self) -> bytes | None:
        """All the events that were relayed, or None if they were not kept."""
        if self._packs is None:
            return None
        events = b"".join([*map(zlib.decompress, self._packs), *self._pieces])
        return events if self._hold is None else events[: len(events) - self._hold.held_bytes]

    def release(self) -> None:
        """Writes the events that were held back, once the reply is known to be whole."""
        if self._hold is not None and self._hold.held_bytes:
            self._write(self._hold.release())

    async def run(self) -> None:
        """Passes on the whole reply, or raises LegFailure. The caller ends the client's stream."""
        exchange, reply = self._exchange, self._reply
        if exchange.status is None:
            exchange.start(reply.status, reply.headers, reply.is_event_stream)
        first = reply.take_held()
        take = self._take_events if reply.is_event_stream else self._take_bytes
        if reply.failure is None:
            reply.sink = take
            if reply.is_event_stream and self._translate is None and (client := exchange.chunk_transport()):
                reply.shortcut = self._shortcut_to(client)
        exchange.source, exchange.is_withholding = reply, False
        try:
            if exchange.blocked:
                reply.pause()
            if first:
                take(first)
            if not reply.complete:
                exchange.flush()
            await reply.wait_complete()
        except LegFailure:
            if not (self.refusal_status or self._api.ends_stream(self.tail())):
                raise
        except asyncio.CancelledError:
            # A client may hang up on the last event, before the engine has ended the HTTP body.
            if not self._api.ends_stream(self.tail()):
                raise
        finally:
            exchange.source = None
            if self._meter is not None:
                self._meter.read_events(b"".join(self._pieces))
                if self._end:
                    self._meter.read_reply(last_usage(self._end))
        # An engine that is shutting down, or a proxy in front of it, can end the HTTP body neatly in mid-reply.
        must_finish = reply.is_event_stream and (reply.ended_by_close or reply.api.generates)
        if must_finish and not (self.refusal_status or self._api.has_finished(self.tail())):
            raise LegFailure(reply.rank, "broken", "the engine's stream ended before its last event")

    def _shortcut_to(self, client: asyncio.Transport) -> Callable[[bytes], bool]:
        """The per-token path: one HTTP chunk of whole, ordinary events goes on as it came, with no parser."""
        reply, pieces, most_pieces, bytes_after = self._reply, self._pieces, self._pieces_per_pack, _SMALL_CHUNKS.get

        usage_hint = USAGE_HINT if self._hides_usage else self._sliced and self._sliced.api.cached_tokens_key
        call_hint = self._hold and self._hold.hint

        def pass_chunk(data: bytes) -> bool:
            size, _, rest = data.partition(b"\r\n")
            if bytes_after(size) != len(rest) or not rest.endswith(b"\n\n\r\n"):
                return False
            find = rest.find  # `may_break`, without the cost of a call.
            if rest[0] == _COLON or find(ERROR_HINT) >= 0 or find(RECOMPUTED_HINT) >= 0 or find(ABORTED_HINT) >= 0:
                return False
            if (usage_hint and find(usage_hint) >= 0) or (call_hint and find(call_hint) >= 0):
                return False
            if len(pieces) >= most_pieces or client.is_closing() or reply.transport is None:
                return False
            client.write(data)
            pieces.append(rest[:-2])
            reply.moved = True
            return True

        return pass_chunk

    def _take_bytes(self, data: bytes) -> None:
        self._exchange.write(data)
        self._end = (self._end + data[-END_BYTES:])[-END_BYTES:]

    def _take_events(self, events: bytes) -> None:
        if sse.only_comments(events):
            self._exchange.write(events)
            return
        if may_break(events) and not (events := self._until_break(events)):
            return
        try:
            if self._hold is None:
                self._write(events)
            else:
                self._write_unheld(self._hold, events)
        except NotContinuable as why:
            self._reply.fail("unsupported", str(why))
            return
        pieces = self._pieces
        pieces.append(events)
        self._parsed_bytes += len(events)
        if len(pieces) >= self._pieces_per_pack or self._parsed_bytes > MOST_PARSED_BYTES_PER_PACK:
            self._pack()

    def _write_unheld(self, hold: CallHold, events: bytes) -> None:
        if passed := hold.sift(events, time.monotonic()):
            self._write(passed)
        self._exchange.is_withholding = hold.held_bytes > 0
        if hold.held_bytes:
            self._reply.shortcut = None

    def _write_rewritten(self, events: bytes) -> None:
        if self._hides_usage and USAGE_HINT in events:
            events = without_usage_event(events)
        if self._sliced is not None:
            events = self._sliced.in_events(events)
        if self._translate is not None:
            events = self._translate(events)
            self._exchange.is_withholding = not events
        if events:
            self._exchange.write(events)

    def _until_break(self, events: bytes) -> bytes:
        """A dying engine sends an error event before it closes, and the client must not see that if we can go on."""
        api = self._api
        kept: list[bytes] = []
        for event in sse.each_event(events):
            fields = sse.payload(event)
            if (recomputed := api.is_recomputed(event)) or api.is_aborted(event):
                self._reply.fail("recomputed" if recomputed else "aborted", "the engine gave the request up")
                # On /generate the event is dropped: its text need not follow on from that of the others.
                if "choices" in fields:
                    kept.append(sse.data_event(_unfinished(fields)))
                break
            status = api.error_status(fields)
            if status and (status >= 500 or self._translate is not None):
                self.error_message = error_events.message(fields)
                self._reply.fail(cause_of_status(status) or "busy", f"the engine sent error {status} in its stream")
                break
            self.refusal_status = status or self.refusal_status
            kept.append(event)
        return b"".join(kept)

    def _pack(self) -> None:
        """Events repeat almost all their bytes, so thousands of long streams fit in memory this way."""
        pieces = self._pieces
        events = b"".join(pieces[:-TAIL_PIECES])
        if self._meter is not None:
            self._meter.read_events(events)
        if self._packs is not None:
            self._packs.append(zlib.compress(events, 1))
            self._kept_bytes += len(events)
            if self._kept_bytes > MAX_KEPT_BYTES:
                self._packs = None
        del pieces[:-TAIL_PIECES]
        self._parsed_bytes = 0


def _unfinished(chunk: dict[str, object]) -> dict[str, object]:
    choices = chunk.get("choices")
    for choice in choices if isinstance(choices, list) else ():
        if isinstance(choice, dict):
            choice.update(finish_reason=None, stop_reason=None)
    return chunk
