"""How the bytes of blocks move once two managers agree on a transfer, and the built-in way: on the same socket."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from engine_adapters.npu_worker.kv.cache import Cache, runs
from engine_adapters.npu_worker.kv.connection import Connection
from engine_adapters.npu_worker.kv.types import Peer
from engine_adapters.profile import Role

_STAGING_BYTES = 16 << 20


class Region(NamedTuple):
    """Some blocks of a cache, in a range of its layers."""

    cache: Cache
    blocks: list[int]
    layers: range

    @property
    def tensor_indices(self) -> range:
        return range(2 * self.layers.start, 2 * self.layers.stop)

    def by_layer(self) -> Iterator["Region"]:
        return (Region(self.cache, self.blocks, range(layer, layer + 1)) for layer in self.layers)


class Transport:
    """Each `send` is matched by one `receive` of the same size. Only the receiver ever writes to its own memory.

    This class is the TCP transport. The others send a location in place of the bytes, and the receiver reads there.
    """

    def send(self, connection: Connection, region: Region) -> None:
        if region.cache.memory is not None:
            connection.write(_pieces(region, region.cache.memory))
            return
        for index, blocks in _stages(region):
            connection.write([region.cache.read_bytes(index, blocks)])

    def receive(self, connection: Connection, region: Region, peer: Peer | None) -> None:
        """`peer` is the sender, if it was we who dialled."""
        if region.cache.memory is not None:
            connection.read_into(_pieces(region, region.cache.memory))
            return
        for index, blocks in _stages(region):
            region.cache.write_bytes(index, blocks, connection.read(len(blocks) * region.cache.block_bytes))

    def register(self, cache: Cache) -> None:
        pass

    def unregister(self, cache: Cache) -> None:
        pass

    def unlink(self, peer: Peer) -> None:
        pass

    def switch_role(self, role: Role) -> None:
        pass

    def close(self) -> None:
        pass


def _pieces(region: Region, memory: list[memoryview]) -> Iterator[memoryview]:
    size, blocks = region.cache.block_bytes, region.blocks
    spans = [slice(blocks[index] * size, (blocks[index] + length) * size) for index, length in runs(blocks)]
    return chain.from_iterable(map(memory[index].__getitem__, spans) for index in region.tensor_indices)


def _stages(region: Region) -> Iterator[tuple[int, list[int]]]:
    """Device memory passes through host memory in bounded steps."""
    step = max(1, _STAGING_BYTES // region.cache.block_bytes)
    for index in region.tensor_indices:
        for start in range(0, len(region.blocks), step):
            yield index, region.blocks[start : start + step]
