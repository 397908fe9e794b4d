"""Who holds each cache, and which blocks each key lends to peers. No I/O, no locks, and time is an argument."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from engine_adapters.npu_worker.kv.frames import TransferRequest
from engine_adapters.npu_worker.kv.types import Mismatch, Outcome, TransferError

MAX_KEYS = 65_536
MAX_KEY_CHARS = 256

C = TypeVar("C", bound=Hashable)

Kind = Literal["offer", "share", "expect"]
"""An offer ends with its first full pull, a share outlasts pulls, and an expectation ends once it is filled."""


@dataclass(eq=False, slots=True)
class Lease(Generic[C]):
    """The blocks that one key makes available to peers, and until when."""

    key: str
    kind: Kind
    cache: C
    blocks: Sequence[int]
    layers: int
    seconds: float
    deadline: float
    claims: int = 0
    outcome: Outcome | None = None
    claimed: list[int] = field(default_factory=list)
    """For an expectation, a mask for each layer of the positions that a push has taken on."""


@dataclass(frozen=True, eq=False, slots=True)
class Claim(Generic[C]):
    """One transfer's right to some of a lease's blocks."""

    lease: Lease[C]
    blocks: Sequence[int]
    layers: range


class LeaseBook(Generic[C]):
    """Tracks who holds each cache and each lease, so that it is freed when the last holder lets go.

    A cache is held by its owner, its leases and its transfers. A lease is held by its key and its claims.
    """

    def __init__(self) -> None:
        self.references: Counter[C] = Counter()
        self.keys: dict[str, Lease[C]] = {}
        self._owned: set[C] = set()
        self._ended: list[Lease[C]] = []
        self._freed: list[C] = []

    def add(self, cache: C) -> None:
        self._owned.add(cache)
        self.references[cache] += 1

    def disown(self, cache: C) -> None:
        self._require_owned(cache)
        self._owned.remove(cache)
        self.release(cache)

    def hold(self, cache: C) -> None:
        self._require_owned(cache)
        self.references[cache] += 1

    def release(self, cache: C) -> None:
        self.references[cache] -= 1
        if not self.references[cache]:
            del self.references[cache]
            self._freed.append(cache)

    def grant(
        self, key: str, kind: Kind, cache: C, blocks: Sequence[int], layers: int, seconds: float, now: float
    ) -> Lease[C]:
        if not 0 < len(key) <= MAX_KEY_CHARS:
            raise ValueError(f"a key has 1 to {MAX_KEY_CHARS} characters")
        if not 0 < seconds < float("inf"):
            raise ValueError("a lease lasts a positive, finite number of seconds")
        if key in self.keys:
            raise TransferError(f"key {key!r} is still in use")
        if len(self.keys) >= MAX_KEYS:
            raise TransferError(f"{MAX_KEYS} keys are already in use")
        self.hold(cache)
        lease = self.keys[key] = Lease(key, kind, cache, blocks, layers, seconds, now + seconds)
        if kind == "expect":
            lease.claimed = [0] * layers
        return lease

    def claim(self, request: TransferRequest, now: float) -> Claim[C]:
        """The one check that confines a peer to what was lent to it."""
        key, write, first, count = request.key[: MAX_KEY_CHARS + 1], request.write, request.first, request.count
        layers = range(request.first_layer or 0, (request.first_layer or 0) + request.layers)
        lease = self.keys.get(key)
        if lease is None or (now >= lease.deadline and not lease.claims):
            raise TransferError(f"key {key!r} is unknown: it expired, was removed or was already used")
        if write != (lease.kind == "expect"):
            raise TransferError(f"key {key!r} may not be {'written' if write else 'read'}")
        if first < 0 or count < 0 or (count and first + count > len(lease.blocks)):
            raise TransferError(f"key {key!r} has {len(lease.blocks)} blocks, not {first + count}")
        if request.first_layer is None and request.layers != lease.layers:
            raise Mismatch(f"key {key!r} has {lease.layers} layers, not {request.layers}")
        if not 0 <= layers.start < layers.stop <= lease.layers:
            raise TransferError(f"key {key!r} has layers 0..{lease.layers - 1}, not {layers.start}..{layers.stop - 1}")
        if write and count:
            positions = ((1 << count) - 1) << first
            if any(lease.claimed[layer] & positions for layer in layers):
                raise TransferError(f"some of these blocks of key {key!r} were already pushed")
            for layer in layers:
                lease.claimed[layer] |= positions
        lease.claims += 1
        return Claim(lease, lease.blocks[first : first + count], layers)

    def settle(self, claim: Claim[C], moved: bool, keep: bool, now: float) -> None:
        """Ends a claim. After a failed pull the key stays, for another try; a failed push has spoilt its blocks."""
        lease = claim.lease
        lease.claims -= 1
        if moved:
            lease.deadline = max(lease.deadline, now + lease.seconds)
        if lease.outcome is not None:
            self._end_if_idle(lease)
        elif lease.kind == "offer" and moved and not keep:
            self._end(lease, "pulled")
        elif lease.kind == "expect" and not moved:
            self._end(lease, "failed")
        elif lease.kind == "expect" and not lease.claims and set(lease.claimed) == {(1 << len(lease.blocks)) - 1}:
            self._end(lease, "filled")

    def remove(self, key: str) -> Lease[C] | None:
        lease = self.keys.get(key)
        if lease is not None:
            self._end(lease, "removed")
        return lease

    def expire(self, now: float) -> None:
        """A lease with a transfer under way is spared: the transfer has a deadline of its own."""
        for lease in [lease for lease in self.keys.values() if now >= lease.deadline and not lease.claims]:
            self._end(lease, "expired")

    def take_news(self) -> tuple[list[Lease[C]], list[C]]:
        """The leases that have ended and the caches that were freed since the last call. Nothing touches them now."""
        news = self._ended, self._freed
        self._ended, self._freed = [], []
        return news

    def _end(self, lease: Lease[C], outcome: Outcome) -> None:
        del self.keys[lease.key]
        lease.outcome = outcome
        self._end_if_idle(lease)

    def _end_if_idle(self, lease: Lease[C]) -> None:
        if not lease.claims:
            self._ended.append(lease)
            self.release(lease.cache)

    def _require_owned(self, cache: C) -> None:
        if cache not in self._owned:
            raise ValueError("the cache was deallocated, or belongs to another manager")
