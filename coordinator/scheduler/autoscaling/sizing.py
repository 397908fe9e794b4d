"""The fewest instances that would carry a demand, by prefill time, running sequences and cache."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from coordinator.core.demand import PromptDemand
from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import RankLoad

MAX_INSTANCES = 10_000
MAX_PREFILL_SHARE = 0.8
"""Of a rank's time, however lax the target."""
MIN_PREFILL_SHARE = 0.2
"""A target that would need ranks to be idler than this is too short for the prompts, and more would barely help."""
TAIL_WAITS = 3.0
"""In a queue that is served in order, about nine requests in ten wait less than this many mean waits."""
SEQUENCE_SHARE = 0.75
"""Of a rank's limit on running sequences, and of the memory that they can have."""
CACHE_SHARE = 0.8
"""Of the caches' capacity. Conversations never spread quite evenly, and every rank keeps the common prefixes."""


@dataclass(frozen=True, slots=True)
class InstanceGroup:
    """The instances of one model and role: what a typical one has, and what runs on all of them."""

    ranks: float = 1.0
    capacity_tokens: float = math.inf
    """Of one rank."""
    max_running: float = math.inf
    sequences: float = 0.0
    """Running, or waiting to."""
    full_ranks: float = 0.0
    """How many ranks' KV memory the running sequences fill."""

    @classmethod
    def of(cls, instances: Sequence[Instance], loads: Mapping[RankId, RankLoad]) -> "InstanceGroup":
        """There must be at least one instance."""
        ranks = [loads.get((each.id, rank.dp_rank), RankLoad()) for each in instances for rank in each.ranks]
        running = sum(load.in_flight for load in ranks)
        return cls(
            ranks=max(len(ranks) / len(instances), 1.0),
            capacity_tokens=fmean([each.capacity_tokens for each in instances if each.capacity_tokens] or [math.inf]),
            max_running=fmean([load.max_running for load in ranks if load.max_running] or [math.inf]),
            # A queue that has built up says that there are too few ranks, but not by how many.
            sequences=running + min(sum(load.queued for load in ranks), running),
            full_ranks=sum(load.kv_usage or 0.0 for load in ranks),
        )

    @classmethod
    def mean(cls, groups: Sequence["InstanceGroup"]) -> "InstanceGroup":
        """The last of them, with the mean of their loads."""
        sequences, full_ranks = fmean(each.sequences for each in groups), fmean(each.full_ranks for each in groups)
        return replace(groups[-1], sequences=sequences, full_ranks=full_ranks)


def instances_for_sequences(group: InstanceGroup, growth: float = 1.0) -> int:
    """`growth` multiplies the demand, here and below."""
    ranks = growth * max(group.sequences / group.max_running, group.full_ranks) / SEQUENCE_SHARE
    return min(math.ceil(ranks / group.ranks), MAX_INSTANCES)


def instances_for_prompts(
    group: InstanceGroup, demand: PromptDemand, target_seconds: float, growth: float = 1.0
) -> int:
    """More instances bring more prefill time, and also more cache, which makes the work less."""

    def is_enough(instances: int) -> bool:
        return _meets_target(instances * group.ranks / growth, group.capacity_tokens, demand, target_seconds)

    return bisect_left(range(MAX_INSTANCES), True, lo=1, key=is_enough)


def _meets_target(ranks: float, capacity_tokens: float, demand: PromptDemand, target_seconds: float) -> bool:
    seconds, squares = demand.work.seconds, demand.work.squares
    room_tokens = CACHE_SHARE * ranks * capacity_tokens
    for step in demand.working_set:
        if step.tokens > room_tokens:
            lost_share = 1 - room_tokens / step.tokens if room_tokens > 0 else 1.0
            seconds += lost_share * step.if_evicted.seconds
            squares += lost_share * step.if_evicted.squares
        room_tokens -= step.tokens
    if (busy_share := seconds / ranks) > MAX_PREFILL_SHARE:
        return False
    # A conversation waits for the rank that has its cache, so each rank is a queue by itself (Pollaczek-Khinchine).
    mean_wait_seconds = squares / ranks / (2 * (1 - busy_share))
    return busy_share <= MIN_PREFILL_SHARE or TAIL_WAITS * mean_wait_seconds <= target_seconds
