"""CPU time of one placement's whole life, with the real index, as the fleet grows.

Every rank holds a shared system prompt and some conversations, has evicted blocks, and has requests decoding.
Half of the requests continue a conversation and half start one.
"""

import argparse
import random
import statistics
import time
from array import array

from coordinator.conductor.index.index import Index
from coordinator.config.schema import Scheduling
from coordinator.core.fleet import EventSource, Instance, Rank
from coordinator.core.placement import Outcome, Placement, PlacementRequest, PromptKeys
from coordinator.scheduler.scheduler import Scheduler
from engine_adapters.events import Removed, Stored

BLOCK_SIZE = 128
RANKS_AN_INSTANCE = 16
CONVERSATIONS_A_RANK = 8
SYSTEM_BLOCKS, HISTORY_BLOCKS, TURN_BLOCKS = 8, 24, 2
STEP_SECONDS = 0.05


class Fleet:
    def __init__(self, ranks: int) -> None:
        self._draw = random.Random(0)
        self._now = 0.0
        self._system = self._blocks(SYSTEM_BLOCKS)
        self._conversations: list[list[int]] = []
        members = tuple(Rank(rank, rank, EventSource("none")) for rank in range(min(ranks, RANKS_AN_INSTANCE)))
        instances = [
            Instance(id=str(number), url="", model="m", ranks=members, block_size=BLOCK_SIZE, capacity_tokens=1 << 20)
            for number in range(ranks // len(members))
        ]
        self._index = Index()
        self._index.set_fleet(instances)
        self._scheduler = Scheduler(Scheduling(), self._index)
        self._scheduler.set_fleet(instances, self._now)
        for rank in list(self._index.ranks):
            self._index.apply(rank, [_stored(self._system, None)], self._now)
            for _ in range(CONVERSATIONS_A_RANK):
                self._conversations.append(self._blocks(HISTORY_BLOCKS))
                self._index.apply(rank, [_stored(self._conversations[-1], self._system[-1])], self._now)
            self._index.apply(rank, [Removed(self._conversations.pop()[::-1])], self._now)
        for number in range(2 * ranks):
            self._scheduler.place(("decoding", number), self._demand(), self._now)
            self._now += STEP_SECONDS
            self._scheduler.prefill_done(("decoding", number), self._now)

    def measure(self, requests: int) -> tuple[float, float]:
        """Microseconds for `place` alone, and for `place`, `prefill_done` and `release` with their polls."""
        scheduler, placing_seconds, ending_seconds = self._scheduler, 0.0, 0.0
        for _ in range(requests):
            demand = self._demand()
            started = time.process_time()
            placement = scheduler.place(0, demand, self._now)
            scheduler.poll(self._now)
            placing_seconds += time.process_time() - started
            assert isinstance(placement, Placement)
            self._now += STEP_SECONDS
            turn = array("Q", demand.keys[0].hashes).tolist()[-TURN_BLOCKS - 1 :]
            self._index.apply(placement.rank, [_stored(turn[1:], turn[0]), Removed(turn[:0:-1])], self._now)
            started = time.process_time()
            scheduler.blocks_stored(placement.rank, self._now)
            scheduler.prefill_done(0, self._now)
            scheduler.poll(self._now)
            scheduler.release(0, Outcome(True, placement.cached_tokens), self._now)
            scheduler.poll(self._now)
            ending_seconds += time.process_time() - started
        return 1e6 * placing_seconds / requests, 1e6 * (placing_seconds + ending_seconds) / requests

    def _blocks(self, count: int) -> list[int]:
        return [self._draw.getrandbits(64) for _ in range(count)]

    def _demand(self) -> PlacementRequest:
        history = self._draw.choice(self._conversations) if self._draw.random() < 0.5 else []
        blocks = self._system + history + self._blocks(TURN_BLOCKS)
        tokens = len(blocks) * BLOCK_SIZE + 1
        return PlacementRequest("m", tokens, (PromptKeys("", BLOCK_SIZE, tokens, array("Q", blocks).tobytes()),))


def _stored(blocks: list[int], parent: int | None) -> Stored:
    return Stored(blocks, parent, (), BLOCK_SIZE, token_hashes=array("Q", blocks).tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    fleets = {ranks: Fleet(ranks) for ranks in (4, 16, 128, 1024)}
    rounds = [{ranks: fleet.measure(500) for ranks, fleet in fleets.items()} for _ in range(arguments.rounds)]
    place, life = (
        {ranks: statistics.median(each[ranks][part] for each in rounds) for ranks in fleets} for part in (0, 1)
    )
    print("ranks  place (us)  whole life (us)  place over 16 ranks")
    for ranks in fleets:
        print(f"{ranks:5}  {place[ranks]:10.0f}  {life[ranks]:15.0f}  {place[ranks] / place[16]:19.2f}")


if __name__ == "__main__":
    main()
