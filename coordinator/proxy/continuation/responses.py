"""Continues a stream of /v1/responses."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from coordinator.proxy.continuation.chat_writer import CALL_WAS_SENT, ChatApiWriter, SentOutput, ToolCall
from coordinator.proxy.continuation.stream_writer import Event, NotContinuable, Original, ReplyUsage
from coordinator.proxy.http import sse
from engine_adapters.chat.response_calls import call_item


class _Part(NamedTuple):
    """One of the ways in which an item's text is streamed."""

    type: str
    text_events: str
    """The name of the events that carry the text, before ".delta" or ".done"."""
    part_events: str
    """The name of those around them, before ".added" or ".done"."""
    list_key: str
    """Where the item keeps its parts."""

    def holding(self, text: str) -> Event:
        return {"type": self.type, "text": text} | ({"annotations": []} if self is _TEXT else {})


_TEXT = _Part("output_text", "response.output_text", "response.content_part", "content")
_REASONING = _Part("reasoning_text", "response.reasoning_text", "response.content_part", "content")
_SUMMARY = _Part("summary_text", "response.reasoning_summary_text", "response.reasoning_summary_part", "summary")
_ITEM_PARTS = {"message": _TEXT, "reasoning": _REASONING}
_CALL_STREAMS = {
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}
"""By the type of a call's item, the name of the events that stream it and the field that they fill."""


@dataclass
class _OpenItem:
    """A message or reasoning item that is not done, and how far its one part has got."""

    item: Event
    part: _Part
    part_index: int = 0
    pieces: list[str] = field(default_factory=list)
    part_is_open: bool = False
    text_is_done: bool = False


class ResponsesWriter(ChatApiWriter):
    """Goes on with a response's open item, adds those that follow, and numbers its events on from the last sent."""

    def __init__(self, original: Original, events: Sequence[Event]) -> None:
        self.sent = SentOutput()
        self._original = original
        self._response = dict(events[0]["response"])
        self._sequence = int(events[-1].get("sequence_number") or 0)
        self._done: list[Event] = []
        self._open: _OpenItem | None = None
        for event in events:
            self._read(event)
        self.sent_text = self.sent.text

    def reasoning(self, text: str) -> bytes:
        return self._write({"type": "reasoning", "summary": []}, "rs", text)

    def delta(self, text: str, finish_reason: str | None, stop_reason: object) -> bytes:
        return self._write({"type": "message", "role": "assistant", "content": []}, "msg", text) if text else b""

    def calls(self, calls: Sequence[ToolCall]) -> bytes:
        return self._close() + b"".join(map(self._call, calls)) if calls else b""

    def end(self, finish_reason: str, stop_reason: object, usage: ReplyUsage) -> bytes:
        closing = self._close()
        reasoning_tokens = len(self._original.encode(reasoning)) if (reasoning := self.sent.reasoning) else 0
        counts = usage.openai("input_tokens", "output_tokens")
        counts.setdefault("input_tokens_details", {"cached_tokens": 0})
        counts["output_tokens_details"] = {"reasoning_tokens": min(reasoning_tokens, usage.output_tokens)}
        response = self._response | {"status": "completed", "output": self._done, "usage": counts}
        if finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        last = response["status"] if self._original.profile.sends_incomplete else "completed"
        return closing + self._event(f"response.{last}", response=response)

    def _read(self, event: Event) -> None:
        name, _, step = event["type"].rpartition(".")
        current = self._open
        if name == "response" and step in ("created", "in_progress"):
            return
        if name == "response.output_item":
            item = event["item"]
            if item["type"] not in _ITEM_PARTS:
                raise NotContinuable(CALL_WAS_SENT)
            if event["output_index"] != len(self._done):
                raise ValueError("items are out of order")
            self._open = _OpenItem(item, _ITEM_PARTS[item["type"]]) if step == "added" else None
            self._done += [item] * (step == "done")
        elif current is not None and name.endswith("_part"):
            if step == "added" and current.pieces:
                raise NotContinuable("one of its items had several parts")
            part = _SUMMARY if name == _SUMMARY.part_events else current.part
            # Older vLLM has a name of its own for the events around reasoning.
            current.part = part if name == part.part_events else part._replace(part_events=name)
            current.part_index = event.get(f"{part.list_key}_index", 0)
            current.part_is_open = step == "added"
        elif current is not None and name == current.part.text_events:
            current.text_is_done = step == "done"
            if step == "delta":
                current.pieces.append(event["delta"])
                (self.sent.add_text if current.part is _TEXT else self.sent.add_reasoning)(event["delta"])
        else:
            raise NotContinuable("it held something other than text and reasoning")

    def _write(self, empty_item: Event, id_prefix: str, text: str) -> bytes:
        events, current = b"", self._open
        if current is None or current.item["type"] != empty_item["type"] or current.text_is_done:
            events = self._close()
            item = {"id": f"{id_prefix}_{secrets.token_hex(16)}", **empty_item, "status": "in_progress"}
            self._open = current = _OpenItem(item, _ITEM_PARTS[item["type"]])
            events += self._event("response.output_item.added", output_index=len(self._done), item=item)
        part = current.part
        if not (current.part_is_open or current.pieces):
            current.part_is_open = True
            events += self._part_event(current, f"{part.part_events}.added", part=part.holding(""))
        current.pieces.append(text)
        return events + self._text_event(current, "delta", delta=text)

    def _close(self) -> bytes:
        """Those of the open item's last events that the client has not had."""
        current, self._open = self._open, None
        if current is None:
            return b""
        events, item = b"", current.item | {"status": "completed"}
        if current.pieces or current.part_is_open or current.text_is_done:
            whole = current.part.holding("".join(current.pieces))
            item[current.part.list_key] = [whole]
            if not current.text_is_done:
                events += self._text_event(current, "done", text=whole["text"])
            if current.part_is_open:
                events += self._part_event(current, f"{current.part.part_events}.done", part=whole)
        return events + self._item_done(item)

    def _call(self, call: ToolCall) -> bytes:
        called = call_item(dict(self._original.body), self._original.dialect, call.name, call.arguments)
        status = "completed" if sse.is_json(call.arguments) else "incomplete"
        item = {"id": f"fc_{secrets.token_hex(16)}", "call_id": call.id, **called, "status": status}
        name, key = _CALL_STREAMS.get(item["type"], (None, ""))
        place = {"output_index": len(self._done)}
        begun = item | {"status": "in_progress"} | ({key: ""} if name else {})
        events = self._event("response.output_item.added", **place, item=begun)
        if name:
            events += self._event(f"{name}.delta", **place, item_id=item["id"], delta=item[key])
            events += self._event(f"{name}.done", **place, item_id=item["id"], name=item["name"], **{key: item[key]})
        return events + self._item_done(item)

    def _item_done(self, item: Event) -> bytes:
        self._done.append(item)
        return self._event("response.output_item.done", output_index=len(self._done) - 1, item=item)

    def _text_event(self, current: _OpenItem, step: str, **fields: object) -> bytes:
        fields |= {"logprobs": []} if current.part is _TEXT else {}
        return self._part_event(current, f"{current.part.text_events}.{step}", **fields)

    def _part_event(self, current: _OpenItem, kind: str, **fields: object) -> bytes:
        place = {"item_id": current.item["id"], "output_index": len(self._done)}
        return self._event(kind, **place, **{f"{current.part.list_key}_index": current.part_index}, **fields)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        self._sequence += 1
        return sse.named_event({"type": kind, "sequence_number": self._sequence, **fields})
