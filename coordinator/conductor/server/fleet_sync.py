"""Keeps the index and the feeds in step with the supervisors' fleet."""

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
    def __init__(self, index: Index, feeds: Ingest, apply_events: ApplyEvents) -> None:
        self.instances: dict[str, Instance] = {}
        self._index = index
        self._feeds = feeds
        self._apply_events = apply_events
        self._warned: set[RankId] = set()
        self._chased: dict[RankId, float] = {}
        self._started_at: dict[str, float] = {}
        """When we were told each instance's `started`."""

    def set_fleet(self, instances: Sequence[Instance], now: float) -> None:
        index, feeds = self._index, self._feeds
        before, self.instances = self.instances, {instance.id: instance for instance in instances}
        index.set_fleet(instances)
        for rank, feed in list(feeds.by_rank.items()):
            if index.ranks.get(rank) is not feed.entry:
                feeds.close(rank)
        self._warned &= index.ranks.keys()
        self._chased = {rank: since for rank, since in self._chased.items() if rank in index.ranks}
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
            feed = self._feeds.by_rank.get(rank)
            overdue = entry.unanswered and now - entry.unanswered_since >= OVERDUE_SECONDS
            if overdue and feed is not None and self._chased.get(rank) != entry.unanswered_since:
                # A lost batch shows only when the next one comes, and an idle engine sends none.
                self._chased[rank] = entry.unanswered_since
                feed.subscription.catch_up()
            elif not entry.silent:
                self._warned.discard(rank)
            elif rank not in self._warned:
                self._warned.add(rank)
                warn_of_silence(self.instances[rank[0]], entry, feed)

    def _follow(self, instance: Instance, restarted: bool, now: float) -> None:
        for each in instance.ranks:
            rank = (instance.id, each.dp_rank)
            feed = self._feeds.by_rank.get(rank)
            if each.events is None:
                if feed is not None and instance.state != "down":
                    self._feeds.close(rank)
                    self._index.drop(rank)
                    self._index.set_trusted(rank, False)
            elif feed is None or feed.subscription.source != each.events:
                self._index.set_trusted(rank, False)
                self._feeds.open(rank, each.events, self._apply_events)
            else:
                feed.subscription.retry_connection()
                if restarted and not self._already_dropped(feed, now):
                    feed.subscription.doubt()
        if restarted:
            self._started_at[instance.id] = now

    def _already_dropped(self, feed: RankIngest, now: float) -> bool:
        """Without replay a doubt costs every block, and those that came over a new connection are good."""
        subscription = feed.subscription
        since = max(self._started_at[feed.rank[0]], now - RESTART_NEWS_SECONDS)
        return not subscription.replay_works and subscription.connections > 1 and subscription.connected_at > since
