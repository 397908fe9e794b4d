"""Decodes a large batch of KV events in parts, so that a caller can do other work between them.

Each part is quick to apply. An event's hashes and tokens are decoded in parts too. Its other fields cannot be, and have
a limit of their own. An empty part is a chance to pause.
"""

import re
from collections.abc import Callable, Generator, Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from engine_adapters.events import (
    UNREADABLE,
    Batch,
    Event,
    Removed,
    Stored,
    decode_batch,
    decode_with_lists,
    unsigned_hash,
)
from engine_adapters.msgpack_counting import has_at_most

PART_BYTES = 64 << 10
PART_EVENTS = 64
PART_BLOCKS = 2048
PART_TOKENS = 1 << 16
PART_ITEMS = 1 << 15
MAX_BATCH_EVENTS = 1 << 19
MAX_BATCH_ITEMS = 1 << 23
"""Of all kinds. Finding the events passes over them in one step."""
MAX_EVENT_ITEMS = 1 << 20
"""Of hashes, and of token ids."""
MAX_OTHER_BYTES = 1 << 19
"""For all of an event's other fields, in which a single byte can stand for a whole Python list."""
MAX_OTHER_CONTAINERS = 1 << 16
MAX_HASH_BYTES = 80

_ARRAY_MARKERS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_CONTAINER_MARKERS = bytes([*range(0x80, 0xA0), *range(0xDC, 0xE0)])
_EMPTY = Raw(b"\x90")


class _Envelope(Struct, array_like=True):
    """Some senders put the rank before the events."""

    ts: Raw
    second: Raw
    third: Raw = Raw(b"\xc0")


class _ListsInMap(Struct):
    block_hashes: Raw = _EMPTY
    token_ids: Raw = _EMPTY


class _ListsInArray(Struct, array_like=True):
    type: Raw
    block_hashes: Raw = _EMPTY
    parent_or_medium: Raw = _EMPTY
    token_ids: Raw = _EMPTY


_decode_envelope = msgspec.msgpack.Decoder(_Envelope).decode
_decode_items = msgspec.msgpack.Decoder(Annotated[list[Raw], Meta(max_length=MAX_BATCH_EVENTS)]).decode

# msgspec decodes a list whole or not at all, so these find where each part of one ends.
_INTEGER = rb"[\x00-\x7f\xe0-\xff]|[\xcc\xd0].|[\xcd\xd1].{2}|[\xce\xd2].{4}|[\xcf\xd3].{8}"
_SHORT_STRING = b"|".join(rb"\x%02x.{%d}" % (0xA0 + size, size) for size in range(32))
_SIZED = b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(MAX_HASH_BYTES + 1))
_HASH = rb"%b|[\xc4\xd9](?:%b)|%b" % (_INTEGER, _SIZED, _SHORT_STRING)
_TOKEN = rb"%b|\x92(?:%b){2}" % (_INTEGER, _INTEGER)


def decode_in_parts(payload: bytes) -> Iterator[Batch]:
    """Never raises. Applying the parts in order does what applying `decode_batch(payload)` would."""
    try:
        if not (yield from has_at_most(payload, MAX_BATCH_ITEMS, Batch([]))):
            raise ValueError("too many items")
        envelope = _decode_envelope(payload)
        yield Batch([])
        items = _decode_items(envelope.second if _is_array(envelope.second) else envelope.third)
    except UNREADABLE:
        yield Batch([], garbled=1)
        return
    yield Batch([])
    for group in _groups(items):
        if len(group[0]) <= PART_BYTES:
            batch = decode_batch(msgspec.msgpack.encode((0, group)))
        else:
            try:
                batch = Batch((yield from _large_event(group[0])))
            except UNREADABLE:
                batch = Batch([], garbled=1)
        if len(group[0]) <= PART_BYTES and sum(map(_blocks, batch.events)) <= PART_BLOCKS:
            yield batch
        else:
            yield Batch([], batch.garbled)
            yield from (Batch([piece]) for event in batch.events for piece in _pieces(event))


def _groups(items: list[Raw]) -> Iterator[list[Raw]]:
    """An event of more than PART_BYTES is alone in its group."""
    group: list[Raw] = []
    size_bytes = 0
    for item in items:
        if group and (len(group) == PART_EVENTS or size_bytes + len(item) > PART_BYTES):
            yield group
            group, size_bytes = [], 0
        group.append(item)
        size_bytes += len(item)
    if group:
        yield group


def _is_array(item: Raw) -> bool:
    return memoryview(item)[0] in _ARRAY_MARKERS


def _large_event(item: Raw) -> Generator[Batch, None, list[Event]]:
    """Raises one of UNREADABLE, also for an event that is over the limits."""
    is_array = _is_array(item)
    lists: Any = msgspec.msgpack.decode(item, type=_ListsInArray if is_array else _ListsInMap)
    # Where a store has its tokens, a removal in array form has its group.
    raw_tokens = lists.token_ids if _is_array(lists.token_ids) else _EMPTY
    if len(item) - len(lists.block_hashes) - len(raw_tokens) > MAX_OTHER_BYTES:
        raise ValueError("the event's other fields are too large")
    hashes = yield from _list_in_parts(lists.block_hashes, _HASH, _hashes)
    tokens = yield from _list_in_parts(raw_tokens, _TOKEN, _tokens)
    fields: Any = msgspec.msgpack.decode(item, type=list[Raw] if is_array else dict[str, Raw])
    hashes_at, tokens_at = (1, 3) if is_array else ("block_hashes", "token_ids")
    for at, numbers in ((hashes_at, hashes), (tokens_at, tokens)):
        if numbers:
            fields[at] = _EMPTY
    rest = msgspec.msgpack.encode(fields)
    if len(rest) - len(rest.translate(None, _CONTAINER_MARKERS)) > MAX_OTHER_CONTAINERS:
        raise ValueError("the event's other fields may hold too many lists")
    yield Batch([])
    return decode_with_lists(rest, is_array, hashes, tokens)


def _list_in_parts(raw: Raw, item: bytes, decode: Callable[[bytes], list[int]]) -> Generator[Batch, None, list[int]]:
    """Raises ValueError unless it is a list, within the limit, of what the pattern `item` matches."""
    view = memoryview(raw)
    at = {0xDC: 3, 0xDD: 5}.get(view[0], 1)
    length = int.from_bytes(view[1:at]) if at > 1 else view[0] & 0x0F
    if not _is_array(raw) or length > MAX_EVENT_ITEMS:
        raise ValueError("not a list, or too long a one")
    numbers: list[int] = []
    while count := min(length - len(numbers), PART_ITEMS):
        yield Batch([])
        end = len(view)
        if len(numbers) + count < length:
            if (part := re.compile(rb"(?s)(?:%b){%d}+" % (item, count)).match(view, at)) is None:
                raise ValueError("an item of the wrong type")
            end = part.end()
        numbers += decode(b"\xdd" + count.to_bytes(4) + view[at:end])
        at = end
    return numbers


def _hashes(part: bytes) -> list[int]:
    try:
        return list(map(unsigned_hash, msgspec.msgpack.decode(part, type=list[int | bytes])))
    except msgspec.ValidationError:
        return list(map(unsigned_hash, msgspec.msgpack.decode(part, type=list[int | str])))


def _tokens(part: bytes) -> list[int]:
    try:
        return msgspec.msgpack.decode(part, type=list[int])
    except msgspec.ValidationError:
        return [first for first, _ in msgspec.msgpack.decode(part, type=list[tuple[int, int]])]


def _blocks(event: Event) -> int:
    return len(event.hashes) if isinstance(event, Stored | Removed) else 0


def _pieces(event: Event) -> Iterator[Event]:
    step = PART_BLOCKS
    if isinstance(event, Stored) and event.tokens:
        step = min(step, max(PART_TOKENS // max(event.block_size, 1), 1))
    starts = range(0, _blocks(event), step)
    if isinstance(event, Removed):
        yield from (replace(event, hashes=event.hashes[start : start + step]) for start in starts)
    elif not isinstance(event, Stored) or len(starts) <= 1:
        yield event
    elif event.tokens and len(event.tokens) != len(event.hashes) * event.block_size:
        # Which tokens belong to which hash is unknown. One piece with no block size tells the index as much.
        yield replace(event, hashes=event.hashes[:PART_BLOCKS], block_size=0)
    else:
        yield from (_piece_of_store(event, start, start + step) for start in starts)


def _piece_of_store(event: Stored, start: int, end: int) -> Stored:
    media = event.media and {at - start: event.media[at] for at in range(start, end) if at in event.media}
    return replace(
        event,
        hashes=event.hashes[start:end],
        parent=event.hashes[start - 1] if start else event.parent,
        tokens=event.tokens[start * event.block_size : end * event.block_size],
        media=media or None,
    )
