"""Synthetic cache histories: conversations of 1-4 turns under shared system prompts, evicted oldest first."""

import random
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from coordinator.core.fleet import EventSource, Instance, Rank, RankId

MODEL = "model"
RANKS_PER_INSTANCE = 16
SYSTEM_PROMPTS = 8
SYSTEM_BLOCKS = 32
TURN_BLOCKS = (4, 60)

Ids = NDArray[np.uint64]
SYSTEM = np.random.default_rng(0).integers(0, 1 << 64, (SYSTEM_PROMPTS, SYSTEM_BLOCKS), np.uint64)


class Step(NamedTuple):
    """One batch of events."""

    removed: list[int]
    parent: int | None
    stored: Ids


class History:
    def __init__(self, number: int, capacity_blocks: int, turn_blocks: tuple[int, int] = TURN_BLOCKS) -> None:
        self.conversations: deque[Ids] = deque()
        """Oldest first, each with its system prompt."""
        self._choices = random.Random(number)
        self._ids = np.random.default_rng(number + 1)
        self._capacity_blocks = capacity_blocks
        self._turn_blocks = turn_blocks
        self._held = 0

    def steps(self, blocks: int, output_blocks: int = 0) -> Iterator[Step]:
        """Stores at least that many blocks. A turn's output is stored one block a batch, as while decoding."""
        if not self._held:
            self._held = SYSTEM.size
            yield from (Step([], None, system) for system in SYSTEM)
        while blocks > 0:
            chain = SYSTEM[self._choices.randrange(SYSTEM_PROMPTS)]
            for _ in range(self._choices.randint(1, 4)):
                for count in (self._choices.randint(*self._turn_blocks), *[1] * output_blocks):
                    new = self._ids.bit_generator.random_raw(count)
                    yield Step(self._make_room(count), int(chain[-1]), new)
                    chain = np.concatenate([chain, new])
                    blocks -= count
            self.conversations.append(chain)

    def _make_room(self, blocks: int) -> list[int]:
        removed: list[int] = []
        self._held += blocks
        while self._held > self._capacity_blocks:
            oldest = self.conversations.popleft()
            kept = max(SYSTEM_BLOCKS, len(oldest) - (self._held - self._capacity_blocks))
            removed += oldest[kept:][::-1].tolist()
            self._held -= len(oldest) - kept
            if kept > SYSTEM_BLOCKS:
                self.conversations.appendleft(oldest[:kept])
        return removed


def tokens_of(ids: Ids, block_size: int) -> NDArray[np.uint64]:
    mixed: Ids = np.multiply(ids[:, None], np.arange(1, 2 * block_size, 2, dtype=np.uint64))
    return (mixed >> np.uint64(47)).ravel()


def payload_of(step: Step, block_size: int) -> bytes:
    """As vLLM 0.35 sends it, with one event for each evicted block."""
    where = {"medium": "GPU", "group_idx": 0}
    events: list[dict[str, Any]] = [{"type": "BlockRemoved", "block_hashes": [each], **where} for each in step.removed]
    events.append(
        {
            "type": "BlockStored",
            "block_hashes": step.stored.tolist(),
            "parent_block_hash": step.parent,
            "token_ids": tokens_of(step.stored, block_size).tolist(),
            "block_size": block_size,
            "lora_id": None,
            "lora_name": None,
            "extra_keys": [None] * len(step.stored),
            "kv_cache_spec_kind": "full_attention",
            **where,
        }
    )
    return msgspec.msgpack.encode([0.0, events, 0])


def rank_id(number: int) -> RankId:
    return f"engine-{number // RANKS_PER_INSTANCE}", number % RANKS_PER_INSTANCE


def fleet_of(sources: list[EventSource], block_size: int) -> list[Instance]:
    fleet = []
    for first in range(0, len(sources), RANKS_PER_INSTANCE):
        ranks = tuple(Rank(n, n, source) for n, source in enumerate(sources[first : first + RANKS_PER_INSTANCE]))
        name = rank_id(first)[0]
        fleet.append(Instance(id=name, url=f"http://{name}", model=MODEL, ranks=ranks, block_size=block_size))
    return fleet


def sample_prompts(histories: list[History], count: int, seed: int = 0) -> list[Ids]:
    """Half follow a cached conversation and half start one. All share a system prompt with every rank."""
    choices, ids = random.Random(seed), np.random.default_rng([seed, 1])
    prompts = []
    for number in range(count):
        conversations = choices.choice(histories).conversations
        earlier = conversations[choices.randrange(len(conversations) // 2, len(conversations))]
        new = ids.bit_generator.random_raw(choices.randint(*TURN_BLOCKS))
        prompts.append(np.concatenate([earlier if number % 2 else earlier[:SYSTEM_BLOCKS], new]))
    return prompts
