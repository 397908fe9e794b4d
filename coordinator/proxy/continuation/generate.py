"""Continues a stream of /generate."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from coordinator.proxy.continuation.stream_writer import (
    Event,
    NotContinuable,
    Original,
    ReplyUsage,
    StreamWriter,
)
from coordinator.proxy.http import sse

MOST_EARLY_IDS = 8
"""How far an engine's ids are taken to run ahead of its text, at most. A character has up to four bytes."""


class GenerateWriter(StreamWriter):
    """Writes events that each hold all the output so far, or only what is new if the stream began that way."""

    def __init__(self, original: Original, events: Sequence[Event]) -> None:
        texts = [event["text"] for event in events]
        self._is_cumulative = all(later.startswith(earlier) for earlier, later in pairwise(texts))
        if self._is_cumulative and len(set(texts) - {""}) < 2:
            raise NotContinuable("too little had been sent to tell whether its events are cumulative")
        self._last = events[-1]
        self._encode = original.encode
        self._held = ""
        self._early_ids: list[int] = []
        """Those that an incremental stream has had ahead of their text."""
        self._early_text = ""
        """The part of their text that it has had."""
        self.sent_text = texts[-1] if self._is_cumulative else "".join(texts)
        ids = [event.get("output_ids") or () for event in events]
        self.sent_ids = ids[-1] if self._is_cumulative else [token for some in ids for token in some]
        finish = self._last["meta_info"].get("finish_reason")
        self.finish_reason = finish and finish["type"]

    def delta(self, text: str, finish_reason: str | None, stop_reason: object) -> bytes:
        if finish_reason:
            self._held = text  # It goes out with the final counts, which come after it.
        return self._event(text, {}) if text and not finish_reason else b""

    def end(self, finish_reason: str, stop_reason: object, usage: ReplyUsage) -> bytes:
        if self.finish_reason:
            return sse.DONE
        detail = {"length": usage.output_tokens} if finish_reason == "length" else {"matched": stop_reason}
        counts = {"finish_reason": {"type": finish_reason, **detail}, "completion_tokens": usage.output_tokens}
        return self._event(self._held, counts) + sse.DONE

    def match_ids_to_text(self, decode: Callable[[Sequence[int]], str]) -> None:
        """Text lags behind the ids in the middle of a character. The next engine goes on from the text."""
        ids, text = list(self.sent_ids), self.sent_text
        if not ids or self.finish_reason:
            return
        ends = range(len(ids), max(len(ids) - MOST_EARLY_IDS, 0) - 1, -1)
        kept = next((end for end in ends if text.startswith(decode(ids[:end]))), 0)
        rest = text[len(decode(ids[:kept])) :]
        self.sent_ids = ids[:kept] + (self._encode(rest) if rest else [])
        if self._is_cumulative:
            meta = self._last["meta_info"] | {"completion_tokens": len(self.sent_ids)}
            self._last = self._last | {"output_ids": self.sent_ids, "meta_info": meta}
        elif 0 < len(ids) - kept <= MOST_EARLY_IDS:
            self._early_ids, self._early_text = ids[kept:], rest

    def _unsent_ids(self, text: str) -> list[int]:
        """Ids that came early cannot be taken back. They are not repeated if the next engine writes the same."""
        early, self._early_ids = self._early_ids, []
        if early and (ids := self._encode(self._early_text + text))[: len(early)] == early:
            return ids[len(early) :]
        return self._encode(text)

    def _event(self, text: str, meta: Event) -> bytes:
        last, ids = self._last, self._unsent_ids(text)
        new: Event = {"text": text} | ({"output_ids": ids} if "output_ids" in last else {})
        if self._is_cumulative:
            new = {key: last[key] + value for key, value in new.items()}
        counted = {"completion_tokens": last["meta_info"].get("completion_tokens", 0) + len(ids)}
        self._last = last | new | {"meta_info": last["meta_info"] | counted | meta}
        return sse.data_event(self._last)
