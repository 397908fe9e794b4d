"""The figures by which a run is judged."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from coordinator.simulate.trace import TraceRequest


class Answer(NamedTuple):
    """How one request was served."""

    prompt_tokens: int
    cached_tokens: int
    first_token_seconds: float
    output_token_seconds: float | None = None
    """The mean gap between its tokens, if it had more than one."""


class Summary(Struct, frozen=True):
    """The cached share and the times to first token of a run."""

    requests: int
    unserved: int
    """Refused by the queue, or larger than a rank's cache. Their times are in none of the figures."""
    cached_share: float
    mean_seconds: float
    median_seconds: float
    p99_seconds: float
    worst_seconds: float
    output_token_seconds: float | None


def summarise(answers: Sequence[Answer], requests: int) -> Summary:
    seconds = np.array([answer.first_token_seconds for answer in answers] or [np.nan])
    gaps = [answer.output_token_seconds for answer in answers if answer.output_token_seconds is not None]
    return Summary(
        requests=requests,
        unserved=requests - len(answers),
        cached_share=sum(each.cached_tokens for each in answers) / max(sum(each.prompt_tokens for each in answers), 1),
        mean_seconds=float(seconds.mean()),
        median_seconds=float(np.median(seconds)),
        p99_seconds=float(np.percentile(seconds, 99)),
        worst_seconds=float(seconds.max()),
        output_token_seconds=float(np.mean(gaps)) if gaps else None,
    )


def pooled_share(requests: Sequence[TraceRequest], capacity_blocks: int, block_tokens: int) -> float:
    """The cached share of one LRU cache that sees every request."""
    cache: OrderedDict[int, None] = OrderedDict()
    cached_blocks = 0
    for request in requests:
        for block in request.blocks[: (request.prompt_tokens - 1) // block_tokens]:
            if block not in cache:
                break
            cached_blocks += 1
        for block in reversed(request.blocks[: request.prompt_tokens // block_tokens]):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > capacity_blocks:
            cache.popitem(last=False)
    return cached_blocks * block_tokens / sum(request.prompt_tokens for request in requests)
