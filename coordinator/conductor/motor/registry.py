"""The workers and pools that Motor has registered, and their subscriptions."""

import asyncio
import logging
import re
import time
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from msgspec.structs import replace

from coordinator.conductor.events.ingest import Ingest
from coordinator.conductor.events.sockets import check_endpoint
from coordinator.conductor.index.index import Index
from coordinator.conductor.index.layout import BlockLayout
from coordinator.conductor.index.rank_cache import OFFERED, RankCache
from coordinator.conductor.motor import wire
from coordinator.conductor.motor.pool_ingest import PoolIngest
from coordinator.conductor.motor.pools import PooledBlocks
from coordinator.conductor.motor.wire import MotorError, MotorOptions, Registration
from coordinator.core.fleet import EventSource, RankId
from engine_adapters.engines import engine_named_in, profile_of
from engine_adapters.events import DEVICE, HOST, TIERS, Cleared, Event, Stored

log = logging.getLogger(__name__)

MAX_REGISTRATIONS = 8192
_is_pool = re.compile(r"(mooncake|memcache|yuanrong)-pool(-|$)", re.IGNORECASE).match


class Registry:
    """The workers and pools that were registered through Motor's API."""

    def __init__(self, index: Index, ingest: Ingest, options: MotorOptions) -> None:
        self.index = index
        self.ingest = ingest
        self.options = options
        self.workers: dict[str, dict[int, Registration]] = {}
        self.pooled = PooledBlocks(options)
        self._pools: dict[str, PoolIngest] = {}
        self._by_host: dict[str | None, list[RankCache]] = {}
        self._by_host_version = -1

    async def run(self) -> None:
        def expire() -> bool:
            return self.pooled.expire_some(time.monotonic())

        while True:
            await asyncio.sleep(self.options.maintenance_interval_seconds)
            self.ingest.run_sliced(expire)

    def register(self, new: Registration) -> None:
        name, rank = new.instance_id, (new.instance_id, new.dp_rank)
        source, pool_endpoints = _streams(new)
        if name not in self.workers and name in self.index.layouts:
            raise MotorError(409, f"instance {name} belongs to a kv-coordinator fleet")
        ranks = self.workers.get(name, {})
        if new.dp_rank not in ranks and sum(map(len, self.workers.values())) >= MAX_REGISTRATIONS:
            raise MotorError(500, f"no more than {MAX_REGISTRATIONS} ranks can be registered")
        for old in list(ranks.values()):
            moved = (old.modelname, old.namespace) != (new.modelname, new.namespace)
            if moved or (old.dp_rank == new.dp_rank and old.backend != new.backend):
                self.unregister((name, old.dp_rank))
        self.workers.setdefault(name, {})[new.dp_rank] = new
        if not _is_pool(name):
            self._add_worker(new, source)
        self._own_pools(rank, pool_endpoints)

    def unregister(self, rank: RankId) -> None:
        name, dp_rank = rank
        if self.workers.get(name, {}).pop(dp_rank, None) is None:
            what = f"instance {name} dp_rank {dp_rank}" if name in self.workers else f"instance {name}"
            raise MotorError(404, f"{what} not found")
        if not self.workers[name]:
            del self.workers[name]
        self._own_pools(rank, {})
        if not _is_pool(name):
            self.ingest.close(rank)
            self.index.remove_rank(rank)

    def yield_to(self, instance_ids: set[str]) -> None:
        """A supervisor's instance takes the place of a registered one with the same id."""
        for name in instance_ids & self.workers.keys():
            log.warning("%s is now part of a supervisor's fleet, so its registration is dropped", name)
            for dp_rank in list(self.workers[name]):
                self.unregister((name, dp_rank))

    def _add_worker(self, new: Registration, source: EventSource | None) -> None:
        index, rank = self.index, (new.instance_id, new.dp_rank)
        layout = index.layouts.get(new.instance_id) or BlockLayout(
            new.instance_id, new.modelname, new.block_size, new.namespace
        )
        entry = index.ranks.get(rank) or index.add_rank(layout, new.dp_rank)
        profile = profile_of(engine_named_in(new.type), None)
        # A client that posts events may post them again, so only an engine's own stream is counted.
        entry.cache.count_copies(source is not None and profile.counts_duplicates)
        if source is not None and self.options.identity_mode == "v1":
            layout.traits = replace(layout.traits, offload_shows_scope=profile.events.offload_shows_scope)
        layout.configure(new.block_size)
        if layout.block_size != entry.cache.block_size:
            index.layout_changed(layout)
        rank_ingest = self.ingest.by_rank.get(rank)
        if source is None:
            self.ingest.close(rank)
            index.set_trusted(rank, True)
        elif rank_ingest is None or rank_ingest.subscription.source != source:
            rank_ingest = self.ingest.open(rank, source, self._apply_engine_events)
            if source.replay_endpoint is None and rank_ingest.saved is None:
                # Motor expects the blocks to stay, and nothing can check them.
                rank_ingest.subscription.sequencer.last = None
        else:
            rank_ingest.subscription.retry_connection()

    def _own_pools(self, rank: RankId, endpoints: dict[str, int]) -> None:
        for endpoint, tier in endpoints.items():
            if endpoint not in self._pools:
                self._pools[endpoint] = PoolIngest(self.ingest.shared, endpoint, tier, self.pooled, self._targets)
            self._pools[endpoint].owners.add(rank)
        for endpoint, pool in list(self._pools.items()):
            if endpoint not in endpoints:
                pool.owners.discard(rank)
                if not pool.owners:
                    self._pools.pop(endpoint).subscription.close()

    def _apply_engine_events(self, rank: RankId, events: Iterable[Event]) -> None:
        now, cache = time.monotonic(), self.index.ranks[rank].cache
        for event in events:
            if isinstance(event, Stored):
                if self.options.identity_mode == "legacy":
                    event.adapter = event.salt = None
                if event.tier != DEVICE and self._pools:
                    event.tier = OFFERED
                    self.index.apply(rank, [event], now)
                    self.pooled.offered(cache, event.hashes, now)
                    continue
            if isinstance(event, Cleared) and self._pools:
                cache.counts["cleared"] += 1
                cache.clear([DEVICE])
            else:
                self.index.apply(rank, [event], now)

    def _targets(self, pool: PoolIngest, event: wire.Event) -> Sequence[RankCache]:
        """The ranks on the node that holds the blocks; failing that, those that the stream was registered for."""
        if self._by_host_version != self.ingest.version:
            self._by_host_version, self._by_host = self.ingest.version, {}
            for each in self.ingest.by_rank.values():
                self._by_host.setdefault(_host(each.subscription.source.endpoint), []).append(each.entry.cache)
        node = event.backend_id or _host(pool.endpoint) or ""
        targets = self._by_host.get(node) or (self._by_host.get(_host(f"tcp://{node}")) if ":" in node else None)
        if not targets:
            named = [(node, dp_rank) for dp_rank in self.workers.get(node, ()) if event.dp_rank in (None, dp_rank)]
            targets = [self.index.ranks[rank].cache for rank in named or pool.owners if rank in self.index.ranks]
        # A pool need not call the model what Motor calls it, so its names only choose between ranks.
        targets = [cache for cache in targets if cache.layout.model == event.model_name] or targets
        return [cache for cache in targets if cache.layout.namespace == event.tenant_id] or targets


def _host(endpoint: str) -> str | None:
    try:
        return urlsplit(endpoint).hostname
    except ValueError:
        return None


def _streams(new: Registration) -> tuple[EventSource | None, dict[str, int]]:
    """The engine's stream, and the pools' endpoints with their tiers. The engine's URL is never taken for a pool's."""
    urls: list[tuple[int, str]] = []
    try:
        for medium, url in (new.medium_endpoints or {}).items():
            if medium.lower() in TIERS:
                urls.append((TIERS[medium.lower()], url))
            else:
                log.warning("%s: ignoring the endpoint of the unknown medium %r", new.instance_id, medium)
        if not new.medium_endpoints and new.endpoint is not None:
            urls.append((DEVICE, new.endpoint))
        for url in [url for _, url in urls] + ([new.replay_endpoint] if new.replay_endpoint else []):
            check_endpoint(url)
    except ValueError as error:
        raise MotorError(500, str(error)) from None
    urls.sort(reverse=True)
    engine_url = None if _is_pool(new.instance_id) else next((url for tier, url in urls if tier == DEVICE), None)
    source = EventSource(engine_url, new.replay_endpoint or None) if engine_url else None
    return source, {url: tier or HOST for tier, url in urls if url != engine_url}
