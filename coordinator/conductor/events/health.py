"""Says how each rank's event stream is doing, in status replies and in the log."""

import logging
import math

from coordinator.conductor.events.rank_ingest import RankIngest
from coordinator.conductor.index.index import RankEntry
from coordinator.conductor.index.rank_cache import TIER_NAMES
from coordinator.core.fleet import Instance
from coordinator.ipc.conductor import StreamState, StreamStatus
from engine_adapters.remedies import REMEDIES

log = logging.getLogger(__name__)


def stream_status(entry: RankEntry, rank_ingest: RankIngest | None, now: float) -> StreamStatus:
    cache = entry.cache
    status = StreamStatus(
        state="off",
        block_size=cache.block_size,
        blocks={name: len(blocks) for name, blocks in zip(TIER_NAMES, cache.tiers, strict=False)},
        events=dict(cache.counts),
        drift_blocks=entry.drift.blocks + cache.surplus_blocks,
        last_event_age_seconds=None if cache.last_event_at == -math.inf else now - cache.last_event_at,
        approximate=entry.approximate,
    )
    if rank_ingest is not None:
        subscription = rank_ingest.subscription
        state: StreamState = "replaying" if subscription.replaying else "live"
        status.state = "silent" if entry.silent else state if subscription.connected else "connecting"
        status.endpoint = subscription.source.endpoint
        status.connected = subscription.connected
        status.replay_works = subscription.replay_works if subscription.source.replay_endpoint else False
        status.gaps, status.restarts = subscription.sequencer.gaps, subscription.sequencer.restarts
        status.problem = subscription.problem
    return status


def warn_of_silence(instance: Instance, entry: RankEntry, rank_ingest: RankIngest | None) -> None:
    fix = f"keep prefix caching on and {REMEDIES[instance.engine].events}"
    if not entry.cache.layout.traits.chained:
        cause, fix = "this release's events do not link blocks to their parents", "upgrade the engine"
    elif rank_ingest is None:
        cause = "no event endpoint is known"
    elif rank_ingest.subscription.connected:
        cause = f"no events on {rank_ingest.subscription.source.endpoint} after {entry.unanswered} requests"
    else:
        subscription = rank_ingest.subscription
        cause = f"no events, as {subscription.source.endpoint} is not connected ({subscription.problem or 'waiting'})"
        fix += ", and check that this port is reachable and matches kv_events"
    log.warning(
        "%s rank %d is silent: %s; %s. Until then its cache is approximate, estimated from our own placements",
        *entry.cache.rank,
        cause,
        fix,
    )
