"""Load by rank, from /metrics. The page can run to a megabyte, so only a few lines are parsed."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from engine_adapters.discovery.addresses import MAX_RANKS
from engine_adapters.discovery.fields import number, whole

MAX_PARSED_BYTES = 1 << 20
"""Of one metric's lines. The page is parsed on the supervisor's event loop, so any more are left unread."""
_LEAST_LINE_BYTES = 64

_LABEL = re.compile(r'\b(\w+)="((?:[^"\\]|\\.)*)"')


class RankReading(NamedTuple):
    """One rank's load as its engine reports it."""

    running: int
    waiting: int
    kv_usage: float | None


class LoadReading(NamedTuple):
    """The load of all of an instance's ranks at one time."""

    ranks: dict[int, RankReading]
    tokens_total: float | None = None
    """Rises while the engine works, and falls only when it restarts."""
    started: float | None = None
    asleep: frozenset[int] = frozenset()
    """The ranks that were put to sleep. They pass /health, and queue requests until they are woken."""


class MetricNames(NamedTuple):
    """The names under which an engine's /metrics gives its load."""

    rank_label: str
    running: bytes
    waiting: bytes
    usage: tuple[bytes, ...]
    """The used share of the cache; the first name that the page has counts."""
    counters: tuple[bytes, ...]
    """Counters of tokens, which show that the engine makes progress."""
    awake: tuple[bytes, str, str] | None = None
    """The name, a label and that label's value of the gauge that is 0 while a rank sleeps."""


def samples(page: bytes, name: bytes) -> Iterator[tuple[dict[str, str], float]]:
    start, left = page.find(name), MAX_PARSED_BYTES
    while start >= 0:
        end = page.find(b"\n", start)
        end = len(page) if end < 0 else end
        if (left := left - max(end - start, _LEAST_LINE_BYTES)) < 0:
            return
        rest = page[start + len(name) : end]
        if (start == 0 or page[start - 1] == 10) and rest[:1] in (b"{", b" "):
            labels, _, tail = rest.decode(errors="replace").rpartition("}")
            if (value := number(next(iter(tail.split()), None))) is not None:
                yield dict(_LABEL.findall(labels)), value
        start = page.find(name, end)


def read_metrics(page: bytes, names: MetricNames) -> LoadReading:
    running, waiting = (_by_rank(page, name, names.rank_label) for name in (names.running, names.waiting))
    usage = next((found for name in names.usage if (found := _by_rank(page, name, names.rank_label))), {})
    counts = [value for name in names.counters for _, value in samples(page, name)]
    return LoadReading(
        {rank: rank_reading(count, waiting.get(rank), usage.get(rank)) for rank, count in running.items()},
        sum(counts) if counts else None,
        next((value for _, value in samples(page, b"process_start_time_seconds")), None),
        _asleep(page, names),
    )


def _asleep(page: bytes, names: MetricNames) -> frozenset[int]:
    if names.awake is None:
        return frozenset()
    name, label, state = names.awake
    sleeping = (labels for labels, value in samples(page, name) if labels.get(label) == state and not value)
    ranks = (whole(labels.get(names.rank_label) or 0, 0, MAX_RANKS - 1) for labels in sleeping)
    return frozenset(rank for rank in ranks if rank is not None)


def rank_reading(running: object, waiting: object, usage: float | None) -> RankReading:
    return RankReading(whole(running, 0) or 0, whole(waiting, 0) or 0, usage and min(max(usage, 0.0), 1.0))


def _by_rank(page: bytes, name: bytes, label: str) -> dict[int, float]:
    """Tensor-parallel workers repeat their rank's figure, so the largest is taken, not the sum."""
    values: dict[int, float] = {}
    for labels, value in samples(page, name):
        if (rank := whole(labels.get(label) or 0, 0, MAX_RANKS - 1)) is not None:
            values[rank] = max(value, values.get(rank, 0.0))
    return values
