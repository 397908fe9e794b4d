"""Continues a stream of /v1/responses."""

from collections.abc import Sequence

from coordinator.proxy.continuation.stream_writer import (
    Event,
    Original,
    StreamWriter,
    Usage,
    require_only,
)
from coordinator.proxy.http import sse


class ResponsesWriter(StreamWriter):
    """Writes the rest of a response's one text part, numbering its events on from the last that was sent."""

    _DELTA = "response.output_text.delta"

    def __init__(self, original: Original, events: Sequence[Event]) -> None:
        preamble = ("response.created", "response.in_progress", "response.output_item.added")
        require_only(events, *preamble, "response.content_part.added", self._DELTA)
        deltas = [event for event in events if event["type"] == self._DELTA]
        self._response = dict(events[0]["response"])
        self._place = {key: deltas[-1][key] for key in ("item_id", "output_index", "content_index")}
        self._sends_incomplete = original.profile.sends_incomplete
        self._sequence = int(events[-1].get("sequence_number") or 0)
        self.sent_text = "".join(event["delta"] for event in deltas)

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
        last = f"response.{response['status']}" if self._sends_incomplete else "response.completed"
        return (
            self._event("response.output_text.done", **self._place, text=whole_text, logprobs=[])
            + self._event("response.content_part.done", **self._place, part=part)
            + self._event("response.output_item.done", output_index=self._place["output_index"], item=item)
            + self._event(last, response=response)
        )

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence += 1
        return sse.named_event({"type": kind, "sequence_number": self._sequence, **fields})
