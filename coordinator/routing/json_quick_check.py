"""Shows cheaply that a body is within every JSON limit, if it is mostly text, as chats are.

A chat's next turn repeats the bytes of the last one. So the body is read in parts of a fixed size, and what each part
has outside its strings is remembered by the part's hash.
"""

import secrets
from itertools import accumulate
from typing import NamedTuple

from xxhash import xxh3_128_digest

from coordinator.routing.json_outline import FREE_CONTAINERS, MAX_MEMBERS, VALUES_PER_ITEM

MAX_BYTES = 512 << 10
MAX_BYTES_OUTSIDE_STRINGS = 16 << 10
PART_BYTES = 8 << 10
MAX_REMEMBERED_PARTS = 1 << 14
MAX_REMEMBERED_BRACKETS = 256
"""Of one part."""

_AS_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(c for c in range(256) if c not in b"[]{}")
_SEEDS = (secrets.randbits(64), secrets.randbits(64))
"""For parts that start outside a string, and inside one. They are secret, so no part can pose as another."""


class _Part(NamedTuple):
    depth_changes: bytes
    """A signed byte for each bracket outside strings."""
    values: int
    bytes_outside_strings: int
    """Each string counts as one."""
    ends_in_string: bool
    ends_in_escape: bool


_remembered: dict[bytes, _Part] = {}


def values_if_mostly_text(text: bytes, max_depth: int, max_values: int) -> int | None:
    """How many values a text has, if so little lies outside its strings that it is within every limit; else None."""
    if not 0 < len(text) <= MAX_BYTES:
        return None
    view, depth_changes = memoryview(text), b""
    room = min(MAX_BYTES_OUTSIDE_STRINGS, max_values // VALUES_PER_ITEM)
    start, values, in_string = 0, 0, False
    while start < len(text):
        data = view[start : start + PART_BYTES]
        key = xxh3_128_digest(data, _SEEDS[in_string])
        if (part := _remembered.get(key)) is None:
            part = _read(data.tobytes(), in_string)
            if len(data) == PART_BYTES and len(part.depth_changes) <= MAX_REMEMBERED_BRACKETS:
                if len(_remembered) >= MAX_REMEMBERED_PARTS:
                    _remembered.clear()
                _remembered[key] = part
        more_changes, more_values, outside, in_string, in_escape = part
        depth_changes += more_changes
        values += more_values
        if (room := room - outside) < 0:
            return None
        start += PART_BYTES + in_escape
    if values >= min(FREE_CONTAINERS, MAX_MEMBERS):
        return None
    return values if max(accumulate(memoryview(depth_changes).cast("b")), default=0) <= max_depth else None


def _read(data: bytes, in_string: bool) -> _Part:
    data = data.replace(b"\\\\", b"__")
    stretches = data.replace(b'\\"', b"__").split(b'"')
    outside = b'"'.join(stretches[in_string::2])
    changes = outside.translate(_AS_DEPTH_CHANGES, _NOT_BRACKETS)
    ends_in_string = in_string == bool(len(stretches) % 2)
    return _Part(changes, changes.count(1) + outside.count(b","), len(outside), ends_in_string, data.endswith(b"\\"))
