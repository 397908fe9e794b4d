"""Continues a stream of /v1/chat/completions."""

from collections.abc import Sequence

from coordinator.proxy.continuation.chat_writer import CALL_WAS_SENT, ChatApiWriter, SentOutput, ToolCall
from coordinator.proxy.continuation.completions import CompletionsWriter
from coordinator.proxy.continuation.stream_writer import Event, NotContinuable, Original

_REASONING_KEYS = ("reasoning", "reasoning_content")
"""Engines use either, or both at once."""


def reasoning_in(delta: Event) -> str:
    return next(filter(None, map(delta.get, _REASONING_KEYS)), "")


class ChatWriter(CompletionsWriter, ChatApiWriter):
    """Writes a chat's chunks, which differ from a completion's only in what their choice holds."""

    def __init__(self, original: Original, events: Sequence[Event]) -> None:
        self.sent = SentOutput()
        self._reasoning_keys: Sequence[str] = _REASONING_KEYS
        super().__init__(original, events)

    def reasoning(self, text: str) -> bytes:
        return self._chunk({"delta": dict.fromkeys(self._reasoning_keys, text)})

    def calls(self, calls: Sequence[ToolCall]) -> bytes:
        deltas = (
            {"index": index, "id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (call_id, name, arguments) in enumerate(calls)
        )
        return b"".join(self._chunk({"delta": {"tool_calls": [delta]}}) for delta in deltas)

    def _read(self, choice: Event) -> str:
        delta = choice["delta"]
        if delta.get("tool_calls"):
            raise NotContinuable(CALL_WAS_SENT)
        if any(value for key, value in delta.items() if key not in ("role", "content", *_REASONING_KEYS)):
            raise NotContinuable("it held something other than text and reasoning")
        if reasoning := reasoning_in(delta):
            self._reasoning_keys = [key for key in _REASONING_KEYS if delta.get(key)]
            self.sent.add_reasoning(reasoning)
        self.sent.add_text(text := delta.get("content") or "")
        return text

    def _content(self, text: str) -> Event:
        return {"delta": {"content": text}}
