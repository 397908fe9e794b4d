"""The index's CPU time for a short request on ranks that are full, so that each block stored evicts another."""

import gc
import time
from collections import deque

import numpy as np

from bench.scale.workload import MODEL, Step, fleet_of, payload_of, rank_id, tokens_of
from coordinator.conductor.index.index import Index
from coordinator.core.blocks import block_hashes
from coordinator.core.fleet import EventSource, RankId
from coordinator.core.placement import PlacementRequest, PromptKeys
from engine_adapters.events import decode_batch

RANKS, CAPACITY_BLOCKS, BLOCK_SIZE, PROMPT_BLOCKS = 4, 2000, 16, 16

Work = list[tuple[RankId, PlacementRequest, bytes]]
"""Requests, each with its rank and the batch of events that it causes there."""


def short_requests(count: int) -> Work:
    draw, work = np.random.default_rng(0).bit_generator.random_raw, []
    held: list[deque[int]] = [deque() for _ in range(RANKS)]
    tokens = PROMPT_BLOCKS * BLOCK_SIZE + 1
    for number in range(count):
        ids, cached = draw(PROMPT_BLOCKS), held[number % RANKS]
        cached.extend(ids[::-1].tolist())
        removed = [cached.popleft() for _ in range(len(cached) - CAPACITY_BLOCKS)]
        keys = PromptKeys("", BLOCK_SIZE, tokens, block_hashes(tokens_of(ids, BLOCK_SIZE), BLOCK_SIZE))
        request = PlacementRequest(MODEL, tokens, (keys,))
        work.append((rank_id(number % RANKS), request, payload_of(Step(removed, None, ids), BLOCK_SIZE)))
    return work


def serve(index: Index, work: Work) -> None:
    """Makes the calls that the scheduler and the event stream make for each request."""
    for rank, request, payload in work:
        keys = request.keys[0]
        index.match(request, keys)
        index.how_lost(request, keys, 0)
        index.routed(rank, request, keys, 1.0)
        index.apply(rank, decode_batch(payload).events, 1.0)
        index.match(request, keys)
        index.served(rank, request, keys, 0, 0, 1.0)


def full_index(count: int) -> tuple[Index, Work]:
    """An index whose ranks are evicting, and `count` more requests for it."""
    filling = RANKS * CAPACITY_BLOCKS // PROMPT_BLOCKS
    index, work = Index(), short_requests(filling + count)
    index.set_fleet(fleet_of([EventSource("unused")] * RANKS, BLOCK_SIZE))
    serve(index, work[:filling])
    gc.freeze()
    return index, work[filling:]


def report_short_requests(count: int = 5000) -> None:
    index, work = full_index(count)
    began = time.process_time()
    serve(index, work)
    seconds = (time.process_time() - began) / count
    assert all(len(entry.cache.device) == CAPACITY_BLOCKS for entry in index.ranks.values())
    print(f"a short request on evicting ranks, with its events: {seconds * 1e6:.0f} us")
