"""Continues a stream of /v1/chat/completions."""

from coordinator.proxy.continuation.completions import CompletionsWriter
from coordinator.proxy.continuation.stream_writer import (
    Event,
    NotContinuable,
)


class ChatWriter(CompletionsWriter):
    """Writes a chat's chunks, which differ from a completion's only in where they keep their text."""

    def _text_of(self, choice: Event) -> str:
        delta = choice["delta"]
        if any(value for key, value in delta.items() if key not in ("role", "content")):
            raise NotContinuable("the engine was parsing tool calls or reasoning out of it")
        return delta.get("content") or ""

    def _content(self, text: str) -> Event:
        return {"delta": {"content": text}}
