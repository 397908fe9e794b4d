"""Continues a stream of /v1/messages."""

from collections.abc import Sequence

from coordinator.proxy.continuation.stream_writer import (
    Event,
    NotContinuable,
    Original,
    StreamWriter,
    Usage,
    require_only,
)
from coordinator.proxy.http import sse


class MessagesWriter(StreamWriter):
    """Writes the rest of a message's one text block, and closes the block and the message."""

    def __init__(self, original: Original, events: Sequence[Event]) -> None:
        require_only(events, "message_start", "ping", "content_block_start", "content_block_delta")
        deltas = [event for event in events if event["type"] == "content_block_delta"]
        if any(event["delta"]["type"] != "text_delta" for event in deltas):
            raise NotContinuable("the engine was parsing tool calls or reasoning out of it")
        self._index = deltas[-1]["index"]
        self.sent_text = "".join(event["delta"]["text"] for event in deltas)

    def delta(self, text: str, finish_reason: str | None, stop_reason: object) -> bytes:
        event = {"type": "content_block_delta", "index": self._index, "delta": {"type": "text_delta", "text": text}}
        return sse.named_event(event) if text else b""

    def end(self, whole_text: str, finish_reason: str, stop_reason: object, usage: Usage) -> bytes:
        sequence = stop_reason if isinstance(stop_reason, str) else None
        reason = "max_tokens" if finish_reason == "length" else "stop_sequence" if sequence else "end_turn"
        counts = {
            "input_tokens": usage.prompt_tokens - (usage.cached_tokens or 0),
            "output_tokens": usage.output_tokens,
        }
        if usage.cached_tokens is not None:
            counts["cache_read_input_tokens"] = usage.cached_tokens
        events: list[Event] = [
            {"type": "content_block_stop", "index": self._index},
            {"type": "message_delta", "delta": {"stop_reason": reason, "stop_sequence": sequence}, "usage": counts},
            {"type": "message_stop"},
        ]
        return b"".join(map(sse.named_event, events))
