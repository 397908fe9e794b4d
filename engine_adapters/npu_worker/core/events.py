"""KV-cache events. Encoded with msgpack, they are what vLLM 0.24 and later put on the wire."""

from msgspec import Struct

DEVICE = "GPU"
HOST = "CPU"


class BlockStored(Struct, tag=True, omit_defaults=True):
    """Says that consecutive blocks of a prompt have entered a tier's cache."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None
    medium: str
    lora_name: None
    extra_keys: list[list[str] | None] | None = None
    """One entry a block. A salt is on the first block of a prompt only."""


class BlockRemoved(Struct, tag=True):
    """Says that blocks have been evicted from a tier."""

    block_hashes: list[int]
    medium: str


class AllBlocksCleared(Struct, tag=True):
    """Says that the prefix cache has been emptied, in every tier."""


Event = BlockStored | BlockRemoved | AllBlocksCleared
