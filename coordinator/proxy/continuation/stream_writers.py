"""Writes the rest of a broken stream in the API, and under the id, that its beginning had."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from coordinator.proxy.http import sse
from engine_adapters import reply_fields
from engine_adapters.profile import Route

Event = dict[str, Any]


class NotContinuable(Exception):
    """The text says why, and is shown to the client."""


class Usage(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None

    def openai(self, input_key: str = "prompt_tokens", output_key: str = "completion_tokens") -> Event:
        usage: Event = {input_key: self.prompt_tokens, output_key: self.output_tokens}
        usage["total_tokens"] = self.prompt_tokens + self.output_tokens
        if self.cached_tokens is not None:
            usage[f"{input_key}_details"] = {"cached_tokens": self.cached_tokens}
        return usage


class StreamWriter(Protocol):
    sent_text: str
    """What the client had been sent when the stream broke."""
    finish_reason: str | None
    """Set if the client had been sent that too."""

    def delta(self, text: str, finish_reason: str | None, stop_reason: object) -> bytes: ...

    def end(self, whole_text: str, finish_reason: str, stop_reason: object, usage: Usage) -> bytes: ...


def wrapper_for(route: Route, body: Event, events: Sequence[Event], encode: Callable[[str], list[int]]) -> StreamWriter:
    if any(map(reply_fields.closes_as_aborted, events)):
        raise NotContinuable("the engine had already closed it")
    try:
        if route == "messages":
            return MessagesWriter(events)
        if route == "responses":
            return ResponsesWriter(events)
        if route == "generate":
            return GenerateWriter(events, encode)
        return ChunkWriter(route == "chat", body, events)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise NotContinuable("its events have an unexpected form") from None


class ChunkWriter:
    """Completions and chat."""

    def __init__(self, is_chat: bool, body: Event, events: Sequence[Event]) -> None:
        self._is_chat = is_chat
        self._head = {key: events[0][key] for key in ("id", "object", "created", "model") if key in events[0]}
        usage_was_sent = any(event.get("usage") and not event["choices"] for event in events)
        self._owes_usage = bool((body.get("stream_options") or {}).get("include_usage")) and not usage_was_sent
        choices = [choice for event in events for choice in event["choices"]]
        self.finish_reason = next((choice["finish_reason"] for choice in choices if choice.get("finish_reason")), None)
        if not is_chat:
            self.sent_text = "".join(choice["text"] for choice in choices)
            return
        deltas = [choice["delta"] for choice in choices]
        if any(value for delta in deltas for key, value in delta.items() if key not in ("role", "content")):
            raise NotContinuable("the engine was parsing tool calls or reasoning out of it")
        self.sent_text = "".join(delta.get("content") or "" for delta in deltas)

    def delta(self, text: str, finish_reason: str | None, stop_reason: object) -> bytes:
        choice: Event = {"index": 0, "delta": {"content": text}} if self._is_chat else {"index": 0, "text": text}
        choice |= {"logprobs": None, "finish_reason": finish_reason}
        if finish_reason:
            choice["stop_reason"] = stop_reason
        return sse.data_event(self._head | {"choices": [choice]})

    def end(self, whole_text: str, finish_reason: str, stop_reason: object, usage: Usage) -> bytes:
        if not self._owes_usage:
            return sse.DONE
        return sse.data_event(self._head | {"choices": [], "usage": usage.openai()}) + sse.DONE


class MessagesWriter:
    def __init__(self, events: Sequence[Event]) -> None:
        _require_only(events, "message_start", "ping", "content_block_start", "content_block_delta")
        deltas = [event for event in events if event["type"] == "content_block_delta"]
        if any(event["delta"]["type"] != "text_delta" for event in deltas):
            raise NotContinuable("the engine was parsing tool calls or reasoning out of it")
        self._index = deltas[-1]["index"]
        self.sent_text = "".join(event["delta"]["text"] for event in deltas)
        self.finish_reason: str | None = None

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


class ResponsesWriter:
    _DELTA = "response.output_text.delta"

    def __init__(self, events: Sequence[Event]) -> None:
        preamble = ("response.created", "response.in_progress", "response.output_item.added")
        _require_only(events, *preamble, "response.content_part.added", self._DELTA)
        deltas = [event for event in events if event["type"] == self._DELTA]
        self._response = dict(events[0]["response"])
        self._place = {key: deltas[-1][key] for key in ("item_id", "output_index", "content_index")}
        self._sequence = int(events[-1].get("sequence_number") or 0)
        self.sent_text = "".join(event["delta"] for event in deltas)
        self.finish_reason: str | None = None

    def delta(self, text: str, finish_reason: str | None, stop_reason: object) -> bytes:
        return self._event(self._DELTA, **self._place, delta=text, logprobs=[]) if text else b""

    def end(self, whole_text: str, finish_reason: str, stop_reason: object, usage: Usage) -> bytes:
        part = {"type": "output_text", "text": whole_text, "annotations": []}
        item = {"id": self._place["item_id"], "type": "message", "role": "assistant", "status": "completed"}
        item["content"] = [part]
        counts = usage.openai("input_tokens", "output_tokens") | {"output_tokens_details": {"reasoning_tokens": 0}}
        response = self._response | {"status": "completed", "output": [item], "usage": counts}
        if finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return (
            self._event("response.output_text.done", **self._place, text=whole_text, logprobs=[])
            + self._event("response.content_part.done", **self._place, part=part)
            + self._event("response.output_item.done", output_index=self._place["output_index"], item=item)
            + self._event("response.completed", response=response)
        )

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence += 1
        return sse.named_event({"type": kind, "sequence_number": self._sequence, **fields})


class GenerateWriter:
    """Each event holds all the output so far, or with a server flag only what is new."""

    def __init__(self, events: Sequence[Event], encode: Callable[[str], list[int]]) -> None:
        texts = [event["text"] for event in events]
        self._is_cumulative = all(later.startswith(earlier) for earlier, later in pairwise(texts))
        if self._is_cumulative and len(set(texts) - {""}) < 2:
            raise NotContinuable("too little had been sent to tell whether its events are cumulative")
        self._last = events[-1]
        self._encode = encode
        self._held = ""
        self.sent_text = texts[-1] if self._is_cumulative else "".join(texts)
        finish = self._last["meta_info"].get("finish_reason")
        self.finish_reason: str | None = finish and finish["type"]

    def delta(self, text: str, finish_reason: str | None, stop_reason: object) -> bytes:
        if finish_reason:
            self._held = text  # It goes out with the final counts, which come after it.
        return self._event(text, {}) if text and not finish_reason else b""

    def end(self, whole_text: str, finish_reason: str, stop_reason: object, usage: Usage) -> bytes:
        if self.finish_reason:
            return sse.DONE
        detail = {"length": usage.output_tokens} if finish_reason == "length" else {"matched": stop_reason}
        counts = {"finish_reason": {"type": finish_reason, **detail}, "completion_tokens": usage.output_tokens}
        return self._event(self._held, counts) + sse.DONE

    def _event(self, text: str, meta: Event) -> bytes:
        last, ids = self._last, self._encode(text)
        new: Event = {"text": text} | ({"output_ids": ids} if "output_ids" in last else {})
        if self._is_cumulative:
            new = {key: last[key] + value for key, value in new.items()}
        counted = {"completion_tokens": last["meta_info"].get("completion_tokens", 0) + len(ids)}
        self._last = last | new | {"meta_info": last["meta_info"] | counted | meta}
        return sse.data_event(self._last)


def _require_only(events: Sequence[Event], *kinds: str) -> None:
    if any(event["type"] not in kinds for event in events):
        raise NotContinuable("it had gone beyond one block of plain text")
