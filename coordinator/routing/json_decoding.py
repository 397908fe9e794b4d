"""Builds a large JSON text's values a few milliseconds at a time, by cutting it at the commas of its outline.

A thread would not do: a decoder holds the interpreter's lock from its first byte to its last.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Generator
from typing import Any

import msgspec

from coordinator.routing.dense_members import Unbuilt, dense_members
from coordinator.routing.json_outline import LONG_STRING_BYTES, Outline, invalid_json, too_large
from coordinator.routing.json_strings import MAX_TEXT_BYTES, decode_string

STEP_MARKS = 1 << 13
STEP_BYTES = 1 << 20
LENIENT_BYTES = 256 << 10
"""Up to this size a text may be in UTF-16 or UTF-32, or hold encoded surrogates, which are slow to read."""
_RETRIED_BYTES = 4 << 20
"""Only megabytes of white space or digits make a run longer, and the second decoder is slow."""
_SHORT_VALUE_BYTES = 6
_MAX_SHARED_VALUES = 1 << 14
_colon = re.compile(rb"\s*+:").match

# msgspec's own reader of floats takes 9 microseconds for some, such as 2.47032822920623272088284396434e-324.
_decode = msgspec.json.Decoder(float_hook=float).decode


def decode(text: bytes, offset: int = 0) -> Any:
    """In one go. `offset` is where the text stands in its body. Raises RoutingError."""
    try:
        try:
            return _decode(text)
        except (msgspec.DecodeError, UnicodeDecodeError):
            if len(text) > _RETRIED_BYTES:
                raise
            # The engines parse with the standard library, which also takes NaN and lone surrogates.
            return json.loads(text.decode(errors="surrogatepass" if len(text) <= LENIENT_BYTES else "strict"))
    except (ValueError, msgspec.DecodeError) as error:
        raise invalid_json(f"{error}, counting from byte {offset}" if offset else str(error)) from None


class StepDecoder:
    """Decodes one outlined text. A string too large for memory stays `msgspec.Raw`, and a dense member `Unbuilt`."""

    def __init__(self, text: bytes, outline: Outline) -> None:
        """Raises RoutingError."""
        self.is_whole = True
        """False once anything has been left in one of those forms."""
        self._text = text
        self._view = memoryview(text)
        self._outline = outline
        self._dense_starts = {outline.member_bounds[member] for member in dense_members(outline, len(text))}
        self._shared: dict[type, dict[object, object]] = {int: {}, float: {}, str: {}}

    def steps(self) -> Generator[None, None, Any]:
        """Yields between steps, and returns the value. Raises RoutingError."""
        offsets, view = self._outline.offsets, self._view
        if len(offsets) <= STEP_MARKS and len(view) <= STEP_BYTES and not self._dense_starts:
            return decode(self._text)
        if any(_colon(view, closing + 1) for _, closing in self._outline.long_strings):
            raise too_large(f"a key of more than {LONG_STRING_BYTES} bytes")
        self._decode_parts(0, view[: offsets[0]], b"{}", view[int(offsets[-1]) + 1 :])
        return (yield from self._container(0, len(offsets) - 1, 1))

    def _container(self, first: int, last: int, depth: int, keep: bool = True) -> Generator[None, None, Any]:
        """The list or object between two marks. It is valid if each run of its entries is, between its brackets.

        Without `keep`, all is checked but only a list's first run is returned, and only if that fits in a step.
        """
        offsets, view = self._outline.offsets, self._view
        opening, closing = (bytes([view[offsets[mark]]]) for mark in (first, last))
        if opening not in b"[{":
            raise invalid_json(f"byte {offsets[first]} is out of place")
        whole: Any = [] if opening == b"[" else {}
        begin = first
        while begin < last:
            yield
            end, is_one_large_entry = self._end_of_run(begin, last, depth)
            start, stop = int(offsets[begin]) + 1, int(offsets[end])
            if is_one_large_entry and (span := self._large_value(begin, end)):
                run = self._decode_parts(start, opening, view[start : span[0]], b"[]", view[span[1] : stop], closing)
                if end == begin + 1:
                    value = yield from self._string(*span)
                elif start - 1 in self._dense_starts:
                    value = yield from self._unbuilt(begin + 1, end - 1)
                else:
                    value = yield from self._container(begin + 1, end - 1, depth + 1, keep)
                run = [value] if opening == b"[" else dict.fromkeys(run, value)
            else:
                run = self._decode_parts(start, opening, view[start:stop], closing)
                # Not the numbers of a smaller body: it costs more than decoding, and token ids are about this short.
                is_short = keep and stop - start < _SHORT_VALUE_BYTES * (end - begin)
                if is_short and (len(view) > STEP_BYTES or self._text.find(b'"', start, stop) >= 0):
                    self._share_values(run)
            if not run and (begin, end) != (first, last):
                raise invalid_json(f"a value is missing at byte {start}")
            if opening == b"[" and (keep or (begin == first and not is_one_large_entry)):
                whole += run
            elif keep:
                whole.update(run)
            begin = end
        return whole

    def _string(self, start: int, stop: int) -> Generator[None, None, Any]:
        if (string := (yield from decode_string(self._view[start + 1 : stop - 1], decode, start))) is not None:
            return string
        self.is_whole = False
        return msgspec.Raw(self._view[start:stop])

    def _unbuilt(self, first: int, last: int) -> Generator[None, None, Unbuilt]:
        """A member's list or object between two marks."""
        self.is_whole, offsets = False, self._outline.offsets
        start = yield from self._container(first, last, 2, keep=False)
        entries = 1 + int((self._outline.comma_depths[first:last] == 2).sum())
        return Unbuilt(self._view[offsets[first] : int(offsets[last]) + 1], entries, list(start))

    def _end_of_run(self, begin: int, last: int, depth: int) -> tuple[int, bool]:
        """The mark after as many entries as fit in a step; and whether even the first of them does not fit."""
        offsets, comma_depths = self._outline.offsets, self._outline.comma_depths
        if depth == 1 and self._dense_starts:
            # One member at a time, so that no run takes in a dense one.
            bounds = self._outline.member_bounds
            end = int(offsets.searchsorted(offsets.dtype.type(bounds[bisect_right(bounds, int(offsets[begin]))])))
            return end, True
        ahead = offsets[begin + 1 : min(begin + STEP_MARKS, last) + 1]
        reach = begin + int((ahead - offsets[begin]).searchsorted(STEP_BYTES))
        if reach == last:
            return last, False
        if len(commas := (comma_depths[begin + 1 : reach + 1] == depth).nonzero()[0]):
            return begin + 1 + int(commas[-1]), False
        is_comma = comma_depths[reach + 1 : last] == depth
        return reach + 1 + int(is_comma.argmax()) if is_comma.any() else last, True

    def _large_value(self, begin: int, end: int) -> tuple[int, int] | None:
        """The bytes of the container or long string in the entry between two marks."""
        offsets = self._outline.offsets
        if end > begin + 1:
            if end == begin + 2:
                raise invalid_json(f"byte {offsets[begin + 1]} is out of place")
            return int(offsets[begin + 1]), int(offsets[end - 1]) + 1
        for opening, closing in self._outline.long_strings:
            if offsets[begin] < opening < offsets[end]:
                return opening, closing + 1
        return None

    def _decode_parts(self, offset: int, *parts: bytes | memoryview) -> Any:
        if sum(map(len, parts)) > MAX_TEXT_BYTES + STEP_BYTES:
            raise too_large(f"a number or white space of more than {MAX_TEXT_BYTES} bytes")
        return decode(b"".join(parts), offset)

    def _share_values(self, run: Any) -> None:
        """A number takes 40 bytes of memory and a string 72, however short. But short ones are few, so they repeat."""
        shared, containers = self._shared, [run]
        for seen in shared.values():
            if len(seen) > _MAX_SHARED_VALUES:
                seen.clear()
        for container in containers:
            for key, value in enumerate(container) if type(container) is list else container.items():
                if (kind := type(value)) in shared:
                    container[key] = shared[kind].setdefault(value, value)
                elif kind is list or kind is dict:
                    containers.append(value)
