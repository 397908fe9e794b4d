"""Keeps the index and the event subscriptions in step with the supervisors' fleet."""

import asyncio
import time
from collections.abc import Sequence

from coordinator.conductor.events.health import warn_of_silence
from coordinator.conductor.events.ingest import Ingest
from coordinator.conductor.events.rank_ingest import ApplyEvents, RankIngest
from coordinator.conductor.index.index import Index
from coordinator.core.fleet import Instance, RankId

RESTART_NEWS_SECONDS = 60.0
"""A supervisor hears of a restart within this time of our own reconnection."""
OVERDUE_SECONDS = 1.0
_RANKS_PER_SLICE = 64


class FleetSync:
    """Adds, removes and resubscribes ranks as the fleet changes, and checks on those that have gone quiet."""

    def __init__(self, index: Index, ingest: Ingest, apply_events: ApplyEvents) -> None:
        self.instances: dict[str, Instance] = {}
        self._index = index
        self._ingest = ingest
        self._apply_events = apply_events
        self._warned: set[RankId] = set()
        self._replay_asked_for: dict[RankId, float] = {}
        self._started_at: dict[str, float] = {}
        """When we were told each instance's `started`."""

    def set_fleet(self, instances: Sequence[Instance], now: float) -> None:
        index, ingest = self._index, self._ingest
        before, self.instances = self.instances, {instance.id: instance for instance in instances}
        index.set_fleet(instances)
        for rank, rank_ingest in list(ingest.by_rank.items()):
            if index.ranks.get(rank) is not rank_ingest.entry:
                ingest.close(rank)
        self._warned &= index.ranks.keys()
        self._replay_asked_for = {rank: since for rank, since in self._replay_asked_for.items() if rank in index.ranks}
        self._started_at = {name: self._started_at.get(name, now) for name in self.instances}
        for instance in instances:
            old = before.get(instance.id)
            if old != instance:
                self._follow(instance, old is not None and instance.started not in (None, old.started), now)

    async def tick(self) -> None:
        for count, (rank, entry) in enumerate(list(self._index.ranks.items()), 1):
            if count % _RANKS_PER_SLICE == 0:
                await asyncio.sleep(0)
            if self._index.ranks.get(rank) is not entry or rank[0] not in self.instances:
                continue
            now = time.monotonic()
            self._index.tick(rank, now)
            rank_ingest = self._ingest.by_rank.get(rank)
            overdue = entry.unanswered and now - entry.unanswered_since >= OVERDUE_SECONDS
            if overdue and rank_ingest is not None and self._replay_asked_for.get(rank) != entry.unanswered_since:
                # A lost batch shows only when the next one comes, and an idle engine sends none.
                self._replay_asked_for[rank] = entry.unanswered_since
                rank_ingest.subscription.catch_up()
            elif not entry.silent:
                self._warned.discard(rank)
            elif rank not in self._warned:
                self._warned.add(rank)
                warn_of_silence(self.instances[rank[0]], entry, rank_ingest)

    def _follow(self, instance: Instance, restarted: bool, now: float) -> None:
        for each in instance.ranks:
            rank = (instance.id, each.dp_rank)
            rank_ingest = self._ingest.by_rank.get(rank)
            if each.events is None:
                if rank_ingest is not None and instance.state != "down":
                    self._ingest.close(rank)
                    self._index.drop(rank)
                    self._index.set_trusted(rank, False)
            elif rank_ingest is None or rank_ingest.subscription.source != each.events:
                self._index.set_trusted(rank, False)
                self._ingest.open(rank, each.events, self._apply_events)
            else:
                rank_ingest.subscription.retry_connection()
                if restarted and not self._cleared_since_restart(rank_ingest, now):
                    rank_ingest.subscription.doubt()
        if restarted:
            self._started_at[instance.id] = now

    def _cleared_since_restart(self, rank_ingest: RankIngest, now: float) -> bool:
        """True if reconnecting has already cleared this rank after the restart.

        With no replay socket, clearing it again would lose valid blocks.
        """
        subscription = rank_ingest.subscription
        since = max(self._started_at[rank_ingest.rank[0]], now - RESTART_NEWS_SECONDS)
        return not subscription.replay_works and subscription.connections > 1 and subscription.connected_at > since
