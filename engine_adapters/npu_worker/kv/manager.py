"""The one interface to KV caches, whichever transport moves them."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar, get_args

from engine_adapters.discovery.addresses import is_loopback
from engine_adapters.npu_worker.kv.cache import Cache
from engine_adapters.npu_worker.kv.client import Client, Push, Transfer
from engine_adapters.npu_worker.kv.datadist import DatadistTransport
from engine_adapters.npu_worker.kv.frames import TransferRequest
from engine_adapters.npu_worker.kv.handshake import Identity
from engine_adapters.npu_worker.kv.mooncake import MooncakeTransport
from engine_adapters.npu_worker.kv.server import Server
from engine_adapters.npu_worker.kv.settings import (
    SECRET_VARIABLE,
    SettingsError,
    TransferSettings,
    checked_settings,
    secret_from_environment,
)
from engine_adapters.npu_worker.kv.store import Store
from engine_adapters.npu_worker.kv.transport import Region, Transport
from engine_adapters.npu_worker.kv.types import MAX_TRANSFER_SECONDS, Layout, Outcome, Peer, TransferError, Usage
from engine_adapters.profile import Role

T = TypeVar("T", bound=Transfer)


class KvManager:
    """Owns KV caches and moves their blocks to and from peers, who can reach only what was lent to them.

    It can be called from any thread.
    """

    def __init__(
        self,
        layout: Layout,
        settings: TransferSettings | None = None,
        *,
        role: Role = "mixed",
        rank: int = 0,
        secret: str | None = None,
    ) -> None:
        settings = checked_settings(settings or TransferSettings())
        secret = secret_from_environment() if secret is None else secret
        if not secret and not is_loopback(settings.host):
            raise SettingsError(f"set {SECRET_VARIABLE} to listen for KV transfers on {settings.host}")
        self.layout = layout
        self.role = _checked_role(role)
        identity = Identity(layout, settings.transport, secret)
        with ExitStack() as undo:
            self._transport = _transport_for(settings, role, rank)
            undo.callback(self._transport.close)
            self._store = Store(self._transport.unregister)
            undo.callback(self._store.close)
            listen = Peer(settings.host, settings.port and settings.port + rank)
            self._server = Server(listen, identity, self._store, self._transport)
            undo.pop_all()
        self._client = Client(identity, self._transport)
        self.address = Peer(settings.public_host, self._server.port)

    def adopt(self, layers: Sequence[tuple[Any, Any]]) -> Cache:
        """Uses the caller's K and V of each layer, `[blocks, block_size, kv_heads, head_dim]`, without copying."""
        return self._add(Cache(self.layout, layers))

    def allocate_paged(self, layers: int, num_blocks: int, device: str = "cpu") -> Cache:
        return self._add(Cache.zeros(self.layout, layers, num_blocks, device))

    def allocate_contiguous(
        self, layers: int, tokens: int, keys: Sequence[str | None] = (None,), device: str = "cpu", seconds: float = 30.0
    ) -> Cache:
        """One slot of `tokens` tokens, rounded up to whole blocks, for each key. Slots with a key are offered."""
        num_blocks = len(keys) * -(-tokens // self.layout.block_size)
        cache = self._add(Cache.zeros(self.layout, layers, num_blocks, device, slots=len(keys)))
        with ExitStack() as undo:
            undo.callback(self.deallocate, cache)
            for index, key in enumerate(keys):
                if key is not None:
                    self.offer(key, cache, cache.slot(index), seconds)
                    undo.callback(self.remove_key, key)
            undo.pop_all()
        return cache

    def deallocate(self, cache: Cache) -> None:
        """Drops the owner's reference. The memory lasts until its keys and transfers have ended too."""
        with self._store.book() as book:
            book.disown(cache)

    def offer(self, key: str, cache: Cache, blocks: Sequence[int], seconds: float = 30.0) -> Future[Outcome]:
        """Lends blocks for one pull. The future resolves when nothing reads them any more."""
        self._forbid("decode", "offer")
        return self._store.grant(key, "offer", cache, cache.checked_blocks(blocks), seconds)

    def share(self, prefix_id: str, cache: Cache, blocks: Sequence[int], seconds: float = 300.0) -> Future[Outcome]:
        """Lends blocks for any number of pulls, each of which renews the lease."""
        self._forbid("decode", "share")
        return self._store.grant(prefix_id, "share", cache, cache.checked_blocks(blocks), seconds)

    def expect(self, key: str, cache: Cache, blocks: Sequence[int], seconds: float = 120.0) -> Future[Outcome]:
        """Lets peers push into blocks. The future resolves when nothing writes them any more."""
        self._forbid("prefill", "expect")
        return self._store.grant(key, "expect", cache, cache.checked_blocks(blocks, written=True), seconds)

    def remove_key(self, key: str) -> bool:
        """Interrupts the key's transfers. False if it had already ended."""
        return self._store.remove(key)

    def pull(
        self,
        peer: Peer,
        key: str,
        cache: Cache,
        blocks: Sequence[int],
        *,
        first: int = 0,
        layers: range | None = None,
        remote_layers: range | None = None,
        keep: bool = False,
        timeout_seconds: float = 30.0,
    ) -> Transfer:
        """Fills `blocks` from the key's positions `first` onwards. That ends an offer, unless `keep` is set."""
        self._forbid("prefill", "pull")
        region = Region(cache, cache.checked_blocks(blocks, written=True), cache.checked_layers(layers))
        request = _request(key, False, first, region, layers, remote_layers, timeout_seconds, keep)
        return self._start(Transfer(Peer(*peer), request, region), cache)

    def push(
        self,
        peer: Peer,
        key: str,
        cache: Cache,
        blocks: Sequence[int],
        *,
        first: int = 0,
        layers: range | None = None,
        remote_layers: range | None = None,
        timeout_seconds: float = 120.0,
    ) -> Push:
        """Sends `blocks` to the key's positions `first` onwards, each layer once `layer_ready` has named it."""
        self._forbid("decode", "push")
        region = Region(cache, cache.checked_blocks(blocks), cache.checked_layers(layers))
        request = _request(key, True, first, region, layers, remote_layers, timeout_seconds, False)
        return self._start(Push(Peer(*peer), request, region), cache)

    def read(self, cache: Cache, layer: int, blocks: Sequence[int]) -> tuple[Any, Any]:
        """A copy in host memory of one layer's K and V, `[len(blocks), block_size, kv_heads, head_dim]`."""
        cache.checked_layers(range(layer, layer + 1))
        checked = cache.checked_blocks(blocks)
        with self._holding(cache):
            return cache.read(2 * layer, checked), cache.read(2 * layer + 1, checked)

    def copy(self, source: Cache, source_blocks: Sequence[int], target: Cache, target_blocks: Sequence[int]) -> None:
        """Within a cache or between two, on any devices. All sources are read before any target is written."""
        if len(source_blocks) != len(target_blocks):
            raise ValueError(f"cannot copy {len(source_blocks)} blocks into {len(target_blocks)}")
        checked = source.checked_blocks(source_blocks), target.checked_blocks(target_blocks, written=True)
        with self._holding(source), self._holding(target):
            target.copy_from(source, *checked)

    def copy_blocks(self, cache: Cache, targets: Mapping[int, Sequence[int]]) -> None:
        pairs = [(source, target) for source, blocks in targets.items() for target in blocks]
        self.copy(cache, [source for source, _ in pairs], cache, [target for _, target in pairs])

    def swap(self, source: Cache, target: Cache, blocks: Mapping[int, int]) -> None:
        """Between a device's cache and the host's, in either direction."""
        self.copy(source, list(blocks), target, list(blocks.values()))

    def link(self, peer: Peer, timeout_seconds: float = 10.0) -> None:
        """Checks the peer's secret and layout now, and keeps the connection. Transfers link by themselves."""
        self._client.link(Peer(*peer), timeout_seconds)

    def unlink(self, peer: Peer, timeout_seconds: float = 10.0) -> None:
        """Aborts the transfers that we started with the peer, and drops the connections."""
        self._client.unlink(Peer(*peer), timeout_seconds)
        self._transport.unlink(Peer(*peer))

    def switch_role(self, role: Role) -> None:
        """Keys and transfers from the old role run to their end."""
        if _checked_role(role) != self.role:
            self._transport.switch_role(role)
            self.role = role

    def usage(self) -> Usage:
        usage = self._store.usage()
        return usage._replace(transfers=usage.transfers + len(self._client.running))

    def close(self, timeout_seconds: float = 10.0) -> None:
        """Aborts every transfer and removes every key."""
        self._store.close()
        self._client.unlink(None, timeout_seconds)
        self._server.close(timeout_seconds)
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add(self, cache: Cache) -> Cache:
        self._transport.register(cache)
        with self._store.book() as book:
            book.add(cache)
        return cache

    def _start(self, transfer: T, cache: Cache) -> T:
        held = ExitStack()
        held.enter_context(self._holding(cache))
        self._client.start(transfer, held.close)
        return transfer

    @contextmanager
    def _holding(self, cache: Cache) -> Iterator[None]:
        with self._store.book() as book:
            book.hold(cache)
        try:
            yield
        finally:
            with self._store.book() as book:
                book.release(cache)

    def _forbid(self, role: Role, action: str) -> None:
        if self.role == role:
            raise TransferError(f"a {role} worker cannot {action} KV blocks")


def _checked_role(role: Role) -> Role:
    if role not in get_args(Role):
        raise ValueError(f"the role must be one of {', '.join(get_args(Role))}, not {role!r}")
    return role


def _transport_for(settings: TransferSettings, role: Role, rank: int) -> Transport:
    if settings.transport == "mooncake":
        return MooncakeTransport(settings.public_host, settings.mooncake)
    if settings.transport == "llm_datadist":
        return DatadistTransport(settings.public_host, settings.llm_datadist, role, rank)
    return Transport()


def _request(
    key: str,
    write: bool,
    first: int,
    region: Region,
    local: range | None,
    remote: range | None,
    seconds: float,
    keep: bool,
) -> TransferRequest:
    if remote is None:
        remote = local
    if remote is not None and (remote.step != 1 or remote.start < 0 or len(remote) != len(region.layers)):
        raise ValueError(f"{remote} is not a run of {len(region.layers)} layers")
    if first < 0 or not 0 < seconds <= MAX_TRANSFER_SECONDS:
        raise ValueError(f"first must not be negative, and the timeout must be in (0, {MAX_TRANSFER_SECONDS:.0f}] s")
    first_layer = None if remote is None else remote.start
    return TransferRequest(key, write, first, len(region.blocks), first_layer, len(region.layers), float(seconds), keep)
