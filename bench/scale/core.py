"""CPU time of the production index and scheduler, with no sockets."""

import gc
import time
from statistics import median

import msgspec

from bench.scale.workload import MODEL, History, fleet_of, payload_of, rank_id, sample_prompts
from coordinator.conductor.index.index import Index
from coordinator.config.schema import Scheduling
from coordinator.core.fleet import EventSource
from coordinator.core.placement import Outcome, Placement, PlacementRequest, PromptKeys
from coordinator.scheduler.scheduler import Scheduler
from engine_adapters.events import Removed, Stored, decode_batch

ROUNDS = 5
INGEST_ROUNDS = 3


class Core:
    """A full index. While it is filled, a block's id stands in for the hash of its tokens."""

    def __init__(self, ranks: int, blocks_per_rank: int, block_size: int) -> None:
        self.block_size = block_size
        self.index = Index()
        self.scheduler = Scheduler(Scheduling(), self.index)
        fleet = fleet_of([EventSource("unused")] * ranks, block_size)
        self.index.set_fleet(fleet)
        self.scheduler.set_fleet(fleet, 0.0)
        self.histories = [History(number, blocks_per_rank) for number in range(ranks)]
        self._now = 1.0
        for number, history in enumerate(self.histories):
            for removed, parent, ids in history.steps(blocks_per_rank * 21 // 20):
                stored = Stored(ids.tolist(), parent, (), block_size, token_hashes=ids.tobytes())
                self.index.apply(rank_id(number), [Removed(removed), stored] if removed else [stored], 0.0)

    def placement_seconds(self, seed: int, count: int = 1000) -> tuple[float, float]:
        """For the match alone, and for all that the scheduler does from a request's placement to its release."""
        demands = []
        for ids in sample_prompts(self.histories, count, seed):
            tokens = len(ids) * self.block_size + 1
            demands.append(PlacementRequest(MODEL, tokens, (PromptKeys("", self.block_size, tokens, ids.tobytes()),)))
        began = time.process_time()
        for key, demand in enumerate(demands):
            self._now += 0.1
            placement = self.scheduler.place(key, demand, self._now)
            assert isinstance(placement, Placement)
            assert placement.cached_tokens
            self.scheduler.prefill_done(key, self._now + 0.05)
            self.scheduler.release(key, Outcome(True, placement.candidates[0].cached_tokens, 1), self._now + 0.06)
        placed = time.process_time()
        for demand in demands:
            self.index.match(demand, demand.keys[0])
        return (time.process_time() - placed) / count, (placed - began) / count

    def ingest(self, output_blocks: int, blocks_per_round: int = 30_000) -> tuple[float, float]:
        """Seconds for a block that is stored and later evicted, and the ratio to decoding the same payloads."""
        seconds, ratios = [], []
        for _ in range(INGEST_ROUNDS):
            blocks, turns = 0, []
            for number, history in enumerate(self.histories):
                steps = list(history.steps(max(1, blocks_per_round // len(self.histories)), output_blocks))
                blocks += sum(len(step.stored) for step in steps)
                turns += [(turn, rank_id(number), payload_of(step, self.block_size)) for turn, step in enumerate(steps)]
            turns.sort(key=lambda each: each[0])  # The ranks take turns, as they do on the wire.
            gc.freeze()  # The workload's own objects are not the index's to pay for.
            decode, apply = msgspec.msgpack.Decoder().decode, self.index.apply
            began = time.process_time()
            for _, _, payload in turns:
                decode(payload)
            decoded = time.process_time()
            for _, rank, payload in turns:
                apply(rank, decode_batch(payload).events, self._now)
            applied = time.process_time()
            seconds.append((applied - decoded) / blocks)
            ratios.append((applied - decoded) / (decoded - began))
        assert not any(entry.cache.counts["unplaced"] for entry in self.index.ranks.values())
        return median(seconds), median(ratios)


def report_core(ranks: int, blocks_per_rank: int, block_size: int) -> None:
    small, large = Core(16, blocks_per_rank, block_size), Core(ranks, blocks_per_rank, block_size)
    rounds = [(*small.placement_seconds(seed), *large.placement_seconds(seed)) for seed in range(ROUNDS)]
    match_small, place_small, match_large, place_large = (median(column) * 1e6 for column in zip(*rounds, strict=True))
    for name, few, many, target in (
        ("match", match_small, match_large, ""),
        ("place, prefill done, release", place_small, place_large, " (target: 3)"),
    ):
        print(f"{name}: {few:.0f} us at 16 ranks, {many:.0f} us at {ranks}: ratio {many / few:.2f}{target}")
    for name, output_blocks in (("prompts only", 0), ("with 16 single-block batches of output a turn", 16)):
        seconds, ratio = large.ingest(output_blocks)
        print(f"ingest, {name}: {seconds * 1e6:.1f} us a block, {ratio:.2f} times bare decoding (target: 5)")
