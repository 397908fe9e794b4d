"""Block hashes as MindIE-Motor defines them: XXH3-64, seed 1337, over a block's ids as little-endian u32."""

import io
import struct
from array import array
from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeAlias

from xxhash import xxh3_64_intdigest

if TYPE_CHECKING:
    from numpy.typing import NDArray

TokenIds: TypeAlias = "Sequence[int] | array[int] | NDArray[Any]"

SEED = 1337
ID_BYTES = 4
HASH_BYTES = 8
_PACKED_AT_ONCE = 1 << 16
_FEW_BLOCKS = 64


@lru_cache(256)
def _layout(ids: int) -> struct.Struct:
    return struct.Struct(f"<{ids}I")


@lru_cache(256)
def _block_layouts(blocks: int, block_bytes: int) -> tuple[struct.Struct, struct.Struct]:
    """To cut packed ids into that many blocks, and to pack their hashes."""
    return struct.Struct(f"{block_bytes}s" * blocks), struct.Struct(f"<{blocks}Q")


def pack_ids(token_ids: TokenIds) -> bytes:
    """Little-endian u32. Raises ValueError for anything that is not an integer in that range."""
    if not isinstance(token_ids, (list, tuple)) and hasattr(token_ids, "astype"):
        packed = token_ids.astype("<u4", copy=False)
        if packed is not token_ids and not (packed == token_ids).all():
            raise ValueError("token ids must be integers from 0 to 2**32 - 1")
        return bytes(packed.tobytes())
    if len(token_ids) > _PACKED_AT_ONCE:
        # Packing holds the GIL.
        parts = io.BytesIO()
        for at in range(0, len(token_ids), _PACKED_AT_ONCE):
            parts.write(pack_ids(token_ids[at : at + _PACKED_AT_ONCE]))
        return parts.getvalue()
    try:
        return _layout(len(token_ids)).pack(*token_ids)
    except struct.error:
        raise ValueError("token ids must be integers from 0 to 2**32 - 1") from None


def unpack_ids(packed_ids: bytes) -> list[int]:
    return list(_layout(len(packed_ids) // ID_BYTES).unpack(packed_ids))


def packed_block_hashes(packed_ids: bytes | memoryview, block_size: int) -> bytes:
    """`block_hashes` for ids that `pack_ids` has packed."""
    if block_size < 1:
        raise ValueError("the block size must be at least 1")
    step = block_size * ID_BYTES
    if len(packed_ids) == step:
        return xxh3_64_intdigest(packed_ids, SEED).to_bytes(HASH_BYTES, "little")
    if (count := len(packed_ids) // step) <= _FEW_BLOCKS:
        blocks, digests = _block_layouts(count, step)
        return digests.pack(*map(xxh3_64_intdigest, blocks.unpack_from(packed_ids), repeat(SEED)))
    hashes = [xxh3_64_intdigest(packed_ids[at : at + step], SEED) for at in range(0, len(packed_ids) - step + 1, step)]
    return struct.pack(f"<{len(hashes)}Q", *hashes)


def block_hashes(token_ids: TokenIds, block_size: int) -> bytes:
    """Eight little-endian bytes for each whole block. Hashes are not chained: a block's place gives its parent."""
    return packed_block_hashes(pack_ids(token_ids), block_size)
