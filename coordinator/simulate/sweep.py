"""Runs a trace for a policy, fleet, cache size and load, and finds the smallest fleet that will do."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec import Struct

from coordinator.config.schema import Policy, Scheduling
from coordinator.simulate.engine import RankSpec
from coordinator.simulate.simulation import Scenario, Simulation
from coordinator.simulate.summary import Summary, pooled_share, summarise
from coordinator.simulate.trace import TraceRequest, paced
from engine_adapters.npu_worker.core.cost import CostModel
from engine_adapters.profile import Role


class Setup(Struct, frozen=True):
    policy: Policy
    ranks: int
    decode_ranks: int
    """How many of `ranks` only decode. With none, every rank does both; otherwise the rest only prefill."""
    cache_tokens: int
    load: float
    split: str | None = None
    """The prefill-to-decode ratio that was asked for."""

    @property
    def fleet(self) -> str:
        return f"{self.ranks - self.decode_ranks}P+{self.decode_ranks}D" if self.decode_ranks else str(self.ranks)


class Result(Struct, frozen=True):
    setup: Setup
    summary: Summary
    pooled_share: float
    """The cached share of one LRU cache as large as those of all ranks that prefill."""


class Targets(Struct, frozen=True, omit_defaults=True):
    mean_seconds: float | None = None
    p99_seconds: float | None = None
    output_token_seconds: float | None = None

    def met_by(self, summary: Summary) -> bool:
        pairs = (
            (summary.mean_seconds, self.mean_seconds),
            (summary.p99_seconds, self.p99_seconds),
            (summary.output_token_seconds or 0.0, self.output_token_seconds),
        )
        return not summary.unserved and all(limit is None or value <= limit for value, limit in pairs)


@dataclass(frozen=True)
class Sweep:
    requests: Sequence[TraceRequest]
    block_tokens: int
    costs: Sequence[CostModel]
    """Ranks take these in turn."""
    batch_tokens: int
    jitter_seconds: float
    seed: int

    def run(self, setup: Setup, progress: Callable[[int], None] | None = None) -> Result:
        prefilling = setup.ranks - setup.decode_ranks
        roles: list[Role] = ["prefill" if setup.decode_ranks else "mixed"] * prefilling
        roles += ["decode"] * setup.decode_ranks
        blocks = setup.cache_tokens // self.block_tokens
        ranks = [
            RankSpec(self.costs[number % len(self.costs)], blocks, role, self.batch_tokens)
            for number, role in enumerate(roles)
        ]
        requests = paced(self.requests, setup.load, self.jitter_seconds, self.seed)
        simulation = Simulation(Scenario(ranks, self.block_tokens, Scheduling(policy=setup.policy)), progress)
        summary = summarise(simulation.run(requests), len(requests))
        return Result(setup, summary, pooled_share(requests, prefilling * blocks, self.block_tokens))


def decode_ranks(ranks: int, ratio: tuple[int, int] | None) -> int:
    """The nearest split to prefill:decode that leaves each role a rank."""
    return 0 if ratio is None else min(max(round(ranks * ratio[1] / sum(ratio)), 1), ranks - 1)


def smallest_fleets(results: Iterable[Result], targets: Targets) -> dict[tuple[Policy, float], Setup | None]:
    """For each policy and load: the fewest ranks, and then the least cache, that meet the targets."""
    smallest: dict[tuple[Policy, float], Setup | None] = {}
    by_mean = sorted(results, key=lambda each: each.summary.mean_seconds)
    for result in sorted(by_mean, key=lambda each: (each.setup.ranks, each.setup.cache_tokens)):
        key = result.setup.policy, result.setup.load
        smallest[key] = smallest.get(key) or (result.setup if targets.met_by(result.summary) else None)
    return smallest
