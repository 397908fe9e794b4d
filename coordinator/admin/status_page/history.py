"""Hit rate and time to first token over the last half hour, from the front ends' running totals."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from coordinator.core.fleet import RankId
from coordinator.core.records import MetricFamily

STEP_SECONDS = 5.0
POINTS = 360
RECENT_STEPS = 60
"""The page's headline figures cover this many steps."""

_PREFIX = "kv_coordinator_"
_BUCKET = "time_to_first_token_seconds_bucket"


class Point(Struct):
    """What happened in the step that ended at `time`. None means that nothing was observed."""

    time: float
    requests_per_second: float
    predicted_hit_rate: float | None
    reported_hit_rate: float | None
    mean_first_token_seconds: float | None
    p90_first_token_seconds: float | None


class RankShare(Struct):
    """One rank's part of its peers' recent requests, and of the time for which those were open."""

    instance: str
    dp_rank: int
    requests: float | None
    open_time: float | None


class _Step(NamedTuple):
    seconds: float
    increases: dict[tuple[str, float], float]
    finished: Counter[RankId]
    seen_open: Counter[RankId]


class History:
    """Turns the front ends' running totals into one point for each few seconds."""

    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=POINTS)
        self.misses: Counter[str] = Counter()
        """Since the start, by cause; likewise `fallbacks`."""
        self.fallbacks: Counter[str] = Counter()
        self._totals: dict[tuple[str, float], float] = {}
        self._time: float | None = None
        self._recent: deque[_Step] = deque(maxlen=RECENT_STEPS)

    @property
    def recent_seconds(self) -> float:
        return sum(step.seconds for step in self._recent)

    def recent(self) -> Point | None:
        """The last few minutes as one point, so that each rate is weighted by its tokens or its requests."""
        if not self._recent:
            return None
        increases: dict[tuple[str, float], float] = {}
        for step in self._recent:
            for key, increase in step.increases.items():
                increases[key] = increases.get(key, 0) + increase
        return _point(increases, self.points[-1].time, self.recent_seconds)

    def rank_shares(self, groups: Iterable[Sequence[RankId]]) -> list[RankShare]:
        """Each group is of ranks that share the same work."""
        finished: Counter[RankId] = Counter()
        seen_open: Counter[RankId] = Counter()
        for step in self._recent:
            finished.update(step.finished)
            seen_open.update(step.seen_open)

        def shares(counts: Counter[RankId], ranks: Sequence[RankId]) -> list[float | None]:
            total = sum(counts[rank] for rank in ranks)
            return [counts[rank] / total if total else None for rank in ranks]

        return [
            RankShare(*rank, requests, open_time)
            for ranks in groups
            for rank, requests, open_time in zip(ranks, shares(finished, ranks), shares(seen_open, ranks), strict=True)
        ]

    def add(
        self, families: Iterable[MetricFamily], now: float, finished: Counter[RankId], seen_open: Counter[RankId]
    ) -> None:
        """`families` are running totals. The two counters are of this step alone."""
        totals: dict[tuple[str, float], float] = {}
        self.misses, self.fallbacks = Counter(), Counter()
        for family in families:
            for name, labels, value in family.samples:
                key = name.removeprefix(_PREFIX), float(labels.get("le", 0))
                totals[key] = totals.get(key, 0) + value
                if key[0] == "cache_misses_total":
                    self.misses[labels["cause"]] += int(value)
                elif key[0] == "fallbacks_total":
                    self.fallbacks[labels["reason"]] += int(value)
        # A model's series go when it does, which makes totals fall.
        step = {key: max(total - self._totals.get(key, 0), 0) for key, total in totals.items()}
        if self._time is not None and now > self._time:
            self.points.append(_point(step, now, now - self._time))
            self._recent.append(_Step(now - self._time, step, finished, seen_open))
        self._totals, self._time = totals, now


def _point(step: dict[tuple[str, float], float], now: float, seconds: float) -> Point:
    def ratio(part: str, whole: str) -> float | None:
        return step.get((part, 0), 0) / step[whole, 0] if step.get((whole, 0)) else None

    return Point(
        now,
        step.get(("requests_total", 0), 0) / seconds,
        ratio("predicted_cached_tokens_total", "prompt_tokens_total"),
        ratio("reported_cached_tokens_total", "reported_prompt_tokens_total"),
        ratio("time_to_first_token_seconds_sum", "time_to_first_token_seconds_count"),
        quantile(sorted((bound, count) for (name, bound), count in step.items() if name == _BUCKET), 0.9),
    )


def quantile(buckets: list[tuple[float, float]], share: float) -> float | None:
    """From cumulative (upper bound, count) pairs, by linear interpolation as Prometheus does it."""
    wanted = share * buckets[-1][1] if buckets else 0
    lower, below = 0.0, 0.0
    for bound, count in buckets if wanted else ():
        if count >= wanted:
            return lower if math.isinf(bound) else lower + (bound - lower) * (wanted - below) / (count - below)
        lower, below = bound, count
    return None
