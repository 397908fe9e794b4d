"""Continues a stream of /v1/messages."""

import secrets
from collections.abc import Sequence

from coordinator.proxy.continuation.chat_writer import CALL_WAS_SENT, ChatApiWriter, SentOutput, ToolCall
from coordinator.proxy.continuation.stream_writer import Event, NotContinuable, Original, ReplyUsage
from coordinator.proxy.http import sse


class MessagesWriter(ChatApiWriter):
    """Goes on with a message's open block, adds the blocks that follow, and closes the message."""

    def __init__(self, original: Original, events: Sequence[Event]) -> None:
        self.sent = SentOutput()
        self._index = -1
        self._open: str | None = None
        """The type of the block that has not been stopped."""
        self._is_signed = False
        self._has_calls = False
        self._early_counts: list[str] = []
        """Those that the start of the message gave. A client keeps each that the end does not give again."""
        for event in events:
            self._read(event)
        self.sent_text = self.sent.text

    def reasoning(self, text: str) -> bytes:
        block = {"type": "thinking", "thinking": "", "signature": ""}
        start = b"" if self._open == "thinking" and not self._is_signed else self._start(block)
        return start + self._delta(type="thinking_delta", thinking=text)

    def delta(self, text: str, finish_reason: str | None, stop_reason: object) -> bytes:
        if not text:
            return b""
        start = b"" if self._open == "text" else self._start({"type": "text", "text": ""})
        return start + self._delta(type="text_delta", text=text)

    def calls(self, calls: Sequence[ToolCall]) -> bytes:
        self._has_calls = bool(calls)
        return b"".join(
            self._start({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            + self._delta(type="input_json_delta", partial_json=call.arguments)
            for call in calls
        )

    def end(self, finish_reason: str, stop_reason: object, usage: ReplyUsage) -> bytes:
        last = sse.named_event({"type": "message_stop"})
        if self.finish_reason:
            return last
        sequence = stop_reason if isinstance(stop_reason, str) and not self._has_calls else None
        reason = "tool_use" if self._has_calls else "stop_sequence" if sequence else "end_turn"
        ending = {"stop_reason": "max_tokens" if finish_reason == "length" else reason, "stop_sequence": sequence}
        counts = dict.fromkeys(self._early_counts, 0) | {
            "input_tokens": usage.prompt_tokens - (usage.cached_tokens or 0),
            "output_tokens": usage.output_tokens,
        }
        if usage.cached_tokens is not None:
            counts["cache_read_input_tokens"] = usage.cached_tokens
        return self._stop() + sse.named_event({"type": "message_delta", "delta": ending, "usage": counts}) + last

    def _read(self, event: Event) -> None:
        match event:
            case {"type": "message_start", "message": {"usage": dict(counts)}}:
                self._early_counts = [key for key, count in counts.items() if key.endswith("_tokens") and count]
            case {"type": "message_start" | "ping"}:
                pass
            case {"type": "content_block_start", "content_block": {"type": "tool_use"}}:
                raise NotContinuable(CALL_WAS_SENT)
            case {"type": "content_block_start", "content_block": {"type": "text" | "thinking" as kind}}:
                self._index, self._open, self._is_signed = event["index"], kind, False
            case {"type": "content_block_delta", "delta": {"type": "text_delta", "text": str(text)}}:
                self.sent.add_text(text)
            case {"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": str(text)}}:
                self.sent.add_reasoning(text)
            case {"type": "content_block_delta", "delta": {"type": "signature_delta"}}:
                self._is_signed = True
            case {"type": "content_block_stop"}:
                self._open = None
            case {"type": "message_delta"}:
                self.finish_reason = "stop"
            case _:
                raise NotContinuable("it held something other than text and thinking")

    def _start(self, block: Event) -> bytes:
        stop = self._stop()
        self._index, self._open, self._is_signed = self._index + 1, block["type"], False
        return stop + sse.named_event({"type": "content_block_start", "index": self._index, "content_block": block})

    def _delta(self, **delta: str) -> bytes:
        return sse.named_event({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _stop(self) -> bytes:
        kind, self._open = self._open, None
        if kind is None:
            return b""
        stop = sse.named_event({"type": "content_block_stop", "index": self._index})
        if kind != "thinking" or self._is_signed:
            return stop
        # The API requires a signature, and no engine checks the one that comes back.
        return self._delta(type="signature_delta", signature=secrets.token_hex(16)) + stop
