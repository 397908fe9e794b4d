"""Moves blocks with Mooncake's transfer engine, over TCP, RDMA or Ascend links."""

import threading

from engine_adapters.extras import install_advice
from engine_adapters.npu_worker.kv.cache import Cache, runs
from engine_adapters.npu_worker.kv.connection import Connection
from engine_adapters.npu_worker.kv.frames import MooncakeLocation
from engine_adapters.npu_worker.kv.settings import MooncakeSettings, SettingsError
from engine_adapters.npu_worker.kv.transport import Region, Transport
from engine_adapters.npu_worker.kv.types import Peer, TransferError

# The engine queues 1,024 pieces for a peer, and one call past its limit also fails the calls that follow.
PIECES_PER_CALL = 256
CALLS_AT_ONCE = 4


class MooncakeTransport(Transport):
    """A transport in which the receiver reads the sender's memory through Mooncake."""

    def __init__(self, host: str, settings: MooncakeSettings) -> None:
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            raise SettingsError(
                f"Mooncake did not load ({error}): it needs libibverbs1; {install_advice('mooncake')}"
            ) from None
        self._engine = TransferEngine()
        if status := self._engine.initialize(host, "P2PHANDSHAKE", settings.protocol, settings.devices):
            raise SettingsError(f"Mooncake did not start with protocol {settings.protocol} (status {status})")
        self._session = str(Peer(host, self._engine.get_rpc_port()))
        self._calls = threading.Semaphore(CALLS_AT_ONCE)
        self._registered: dict[Cache, list[int]] = {}

    def register(self, cache: Cache) -> None:
        registered = self._registered[cache] = []
        for address in cache.addresses():
            if status := self._engine.register_memory(address, cache.num_blocks * cache.block_bytes):
                self.unregister(cache)
                raise SettingsError(f"Mooncake could not register {cache.device} memory (status {status})")
            registered.append(address)

    def unregister(self, cache: Cache) -> None:
        for address in self._registered.pop(cache, ()):
            self._engine.unregister_memory(address)

    def send(self, connection: Connection, region: Region) -> None:
        region.cache.synchronize()
        addresses = region.cache.addresses()
        connection.send(MooncakeLocation(self._session, [addresses[i] for i in region.tensor_indices], region.blocks))

    def receive(self, connection: Connection, region: Region, peer: Peer | None) -> None:
        there = connection.receive(MooncakeLocation)
        if (len(there.addresses), len(there.blocks)) != (len(region.tensor_indices), len(region.blocks)):
            raise TransferError("the peer located a different number of blocks than were agreed")
        region.cache.synchronize()
        size, ours = region.cache.block_bytes, region.cache.addresses()
        stretches = runs(region.blocks, there.blocks)
        pieces = [
            (ours[tensor] + region.blocks[index] * size, theirs + there.blocks[index] * size, length * size)
            for tensor, theirs in zip(region.tensor_indices, there.addresses, strict=True)
            for index, length in stretches
        ]
        for start in range(0, len(pieces), PIECES_PER_CALL):
            local, remote, lengths = map(list, zip(*pieces[start : start + PIECES_PER_CALL], strict=True))
            if not self._calls.acquire(timeout=connection.seconds_left()):
                raise TimeoutError("timed out")
            try:
                status = self._engine.batch_transfer_sync_read(there.session, local, remote, lengths)
            finally:
                self._calls.release()
            if status:
                raise TransferError(f"Mooncake could not read from {there.session} (status {status})")

    def close(self) -> None:
        for cache in list(self._registered):
            self.unregister(cache)
