"""Decodes a large batch of KV events in parts, so that a caller can do other work between them.

Each part is quick to apply. The one step that cannot be divided is decoding a single event, so an event has limits.
"""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from engine_adapters.events import UNREADABLE, Batch, Event, Removed, Stored, decode_batch

PART_BYTES = 64 << 10
PART_EVENTS = 64
PART_BLOCKS = 2048
MAX_BATCH_EVENTS = 1 << 19
MAX_EVENT_ITEMS = 1 << 20
"""Of hashes, and of token ids."""
MAX_OTHER_BYTES = 1 << 19
"""For all of an event's other fields, in which a single byte can stand for a whole Python list."""

_ARRAY_MARKERS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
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
_check_hashes = msgspec.msgpack.Decoder(Annotated[list[int | bytes], Meta(max_length=MAX_EVENT_ITEMS)]).decode
_check_tokens = msgspec.msgpack.Decoder(Annotated[list[int | tuple[int, int]], Meta(max_length=MAX_EVENT_ITEMS)]).decode


def decode_in_parts(payload: bytes) -> Iterator[Batch]:
    """Never raises. Applying the parts in order does what applying `decode_batch(payload)` would."""
    try:
        envelope = _decode_envelope(payload)
        items = _decode_items(envelope.second if _is_array(envelope.second) else envelope.third)
    except UNREADABLE:
        yield Batch([], garbled=1)
        return
    for group in _groups(items):
        if len(group[0]) > MAX_OTHER_BYTES and not _is_within_limits(group[0]):
            yield Batch([], garbled=1)
            continue
        batch = decode_batch(msgspec.msgpack.encode((0, group)))
        if sum(map(_blocks, batch.events)) <= PART_BLOCKS:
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


def _is_within_limits(item: Raw) -> bool:
    try:
        lists: _ListsInArray | _ListsInMap = (
            msgspec.msgpack.decode(item, type=_ListsInArray)
            if _is_array(item)
            else msgspec.msgpack.decode(item, type=_ListsInMap)
        )
        _check_hashes(lists.block_hashes)
        # Where a store has its tokens, a removal in array form has its group.
        if len(lists.token_ids) > PART_BYTES:
            _check_tokens(lists.token_ids)
    except UNREADABLE:
        return False
    return len(item) - len(lists.block_hashes) - len(lists.token_ids) <= MAX_OTHER_BYTES


def _blocks(event: Event) -> int:
    return len(event.hashes) if isinstance(event, Stored | Removed) else 0


def _pieces(event: Event) -> Iterator[Event]:
    starts = range(0, _blocks(event), PART_BLOCKS)
    if isinstance(event, Removed):
        yield from (replace(event, hashes=event.hashes[start : start + PART_BLOCKS]) for start in starts)
    elif not isinstance(event, Stored) or len(starts) <= 1:
        yield event
    elif event.tokens and len(event.tokens) != len(event.hashes) * event.block_size:
        # Which tokens belong to which hash is unknown. One piece with no block size tells the index as much.
        yield replace(event, hashes=event.hashes[:PART_BLOCKS], block_size=0)
    else:
        yield from (_piece_of_store(event, start, start + PART_BLOCKS) for start in starts)


def _piece_of_store(event: Stored, start: int, end: int) -> Stored:
    media = event.media and {at - start: event.media[at] for at in range(start, end) if at in event.media}
    return replace(
        event,
        hashes=event.hashes[start:end],
        parent=event.hashes[start - 1] if start else event.parent,
        tokens=event.tokens[start * event.block_size : end * event.block_size],
        media=media or None,
    )
