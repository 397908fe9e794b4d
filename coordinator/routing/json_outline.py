"""Finds a JSON text's brackets and commas, and holds it to its limits, before any value is built.

Building a value costs a hundred times what finding it does, so this is where a body that is cheap to send and dear to
parse is refused. It reads the bytes as the engine will get them, so nothing can hide under a repeated key.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from coordinator.core.errors import RoutingError

WINDOW_BYTES = 64 << 10
"""How much is read in one step, which can take 40 times as much memory."""
LONG_STRING_BYTES = 1 << 20
MAX_MEMBERS = 4096
VALUES_PER_ITEM = 8
"""An item (a string, key, list or object) takes several times the time and memory of a number."""
FREE_ITEMS = 1 << 16
FREE_CONTAINERS = 1 << 12
BYTES_PER_ITEM = 12
"""Past those counts, a body needs this many bytes for each, which keeps its memory in proportion to its size."""
CONTAINER_WEIGHT = 3
"""A list or an object takes the memory of about this many short strings, each of which weighs 1."""

_QUOTE, _BACKSLASH = b'"\\'
_COMMA, _OPENING, _CLOSING = 1, 2, 3
_KINDS = bytes(_COMMA if c in b"," else _OPENING if c in b"[{" else _CLOSING if c in b"]}" else 0 for c in range(256))
_DEPTH_CHANGES = np.array([0, 0, 1, -1], np.int32)
_USUAL_BACKSLASHES = 8
_FEW_QUOTES = 32

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.integer]


class Outline(NamedTuple):
    """A text's marks: the brackets and commas that are not inside strings."""

    offsets: Offsets
    comma_depths: NDArray[np.int16]
    """For each mark, how many brackets are open around it if it is a comma, else 0."""
    member_bounds: list[int]
    """The offsets of the outermost brackets and of the commas directly inside them."""
    member_weights: list[int]
    """The weight of the strings, keys, lists and objects before each of those."""
    long_strings: list[tuple[int, int]]
    """The offsets of both quotes of each string over LONG_STRING_BYTES."""
    values: int
    bytes_outside_strings: int


def find_outline(text: bytes, max_depth: int, max_values: int) -> Generator[None, None, Outline]:
    """Yields between windows. Raises RoutingError. A text that passes may still be invalid JSON."""
    max_items = min(max_values // VALUES_PER_ITEM, FREE_ITEMS + len(text) // BYTES_PER_ITEM)
    max_containers = FREE_CONTAINERS + len(text) // BYTES_PER_ITEM
    offset_type = np.min_scalar_type(len(text))
    all_offsets, all_comma_depths, member_commas, long_strings = bytearray(), bytearray(), [], []
    member_weights = [CONTAINER_WEIGHT]
    start = depth = values = containers = quote_count = last_quote = bytes_outside_strings = 0
    while start < len(text):
        if start:
            yield
        window = np.frombuffer(text, np.uint8, min(WINDOW_BYTES, len(text) - start), start)
        quotes = _unescaped_quotes(window)
        in_string = quote_count % 2 == 1
        edges = np.concatenate(([-1], quotes, [len(window)]))[int(in_string) :]
        bytes_outside_strings += int((edges[1::2] - edges[:-1:2] - 1).sum())
        weight = quote_count // 2 + containers * CONTAINER_WEIGHT
        if len(quotes):
            if in_string and (closing := start + int(quotes[0])) - last_quote > LONG_STRING_BYTES:
                long_strings.append((last_quote, closing))
            last_quote = start + int(quotes[-1])
            quote_count += len(quotes)
        marks, kinds = _marks(window, edges, in_string)
        if len(marks):
            depths = _DEPTH_CHANGES.take(kinds).cumsum(dtype=np.int32) + depth
            depth = int(depths[-1])
            if depths.max() > max_depth:
                raise RoutingError("json_too_deep", f"the body is nested more than {max_depth} levels deep")
            if depths.min() < 0:
                raise invalid_json("it closes a bracket that is not open")
            values += int(np.count_nonzero(kinds != _CLOSING))
            containers += int(np.count_nonzero(kinds == _OPENING))
            comma_depths = (depths * (kinds == _COMMA)).astype(np.int16)
            all_offsets += (marks + start).astype(offset_type).tobytes()
            all_comma_depths += comma_depths.tobytes()
            if len(commas := (comma_depths == 1).nonzero()[0][:MAX_MEMBERS]):
                member_commas += (marks[commas] + start).tolist()
                strings = (quotes.searchsorted(marks[commas]) + in_string) // 2
                openings = (kinds == _OPENING).nonzero()[0].searchsorted(commas)
                member_weights += (weight + strings + openings * CONTAINER_WEIGHT).tolist()
        if values > max_values:
            raise too_large(f"more than {max_values} values (listen.max_json_values)")
        if containers + quote_count // 2 > max_items:
            raise too_large(f"more than {max_items} strings, lists and objects, the limit for {len(text)} bytes")
        if containers > max_containers:
            raise too_large(f"more than {max_containers} lists and objects, the limit for {len(text)} bytes")
        if len(member_commas) >= MAX_MEMBERS:
            raise too_large(f"more than {MAX_MEMBERS} top-level members")
        start += len(window) + _ends_in_an_escape(window)
    offsets = np.frombuffer(all_offsets, offset_type)
    if not len(offsets) or text[offsets[0]] != ord("{"):
        raise not_an_object()
    if depth or quote_count % 2:
        raise invalid_json("it ends inside a string or with a bracket open")
    bounds = [int(offsets[0]), *member_commas, int(offsets[-1])]
    member_weights.append(quote_count // 2 + containers * CONTAINER_WEIGHT)
    all_marks = offsets, np.frombuffer(all_comma_depths, np.int16)
    return Outline(*all_marks, bounds, member_weights, long_strings, values, bytes_outside_strings)


def invalid_json(why: str) -> RoutingError:
    return RoutingError("invalid_json", f"the body is not valid JSON: {why}")


def not_an_object() -> RoutingError:
    return RoutingError("invalid_json", "the body must be a JSON object")


def too_large(what: str) -> RoutingError:
    return RoutingError("json_too_large", f"the body has {what}")


def _unescaped_quotes(window: Bytes) -> Offsets:
    """Those that follow an even number of backslashes."""
    quotes: Offsets = (window == _QUOTE).nonzero()[0]
    is_kept = np.ones(len(quotes), np.bool_)
    undecided = np.arange(len(quotes))
    for distance in range(1, _USUAL_BACKSLASHES):
        before = quotes.take(undecided) - distance
        undecided = undecided[(window.take(before, mode="clip") == _BACKSLASH) & (before >= 0)]
        if not len(undecided):
            return quotes[is_kept]
        is_kept[undecided] = distance % 2 == 0
    return _unescaped_quotes(np.frombuffer(window.tobytes().replace(b"\\\\", b"__"), np.uint8))


def _ends_in_an_escape(window: Bytes) -> bool:
    return bool(window[-1] == _BACKSLASH) and (len(window) - len(window.tobytes().rstrip(b"\\"))) % 2 == 1


def _marks(window: Bytes, edges: Offsets, starts_in_string: bool) -> tuple[Offsets, Bytes]:
    """Their offsets and kinds. Only bytes between strings are read, and of a prompt's text those are few.

    `edges` has the offsets just before and just after each stretch of those bytes.
    """
    if len(edges) + starts_in_string == 2:
        return _marks_among(window[:0] if starts_in_string else window)
    ends = edges[1::2]
    lengths = ends - edges[:-1:2] - 1
    totals = lengths.cumsum()
    if len(edges) <= _FEW_QUOTES and totals[-1] > len(window) // 2:
        # Mostly numbers, as in a prompt of token ids: blanking its strings costs less than listing all the rest.
        blanked = window.copy()
        for start, end in zip([0, *ends], [*edges[::2], len(window)], strict=False):
            blanked[start : max(end, 0)] = 0
        return _marks_among(blanked)
    between_strings = (ends - totals).repeat(lengths) + np.arange(totals[-1])
    marks, kinds = _marks_among(window.take(between_strings))
    return between_strings.take(marks), kinds


def _marks_among(characters: Bytes) -> tuple[Offsets, Bytes]:
    kinds = np.frombuffer(characters.tobytes().translate(_KINDS), np.uint8)
    marks = (kinds != 0).nonzero()[0]
    return marks, kinds.take(marks)
