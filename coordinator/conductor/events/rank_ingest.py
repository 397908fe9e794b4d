"""Carries one rank's event stream into the index."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import msgspec

from coordinator.conductor.events.sequencer import Position
from coordinator.conductor.events.subscription import Subscribers, Subscription
from coordinator.conductor.index.index import Index
from coordinator.conductor.snapshot.file import SavedRank
from coordinator.conductor.snapshot.rank_dump import RankDump, dump_rank, restore_rank
from coordinator.core.fleet import EventSource, RankId
from engine_adapters.event_parts import PART_BYTES, PART_EVENTS, decode_in_parts
from engine_adapters.events import Batch, Cleared, Event, decode_batch

log = logging.getLogger(__name__)

ApplyEvents = Callable[[RankId, Iterable[Event]], None]


def rank_name(rank: RankId) -> str:
    return f"{rank[0]} rank {rank[1]}"


def _clears(batch: Batch) -> bool:
    return Cleared in map(type, batch.events)


class RankIngest:
    """Decodes one rank's batches, applies them to the index, and saves or restores the rank."""

    def __init__(
        self,
        shared: Subscribers,
        index: Index,
        rank: RankId,
        source: EventSource,
        apply_events: ApplyEvents,
        can_wait: Callable[[], bool],
        saved: SavedRank | None = None,
    ) -> None:
        self.rank = rank
        self.entry = index.ranks[rank]
        self.subscription = Subscription(shared, rank_name(rank), source, self, can_wait)
        self._index = index
        self._apply_events = apply_events
        self._totals = shared.totals
        self._failed = False
        self._unfinished: deque[Iterator[Batch]] = deque()
        """The remaining parts of large batches, and of any batches that came behind them."""
        self._is_dropping = False
        """While a large cache is dropped in steps, what is left of it must not match."""
        self._is_trusted = self.entry.trusted
        self.saved: SavedRank | None = None
        """The rank's record from a snapshot, kept until a replay shows whether it is still true."""
        self._dumped: asyncio.Future[SavedRank | None] | None = None
        layout = self.entry.cache.layout
        if saved is not None and (saved.model, saved.tenant) == (layout.model, layout.namespace):
            self.saved = saved
            self.subscription.sequencer.last = Position(saved.seq, saved.digest)

    def position(self) -> Position | None:
        """The last batch whose blocks are in the index, if any."""
        return self.subscription.sequencer.last if self.saved is None and not self._unfinished else None

    def close(self) -> None:
        self.subscription.close()
        if self._unfinished:
            self.entry.cache.clear()
        self._totals.update(
            past_gaps=self.subscription.sequencer.gaps, past_restarts=self.subscription.sequencer.restarts
        )
        self._finish_dump(None)

    def resync(self) -> None:
        self.subscription.resync()
        self._finish_dump(None)

    async def save(self) -> SavedRank | None:
        """The rank's state at one point of its stream, if it has one."""
        dumped: asyncio.Future[SavedRank | None] = asyncio.get_running_loop().create_future()
        self._dumped = dumped
        self.subscription.run_exclusive(self._dump())
        return await dumped

    def apply(self, payload: bytes) -> None:
        if len(payload) <= PART_BYTES and not self._unfinished:
            batch = decode_batch(payload)
            if len(batch.events) <= PART_EVENTS and not _clears(batch):
                self._apply_part(batch)
                return
        self._unfinished.append(decode_in_parts(payload))
        self.subscription.run_exclusive(self._apply_unfinished())

    def _apply_unfinished(self) -> Iterator[None]:
        while self._unfinished:
            if (part := next(self._unfinished[0], None)) is None:
                self._unfinished.popleft()
            else:
                if _clears(part):
                    unfinished = self._unfinished[0]
                    yield from self.entry.cache.shrink_for_clear()
                    if not self._unfinished or self._unfinished[0] is not unfinished:
                        continue  # The rank was dropped meanwhile.
                self._apply_part(part)
                yield

    def _apply_part(self, batch: Batch) -> None:
        self._totals["zmq_applied"] += len(batch.events)
        if batch.garbled:
            self.garbled(batch.garbled)
        try:
            self._apply_events(self.rank, batch.events)
        except Exception:
            self.garbled()
            if not self._failed:
                log.exception(
                    "%s: a batch of events could not be applied; more will only be counted", rank_name(self.rank)
                )
            self._failed = True

    def garbled(self, count: int = 1) -> None:
        self.entry.cache.counts["garbled"] += count
        self._totals["zmq_garbled"] += count

    def drop(self) -> None:
        if self.saved is not None:
            log.info("%s: replay does not confirm the snapshot, so it is not used", rank_name(self.rank))
        elif blocks := len(self.entry.cache.device):
            log.info("%s: dropping %d blocks: it restarted, or events were lost", rank_name(self.rank), blocks)
        self.saved = None
        self._unfinished.clear()
        if not self.entry.cache.is_slow_to_clear:
            self._finish_drop()
            return
        self._is_dropping = True
        self._index.set_trusted(self.rank, False)
        self._unfinished.append(self._drop_in_steps())
        self.subscription.run_exclusive(self._apply_unfinished())

    def _drop_in_steps(self) -> Iterator[Batch]:
        for _ in self.entry.cache.shrink_for_clear(every_tier=True):
            yield Batch([])
        self._finish_drop()

    def _finish_drop(self) -> None:
        self._index.drop(self.rank)
        if self._is_dropping:
            self._is_dropping = False
            self.set_trusted(self._is_trusted)

    def confirm(self) -> None:
        saved, self.saved = self.saved, None
        if saved is not None:
            self.subscription.run_exclusive(self._restore(saved, self.entry.cache.clears))

    def set_trusted(self, trusted: bool) -> None:
        self._is_trusted = trusted
        self._index.set_trusted(self.rank, trusted and not self._is_dropping)

    def _restore(self, saved: SavedRank, clears: int) -> Iterator[None]:
        cache = self.entry.cache
        if cache.clears != clears:
            return
        try:
            dump = msgspec.msgpack.decode(saved.dump, type=RankDump)
            if dump.holdings and (dump.block_size != cache.block_size or dump.hybrid > cache.layout.hybrid):
                cache.layout.hybrid |= dump.hybrid
                cache.layout.adopt(dump.block_size)
                self._index.layout_changed(cache.layout)
            yield from restore_rank(cache, dump, time.monotonic())
        except (msgspec.DecodeError, LookupError) as error:
            log.warning("%s: its part of the snapshot makes no sense (%s)", rank_name(self.rank), error)
            self._index.drop(self.rank)
        self._apply_events(self.rank, ())

    def _dump(self) -> Iterator[None]:
        saved, position, cache = self.saved, self.position(), self.entry.cache
        try:
            # A drift correction between two slices spoils the dump, so the last try is made in one piece.
            for sliced in (True, True, False):
                if saved is not None or position is None or position != self.position():
                    break
                result: list[bytes] = []
                for _ in dump_rank(cache, result):
                    if sliced:
                        yield
                if result:
                    saved = SavedRank(self.rank, cache.layout.model, cache.layout.namespace, *position, result[0])
        finally:
            self._finish_dump(saved)

    def _finish_dump(self, saved: SavedRank | None) -> None:
        if self._dumped is not None and not self._dumped.done():
            self._dumped.set_result(saved)
        self._dumped = None
