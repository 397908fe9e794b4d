"""The lease book with a lock, a clock and futures, shared by the engine's thread and the transfer threads."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

from engine_adapters.npu_worker.kv.cache import Cache
from engine_adapters.npu_worker.kv.frames import TransferRequest
from engine_adapters.npu_worker.kv.leases import Claim, Kind, Lease, LeaseBook
from engine_adapters.npu_worker.kv.types import Outcome, TransferError, Usage

EXPIRY_INTERVAL_SECONDS = 0.1


class Store:
    """Makes the lease book safe to use from several threads, and ends leases on time."""

    def __init__(self, on_freed: Callable[[Cache], None]) -> None:
        self._book = LeaseBook[Cache]()
        self._lock = threading.Lock()
        self._on_freed = on_freed
        self._endings: dict[Lease[Cache], Future[Outcome]] = {}
        self._interrupts: dict[Claim[Cache], Callable[[], None]] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._expire, name="kv-leases", daemon=True).start()

    @contextmanager
    def book(self) -> Iterator[LeaseBook[Cache]]:
        """Futures resolve after the lock is dropped, so their callbacks may call back in."""
        with self._lock:
            yield self._book
            leases, caches = self._book.take_news()
            endings = [(self._endings.pop(lease), lease.outcome) for lease in leases]
        for cache in caches:
            self._on_freed(cache)
        for ending, outcome in endings:
            assert outcome is not None
            ending.set_result(outcome)

    def grant(self, key: str, kind: Kind, cache: Cache, blocks: Sequence[int], seconds: float) -> Future[Outcome]:
        ending = Future[Outcome]()
        # Running, so that a waiter that gives up cannot cancel the notice that the blocks are free.
        ending.set_running_or_notify_cancel()
        with self.book() as book:
            if self._closed.is_set():
                raise TransferError("the cache manager is closed")
            self._endings[book.grant(key, kind, cache, blocks, cache.layers, seconds, time.monotonic())] = ending
        return ending

    def claim(self, request: TransferRequest, interrupt: Callable[[], None]) -> Claim[Cache]:
        with self.book() as book:
            claim = book.claim(request, time.monotonic())
            self._interrupts[claim] = interrupt
        return claim

    def settle(self, claim: Claim[Cache], moved: bool, keep: bool) -> None:
        with self.book() as book:
            del self._interrupts[claim]
            book.settle(claim, moved, keep, time.monotonic())
            if claim.lease.outcome == "failed":
                self._interrupt(claim.lease)

    def remove(self, key: str) -> bool:
        with self.book() as book:
            lease = book.remove(key)
            if lease is not None:
                self._interrupt(lease)
        return lease is not None

    def usage(self) -> Usage:
        with self._lock:
            return Usage(len(self._book.references), len(self._endings), len(self._interrupts))

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            keys = list(self._book.keys)
        for key in keys:
            self.remove(key)

    def _interrupt(self, lease: Lease[Cache]) -> None:
        for claim, interrupt in self._interrupts.items():
            if claim.lease is lease:
                interrupt()

    def _expire(self) -> None:
        while not self._closed.wait(EXPIRY_INTERVAL_SECONDS):
            with self.book() as book:
                book.expire(time.monotonic())
