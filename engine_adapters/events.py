"""The KV-cache events of every vLLM and SGLang release, decoded into three kinds.

An engine's hashes are opaque. Here they are all unsigned 64-bit integers, however they were sent.
"""

from array import array
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from engine_adapters.profile import UNNAMED_ADAPTER

DEVICE, HOST, DISK = 0, 1, 2
TIERS = {
    **dict.fromkeys(("npu", "gpu", "xpu", "hbm", "device"), DEVICE),
    **dict.fromkeys(("cpu", "cpu_pinned", "host", "memory"), HOST),
    **dict.fromkeys(("disk", "ssd", "nvme", "dfs", "nof_ssd", "storage", "external"), DISK),
}

END_OF_REPLAY = (1 << 64) - 1
_UNSIGNED = (1 << 64) - 1
_PARTIAL_KINDS = frozenset(
    {"sliding_window", "sliding_window_mla", "mamba", "chunked_local_attention"}
    | {"encoder_only_attention", "cross_attention", "unknown"}
)


class Stored(Struct, gc=False):
    """A rank has cached a run of blocks, each the child of the one before."""

    hashes: list[int]
    parent: int | None
    tokens: Sequence[int]
    """Empty where a copy in another tier is announced by hash alone."""
    block_size: int
    tier: int = DEVICE
    adapter: str | None = None
    salt: str | None = None
    media: dict[int, bytes] | None = None
    """By position in `hashes`: what else the block depends on, such as an image."""
    group: int | None = None
    whole_prefix: bool = True
    """False for a group of layers that keeps only part of a prefix."""
    token_hashes: bytes | None = None
    """In place of `tokens`, from a sender that has hashed each block's tokens itself."""


class Removed(Struct, gc=False):
    """A rank has evicted blocks from one tier."""

    hashes: list[int]
    tier: int = DEVICE
    group: int | None = None


class Cleared(Struct, gc=False):
    """A rank has emptied its cache."""


Event = Stored | Removed | Cleared


class Batch(Struct, gc=False):
    """The events of one message, in order."""

    events: list[Event]
    garbled: int = 0
    """How many events, or whole payloads, could not be read."""


def split_message(frames: Sequence[bytes]) -> tuple[int, bytes] | None:
    """The sequence number and payload of a live or replayed message, whatever frames lead it."""
    if len(frames) < 2 or len(frames[-2]) != 8:
        return None
    return int.from_bytes(frames[-2]), frames[-1]


def unsigned_hash(value: object) -> int:
    """Raises ValueError."""
    if isinstance(value, int):
        return value & _UNSIGNED
    if isinstance(value, bytes):
        return int.from_bytes(value[-8:])
    if isinstance(value, str):
        return int(value, 10 if len(value) <= 20 and value.removeprefix("-").isdigit() else 16) & _UNSIGNED
    raise ValueError(f"a block hash cannot be a {type(value).__name__}")


# The wire. Fields are in the order of the array form.


class _Stored(Struct, tag="BlockStored", gc=False):
    block_hashes: list[Any]
    parent_block_hash: Any = None
    token_ids: list[int | tuple[int, int]] = []
    block_size: int = 0
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | dict[str, Any] | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class _Removed(Struct, tag="BlockRemoved", gc=False):
    block_hashes: list[Any]
    medium: str | None = None
    group_idx: int | None = None


class _StoredMap(_Stored, tag="BlockStored", gc=False):
    cache_salt: str | None = None
    locality: str | None = None
    ownership: Any = None


class _RemovedMap(_Removed, tag="BlockRemoved", gc=False):
    locality: str | None = None
    ownership: Any = None


class _ClearedMap(Struct, tag="AllBlocksCleared", gc=False):
    pass


class _StoredArray(_Stored, tag="BlockStored", array_like=True, gc=False):
    cache_salt = locality = ownership = None


class _RemovedArray(_Removed, tag="BlockRemoved", array_like=True, gc=False):
    locality = ownership = None


class _ClearedArray(Struct, tag="AllBlocksCleared", array_like=True, gc=False):
    pass


E = TypeVar("E")


class _Batch(Struct, Generic[E], array_like=True):
    """The rank that may follow is not read: events belong to the rank whose port they came from."""

    ts: Any
    events: list[E]


_Map = _StoredMap | _RemovedMap | _ClearedMap
_Array = _StoredArray | _RemovedArray | _ClearedArray
_batch_decoders = (msgspec.msgpack.Decoder(_Batch[_Map]).decode, msgspec.msgpack.Decoder(_Batch[_Array]).decode)
_event_decoders = {False: msgspec.msgpack.Decoder(_Map).decode, True: msgspec.msgpack.Decoder(_Array).decode}
_KNOWN_TYPES = ("BlockStored", "BlockRemoved", "AllBlocksCleared")
UNREADABLE = (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError)
_tier_of_medium: dict[str | None, int] = {None: DEVICE, "": DEVICE}
_tier_of_medium.update((spelling, tier) for name, tier in TIERS.items() for spelling in (name, name.upper()))


def decode_batch(payload: bytes) -> Batch:
    """Never raises. Events of unknown types, media or owners are left out; neighbouring removals are merged."""
    for decode in _batch_decoders:
        try:
            return Batch(_translate(decode(payload).events))
        except UNREADABLE:
            continue
    try:
        return _decode_one_by_one(payload)
    except UNREADABLE:
        return Batch([], garbled=1)


def decode_with_lists(event: bytes, is_array: bool, hashes: list[int], tokens: list[Any]) -> list[Event]:
    """For one event whose two long lists were taken out and decoded apart. Raises one of UNREADABLE."""
    item = _event_decoders[is_array](event)
    if isinstance(item, _Stored | _Removed):
        item.block_hashes = hashes
    if isinstance(item, _Stored):
        item.token_ids = tokens
    return _translate([item])


def _decode_one_by_one(payload: bytes) -> Batch:
    _, *rest = msgspec.msgpack.decode(payload, type=list[Raw])
    # Some senders put the rank before the events.
    items = next((part for part in map(msgspec.msgpack.decode, rest[:2]) if isinstance(part, list)), None)
    if items is None:
        raise ValueError("no list of events")
    batch = Batch([])
    for item in items:
        try:
            is_map = isinstance(item, dict)
            kind = item["type"] if is_map else item[0] if isinstance(item, list) else None
            if kind in _KNOWN_TYPES or not isinstance(kind, str):
                batch.events += _translate([msgspec.convert(item, _Map if is_map else _Array)])
        except (*UNREADABLE, LookupError):
            batch.garbled += 1
    return batch


def _translate(wire: list[Any]) -> list[Event]:
    events: list[Event] = []
    # vLLM sends one event for each evicted block; while they are alike, `removing` gathers their hashes.
    removing: list[Any] | None = None
    medium = group = None
    for item in wire:
        kind = type(item)  # isinstance is slow for a Struct's subclasses.
        if kind is _RemovedMap or kind is _RemovedArray:
            if item.ownership is not None or (item.locality is not None and _tier(item) is None):
                continue
            if removing is not None and item.medium == medium and item.group_idx == group:
                removing += item.block_hashes
            elif (tier := _tier(item)) is not None:
                removing, medium, group = item.block_hashes, item.medium, item.group_idx
                events.append(Removed(removing, tier, group))
            continue
        removing = None
        if kind is _ClearedMap or kind is _ClearedArray:
            events.append(Cleared())
        elif (tier := _tier(item)) is not None:
            events.append(_stored(item, tier))
    for event in events:
        if type(event) is Stored or type(event) is Removed:
            try:
                array("Q", event.hashes)  # The quickest check that they are all unsigned integers.
            except (TypeError, OverflowError):
                event.hashes = list(map(unsigned_hash, event.hashes))
    return events


def _tier(item: Any) -> int | None:
    tier = _tier_of_medium.get(item.medium)
    if tier is None:
        tier = TIERS.get(item.medium.lower())
    foreign = item.ownership is not None or (tier == DEVICE and item.locality == "REMOTE")
    return None if foreign else tier


def _stored(item: Any, tier: int) -> Stored:
    tokens, parent, adapter, salt = item.token_ids, item.parent_block_hash, item.lora_name, item.cache_salt
    if tokens and not isinstance(tokens[0], int):
        tokens = [pair[0] for pair in tokens]
    if isinstance(adapter, dict):
        salt = msgspec.convert(adapter.get("cache_salt"), str | None)
        adapter = None
    event = Stored(
        item.block_hashes,
        parent if parent is None or (type(parent) is int and parent >= 0) else unsigned_hash(parent),
        tokens,
        item.block_size,
        tier,
        adapter or (UNNAMED_ADAPTER if item.lora_id else None),
        salt or None,
        None,
        item.group_idx,
        item.kv_cache_spec_kind not in _PARTIAL_KINDS,
    )
    if item.extra_keys and any(item.extra_keys):
        _read_extra_keys(event, item.extra_keys)
    return event


def _read_extra_keys(event: Stored, extra_keys: list[list[Any] | None]) -> None:
    """Each block's keys are unlabelled and in this order: adapter, media, salt (first block only), embeddings."""
    media = {}
    for position, keys in enumerate(extra_keys[: len(event.hashes)]):
        if keys and keys[0] == event.adapter:
            keys = keys[1:]
        if keys and position == 0 and event.parent is None:
            texts = [index for index, key in enumerate(keys) if isinstance(key, str)]
            if texts:
                event.salt = keys.pop(texts[-1]) or None
        if keys:
            media[position] = msgspec.msgpack.encode(keys)
    event.media = media or None
