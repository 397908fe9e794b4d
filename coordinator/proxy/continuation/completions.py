"""Continues a stream of /v1/completions."""

from collections.abc import Sequence

from coordinator.proxy.continuation.stream_writer import (
    Event,
    Original,
    ReplyUsage,
    StreamWriter,
)
from coordinator.proxy.http import sse


class CompletionsWriter(StreamWriter):
    """Writes chunks of one choice, then the usage if the client asked for it."""

    def __init__(self, original: Original, events: Sequence[Event]) -> None:
        self._head = {key: events[0][key] for key in ("id", "object", "created", "model") if key in events[0]}
        usage_was_sent = any(event.get("usage") and not event["choices"] for event in events)
        self._owes_usage = bool((original.body.get("stream_options") or {}).get("include_usage")) and not usage_was_sent
        choices = [choice for event in events for choice in event["choices"]]
        self.finish_reason = next((choice["finish_reason"] for choice in choices if choice.get("finish_reason")), None)
        self.sent_text = "".join(map(self._read, choices))

    def delta(self, text: str, finish_reason: str | None, stop_reason: object) -> bytes:
        ending = {"finish_reason": finish_reason, "stop_reason": stop_reason} if finish_reason else {}
        return self._chunk(self._content(text) | ending)

    def end(self, finish_reason: str, stop_reason: object, usage: ReplyUsage) -> bytes:
        if not self._owes_usage:
            return sse.DONE
        return sse.data_event(self._head | {"choices": [], "usage": usage.openai()}) + sse.DONE

    def _chunk(self, choice: Event) -> bytes:
        whole = {"index": 0, "logprobs": None, "finish_reason": None} | choice
        return sse.data_event(self._head | {"choices": [whole]})

    def _read(self, choice: Event) -> str:
        """Takes in a choice that the client was sent, and returns its text."""
        text: str = choice["text"]
        return text

    def _content(self, text: str) -> Event:
        return {"text": text}
