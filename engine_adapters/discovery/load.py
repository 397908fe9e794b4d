"""Load by rank, from /metrics or /v1/loads. A metrics page can run to a megabyte, so only a few lines are parsed."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from engine_adapters.discovery.addresses import MAX_RANKS
from engine_adapters.discovery.fields import number, section, sections, whole

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


class RankReading(NamedTuple):
    running: int
    waiting: int
    kv_usage: float | None


class LoadReading(NamedTuple):
    ranks: dict[int, RankReading]
    tokens_total: float | None = None
    """Rises while the engine works, and falls only when it restarts."""
    started: float | None = None


class _Names(NamedTuple):
    rank_label: str
    running: bytes
    waiting: bytes
    usage: tuple[bytes, ...]
    counters: tuple[bytes, ...]


_VLLM = _Names(
    "engine",
    b"vllm:num_requests_running",
    b"vllm:num_requests_waiting",
    (b"vllm:kv_cache_usage_perc", b"vllm:gpu_cache_usage_perc"),
    (b"vllm:prompt_tokens_total", b"vllm:generation_tokens_total"),
)
_SGLANG = _Names(
    "dp_rank",
    b"sglang:num_running_reqs",
    b"sglang:num_queue_reqs",
    (b"sglang:token_usage",),
    (b"sglang:prompt_tokens_total", b"sglang:generation_tokens_total"),
)


def samples(page: bytes, name: bytes) -> Iterator[tuple[dict[str, str], float]]:
    start = page.find(name)
    while start >= 0:
        end = page.find(b"\n", start)
        end = len(page) if end < 0 else end
        rest = page[start + len(name) : end]
        if (start == 0 or page[start - 1] == 10) and rest[:1] in (b"{", b" "):
            labels, _, tail = rest.decode(errors="replace").rpartition("}")
            if (value := number(next(iter(tail.split()), None))) is not None:
                yield dict(_LABEL.findall(labels)), value
        start = page.find(name, end)


def read_metrics(page: bytes) -> LoadReading:
    names = _VLLM if _VLLM.running in page else _SGLANG
    running, waiting = (_by_rank(page, name, names.rank_label) for name in (names.running, names.waiting))
    usage = next((found for name in names.usage if (found := _by_rank(page, name, names.rank_label))), {})
    counts = [value for name in names.counters for _, value in samples(page, name)]
    return LoadReading(
        {rank: _reading(count, waiting.get(rank), usage.get(rank)) for rank, count in running.items()},
        sum(counts) if counts else None,
        next((value for _, value in samples(page, b"process_start_time_seconds")), None),
    )


def read_loads(body: bytes) -> LoadReading:
    ranks = {}
    for load in sections(section(body).get("loads")):
        used, capacity = whole(load.get("num_used_tokens"), 0), whole(load.get("max_total_num_tokens"))
        usage = used / capacity if used is not None and capacity else None
        ranks[whole(load.get("dp_rank"), 0, MAX_RANKS - 1) or 0] = _reading(
            load.get("num_running_reqs"), load.get("num_waiting_reqs"), number(load.get("token_usage", usage))
        )
    return LoadReading(ranks)


def _reading(running: object, waiting: object, usage: float | None) -> RankReading:
    return RankReading(whole(running, 0) or 0, whole(waiting, 0) or 0, usage and min(max(usage, 0.0), 1.0))


def _by_rank(page: bytes, name: bytes, label: str) -> dict[int, float]:
    """Tensor-parallel workers repeat their rank's figure, so the largest is taken, not the sum."""
    values: dict[int, float] = {}
    for labels, value in samples(page, name):
        if (rank := whole(labels.get(label) or 0, 0, MAX_RANKS - 1)) is not None:
            values[rank] = max(value, values.get(rank, 0.0))
    return values
