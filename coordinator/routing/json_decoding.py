"""Builds a large JSON text's values a few milliseconds at a time, by cutting it at the commas of its outline.

A thread would not do: a decoder holds the interpreter's lock from its first byte to its last.
"""

import json
from collections.abc import Generator
from typing import Any

import msgspec

from coordinator.routing.json_outline import LONG_STRING_BYTES, Outline, invalid_json, too_large

STEP_MARKS = 1 << 14
STEP_BYTES = 1 << 20
LENIENT_BYTES = 256 << 10
"""Up to this size a text may be in UTF-16 or UTF-32, or hold encoded surrogates, which are slow to read."""
_SHORT_NUMBER_BYTES = 5

# msgspec's own reader of floats takes 9 microseconds for some, such as 2.47032822920623272088284396434e-324.
_decode = msgspec.json.Decoder(float_hook=float).decode


def decode(text: bytes, offset: int = 0) -> Any:
    """In one go. `offset` is where the text stands in its body. Raises RoutingError."""
    try:
        try:
            return _decode(text)
        except (msgspec.DecodeError, UnicodeDecodeError):
            # The engines parse with the standard library, which also takes NaN and lone surrogates.
            return json.loads(text.decode(errors="surrogatepass" if len(text) <= LENIENT_BYTES else "strict"))
    except ValueError as error:
        raise invalid_json(f"{error}, counting from byte {offset}" if offset else str(error)) from None


class StepDecoder:
    """Decodes one outlined text. A string over LONG_STRING_BYTES is left unread, as `msgspec.Raw`."""

    def __init__(self, text: bytes, outline: Outline) -> None:
        self._text = text
        self._view = memoryview(text)
        self._outline = outline
        self._numbers: dict[type, dict[float, float]] = {int: {}, float: {}}

    def steps(self) -> Generator[None, None, Any]:
        """Yields between steps, and returns the value. Raises RoutingError."""
        offsets, view = self._outline.offsets, self._view
        if len(offsets) <= STEP_MARKS and len(view) <= STEP_BYTES:
            return decode(self._text)
        self._decode_parts(0, view[: offsets[0]], b"{}", view[int(offsets[-1]) + 1 :])
        return (yield from self._container(0, len(offsets) - 1, 1))

    def _container(self, first: int, last: int, depth: int) -> Generator[None, None, Any]:
        """The list or object between two marks. It is valid if each run of its entries is, between its brackets."""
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
                if end > begin + 1:
                    value = yield from self._container(begin + 1, end - 1, depth + 1)
                else:
                    value = msgspec.Raw(view[span[0] : span[1]])
                run = [value] if opening == b"[" else dict.fromkeys(run, value)
            else:
                run = self._decode_parts(start, opening, view[start:stop], closing)
            if not run and (begin, end) != (first, last):
                raise invalid_json(f"a value is missing at byte {start}")
            if opening == b"{":
                whole.update(run)
            elif len(view) > STEP_BYTES and stop - start < _SHORT_NUMBER_BYTES * len(run):
                # Not in a smaller body: it costs more than decoding, and real token ids are about this short.
                whole += self._shared(run)
            else:
                whole += run
            begin = end
        return whole

    def _end_of_run(self, begin: int, last: int, depth: int) -> tuple[int, bool]:
        """The mark after as many entries as fit in a step; and whether even the first of them does not fit."""
        offsets, comma_depths = self._outline.offsets, self._outline.comma_depths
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
            if offsets[begin] < opening < offsets[end] and self._text.find(b":", closing, offsets[end]) < 0:
                return opening, closing + 1
        return None

    def _decode_parts(self, offset: int, *parts: bytes | memoryview) -> Any:
        if sum(map(len, parts)) > LONG_STRING_BYTES + STEP_BYTES:
            raise too_large(f"a key, a number or white space of more than {LONG_STRING_BYTES} bytes")
        return decode(b"".join(parts), offset)

    def _shared(self, run: list[Any]) -> list[Any]:
        """A number takes 40 bytes of memory, however short its text is. But short numbers are few, so they repeat."""
        numbers = self._numbers
        return [numbers[type(each)].setdefault(each, each) if type(each) in numbers else each for each in run]
