"""Follows every rank's event stream, and saves their state in snapshots."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from pathlib import Path

from coordinator.conductor.conversations.turns import SentTurn
from coordinator.conductor.events.rank_ingest import ApplyEvents, RankIngest
from coordinator.conductor.events.sockets import FILES_PER_RANK, SPARE_FILES
from coordinator.conductor.events.subscription import Subscribers
from coordinator.conductor.events.time_slicer import Step
from coordinator.conductor.index.index import Index
from coordinator.conductor.snapshot.file import SnapshotWriter, read_snapshot
from coordinator.conductor.snapshot.turn_dump import SavedTurns, TurnDump, dump_turn
from coordinator.core.fleet import EventSource, RankId
from coordinator.process.file_limit import raise_file_limit

log = logging.getLogger(__name__)

SNAPSHOT_SECONDS = 10.0
SNAPSHOT_TIME_SHARE = 0.05
UNCLAIMED_SECONDS = 600.0
"""How long a snapshot's rank waits for a supervisor, or Motor, to name it."""
TURNS_PER_RECORD = 16


class Ingest:
    """Opens and closes the ranks' event streams, and writes their snapshots."""

    def __init__(self, index: Index, snapshot_file: Path | None, can_wait: Callable[[RankId], bool]) -> None:
        """`can_wait` tells whether a rank's events may be applied a little late."""
        self.by_rank: dict[RankId, RankIngest] = {}
        self.version = 0
        """Rises whenever a rank is opened or closed."""
        self.shared = Subscribers()
        self._index = index
        self._can_wait = can_wait
        self._snapshot_file = snapshot_file
        turns: list[TurnDump] = []
        self._unclaimed = read_snapshot(snapshot_file, turns) if snapshot_file else {}
        self._unclaimed_turns = SavedTurns(turns)
        self._unclaimed_until = time.monotonic() + UNCLAIMED_SECONDS
        self._file_limit = raise_file_limit()
        self._warned_of_limit = False
        self._written: object = None

    def open(self, rank: RankId, source: EventSource, apply_events: ApplyEvents) -> RankIngest:
        """A rank that was followed elsewhere keeps its blocks if the new source's replay confirms them."""
        old = self.by_rank.get(rank)
        position = old.position() if old else None
        self.close(rank)
        saved = self._unclaimed.pop(rank, None)
        self._unclaimed_turns.restore(self._index.ranks[rank].cache, self._index.conversations.turns)
        can_wait = partial(self._can_wait, rank)
        rank_ingest = self.by_rank[rank] = RankIngest(
            self.shared, self._index, rank, source, apply_events, can_wait, saved
        )
        if position is not None:
            rank_ingest.subscription.sequencer.last = position
        if FILES_PER_RANK * len(self.by_rank) + SPARE_FILES > self._file_limit and not self._warned_of_limit:
            self._warned_of_limit = True
            log.error(
                "the limit of %d open files is too low for %d ranks or more, so some will stay unconnected; "
                "allow %d a rank and %d more (ulimit -Hn, or LimitNOFILE for systemd)",
                self._file_limit,
                len(self.by_rank),
                FILES_PER_RANK,
                SPARE_FILES,
            )
        return rank_ingest

    def close(self, rank: RankId) -> None:
        self.version += 1
        if (rank_ingest := self.by_rank.pop(rank, None)) is not None:
            if rank_ingest.saved is not None:
                self._unclaimed[rank] = rank_ingest.saved
            rank_ingest.close()

    def run_sliced(self, step: Step) -> None:
        """Calls `step` until it returns False, taking turns with the events and leaving time for placements."""
        self.shared.slicer.wake(step)

    async def close_all(self) -> None:
        """Ends every subscription, and ZMQ's thread."""
        tasks = [each.subscription.task for each in self.by_rank.values()]
        for rank in list(self.by_rank):
            self.close(rank)
        await asyncio.gather(*tasks, return_exceptions=True)
        self.shared.context.destroy()

    async def keep_snapshots(self) -> None:
        took_seconds = 0.0
        while self._snapshot_file is not None:
            await asyncio.sleep(max(SNAPSHOT_SECONDS, took_seconds / SNAPSHOT_TIME_SHARE))
            began = time.monotonic()
            await self.write_snapshot()
            took_seconds = time.monotonic() - began

    async def write_snapshot(self) -> None:
        if time.monotonic() > self._unclaimed_until:
            self._unclaimed.clear()
            self._unclaimed_turns.by_rank.clear()
        state = [
            (rank, rank_ingest.position(), rank_ingest.entry.cache.changes)
            for rank, rank_ingest in self.by_rank.items()
        ]
        if self._snapshot_file is None or not state:
            return
        turns = self._index.conversations.turns.worth_saving()
        if (state, len(turns)) == self._written:
            return
        try:
            writer = await asyncio.to_thread(SnapshotWriter, self._snapshot_file)
            try:
                for rank in [*self.by_rank, *self._unclaimed]:
                    rank_ingest = self.by_rank.get(rank)
                    if (saved := await rank_ingest.save() if rank_ingest else self._unclaimed.get(rank)) is not None:
                        await asyncio.to_thread(writer.add, saved)
                await self._write_turns(writer, turns)
                await asyncio.to_thread(writer.commit)
            except BaseException:
                writer.abandon()
                raise
            self._written = state, len(turns)
        except OSError as error:
            log.warning("could not write the snapshot %s: %s", self._snapshot_file, error)

    async def _write_turns(self, writer: SnapshotWriter, turns: list[SentTurn]) -> None:
        dumps = chain(*self._unclaimed_turns.by_rank.values(), map(dump_turn, turns))
        while record := list(islice(dumps, TURNS_PER_RECORD)):
            await asyncio.to_thread(writer.add_turns, record)
