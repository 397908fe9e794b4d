"""A scheduler on the real index, with a clock that the test moves. Prompts are lists of block numbers."""

from array import array
from itertools import count

from coordinator.conductor.index.index import Index
from coordinator.config.schema import Scheduling
from coordinator.core.fleet import EventSource, Instance, Rank
from coordinator.core.placement import Outcome, PlacementRequest, PromptKeys
from coordinator.scheduler.scheduler import Scheduler
from engine_adapters.events import DEVICE, Removed, Stored

BLOCK = 100
TOKEN_SECONDS = 1e-4
BASE_SECONDS = 0.02

_numbers = count(1)


def fresh(blocks):
    return [next(_numbers) for _ in range(blocks)]


def instance(name, ranks=1, **fields):
    members = tuple(Rank(rank, rank, EventSource("none")) for rank in range(ranks))
    return Instance(**{"id": name, "url": name, "model": "m", "ranks": members, "block_size": BLOCK, **fields})


def keys(blocks, tail=1, dialect="", block_size=BLOCK):
    return PromptKeys(dialect, block_size, len(blocks) * block_size + tail, array("Q", blocks).tobytes())


def demand(blocks, tail=1, **fields):
    return PlacementRequest("m", len(blocks) * BLOCK + tail, (keys(blocks, tail),), **fields)


class Rig:
    def __init__(self, *instances, **settings):
        self.now = 1000.0
        self.index = Index()
        self.scheduler = Scheduler(Scheduling(**settings), self.index)
        self._keys = count()
        self.set_fleet(*instances)

    def set_fleet(self, *instances):
        self.index.set_fleet(instances)
        self.scheduler.set_fleet(instances, self.now)

    def store(self, rank, blocks, tier=DEVICE, block_size=BLOCK):
        event = Stored(blocks, None, (), block_size, tier, token_hashes=array("Q", blocks).tobytes())
        self.index.apply(rank, [event], self.now)
        self.scheduler.blocks_stored(rank, self.now)

    def evict(self, rank, blocks):
        self.index.apply(rank, [Removed(blocks[::-1])], self.now)

    def place(self, request, key=None):
        return self.scheduler.place(("unnamed", next(self._keys)) if key is None else key, request, self.now)

    def explain(self, request):
        return self.scheduler.explain(request, self.now)

    def load(self, rank):
        return self.scheduler.rank_load(rank, self.now)

    def first_token(self, key):
        self.scheduler.prefill_done(key, self.now)

    def release(self, key, succeeded=True):
        self.scheduler.release(key, Outcome(succeeded), self.now)

    def poll(self):
        return dict(self.scheduler.poll(self.now))

    def serve(self, blocks, seconds=None, **fields):
        """One whole request, alone. `seconds` maps the placement and its new tokens to the prefill's time."""
        request = demand(blocks, **fields)
        placement = self.place(request, "alone")
        new_tokens = request.prompt_tokens - placement.cached_tokens
        self.now += seconds(placement, new_tokens) if seconds else BASE_SECONDS + TOKEN_SECONDS * new_tokens
        self.store(placement.rank, blocks)
        self.first_token("alone")
        self.release("alone")
        return placement

    def learn(self):
        for blocks in (1, 30, 5, 100, 2, 50, 10, 200) * 2:
            self.serve(fresh(blocks))
        return self
