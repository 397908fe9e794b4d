"""Counts the items of a msgpack document a few at a time. A decoder passes over all of them in one step."""

import re
from collections.abc import Generator
from typing import TypeVar

Pause = TypeVar("Pause")

STEP_ITEMS = 1 << 15
LONG_ITEM_COUNT = 64
"""What one item with a length of several bytes counts as, since each costs a turn of a Python loop."""

_ANY_LENGTH = b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(256))
_SHORT_STRING = b"|".join(rb"\x%02x.{%d}" % (0xA0 + size, size) for size in range(32))
# For a list or a map, only its header.
_ITEM = (
    rb"[\x00-\x9f\xc0-\xc3\xe0-\xff]|[\xcd\xd1\xd4\xdc\xde].{2}|[\xca\xce\xd2\xdd\xdf].{4}|[\xcc\xd0].|[\xcb\xcf\xd3].{8}"
    rb"|[\xc4\xd9](?:%b)|%b|\xd5.{3}|\xd6.{5}|\xd7.{9}|\xd8.{17}" % (_ANY_LENGTH, _SHORT_STRING)
)
_LONG_ITEMS = {0xC5: (2, 0), 0xC6: (4, 0), 0xC7: (1, 1), 0xC8: (2, 1), 0xC9: (4, 1), 0xDA: (2, 0), 0xDB: (4, 0)}
"""By marker: the bytes of the length, and those between it and the data."""


def has_at_most(document: bytes, items: int, pause: Pause) -> Generator[Pause, None, bool]:
    """Yields `pause` between steps. A document that passes may still be invalid."""
    if len(document) <= items:
        return True
    runs = [(count, re.compile(rb"(?s)(?:%b){%d}+" % (_ITEM, count)).match) for count in (1024, 32, 1)]
    at = counted = next_pause = 0
    while at < len(document) and counted <= items:
        if counted >= next_pause:
            next_pause = counted + STEP_ITEMS
            yield pause
        if (long_item := _LONG_ITEMS.get(document[at])) is not None:
            start = at + 1 + long_item[0]
            at, counted = start + int.from_bytes(document[at + 1 : start]) + long_item[1], counted + LONG_ITEM_COUNT
            continue
        start = at
        for count, match in runs:
            # A run that falls short has cost nearly as much as a whole one, so it is not tried again here.
            while counted < next_pause and (run := match(document, at)):
                at, counted = run.end(), counted + count
        if at == start:
            return True
    return counted <= items
