"""Runs a trace for each combination of settings, and finds the smallest fleet that will do."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from msgspec import Struct, structs

from coordinator.config.schema import Policy, Scheduling
from coordinator.simulate.agents import ClosedLoop, LoopSummary
from coordinator.simulate.engine import RankSpec
from coordinator.simulate.simulation import Scenario, Simulation
from coordinator.simulate.summary import Summary, pooled_share, summarise
from coordinator.simulate.trace import TraceRequest, paced
from engine_adapters.profile import Role

PolicyAndTraffic = tuple[Policy, float, int | None]


class Setup(Struct, frozen=True):
    """One combination of the swept settings."""

    policy: Policy
    ranks: int
    decode_ranks: int
    """How many of `ranks` only decode. With none, every rank does both; otherwise the rest only prefill."""
    cache_tokens: int
    load: float
    split: str | None = None
    """The prefill-to-decode ratio that was asked for."""
    agents: int | None = None

    @property
    def fleet(self) -> str:
        return f"{self.ranks - self.decode_ranks}P+{self.decode_ranks}D" if self.decode_ranks else str(self.ranks)


class Result(Struct, frozen=True):
    """A setup and its figures."""

    setup: Setup
    summary: Summary
    pooled_share: float | None
    """The cached share of one LRU cache as large as those of all ranks that prefill. None in a closed loop."""


class Targets(Struct, frozen=True, omit_defaults=True):
    """The latencies that a fleet must stay within."""

    mean_seconds: float | None = None
    p99_seconds: float | None = None
    output_token_seconds: float | None = None

    def met_by(self, summary: Summary) -> bool:
        pairs = (
            (summary.mean_seconds, self.mean_seconds),
            (summary.p99_seconds, self.p99_seconds),
            (summary.output_token_seconds or 0.0, self.output_token_seconds),
        )
        refused = summary.unserved or (isinstance(summary, LoopSummary) and summary.refusals)
        return not refused and all(limit is None or value <= limit for value, limit in pairs)


@dataclass(frozen=True)
class Sweep:
    """What all runs of a sweep share."""

    requests: Sequence[TraceRequest]
    block_tokens: int
    engines: Sequence[RankSpec]
    """Ranks take these in turn, with the cache and role that the setup gives them."""
    loop: ClosedLoop
    jitter_seconds: float
    seed: int

    def run(self, setup: Setup, progress: Callable[[int], None] | None = None) -> Result:
        prefilling = setup.ranks - setup.decode_ranks
        roles: list[Role] = ["prefill" if setup.decode_ranks else "mixed"] * prefilling
        roles += ["decode"] * setup.decode_ranks
        blocks = setup.cache_tokens // self.block_tokens
        ranks = [
            replace(self.engines[number % len(self.engines)], cache_blocks=blocks, role=role)
            for number, role in enumerate(roles)
        ]
        simulation = Simulation(Scenario(ranks, self.block_tokens, Scheduling(policy=setup.policy)), progress)
        if setup.agents:
            played = simulation.run_agents(self.requests, replace(self.loop, agents=setup.agents, seed=self.seed))
            too_large = sum(request.prompt_tokens >= blocks * self.block_tokens for request in self.requests)
            return Result(setup, structs.replace(played, unserved=too_large), None)
        requests = paced(self.requests, setup.load, self.jitter_seconds, self.seed)
        summary = summarise(simulation.run(requests), len(requests))
        return Result(setup, summary, pooled_share(requests, prefilling * blocks, self.block_tokens))


def decode_ranks(ranks: int, ratio: tuple[int, int] | None) -> int:
    """The nearest split to prefill:decode that leaves each role a rank."""
    return 0 if ratio is None else min(max(round(ranks * ratio[1] / sum(ratio)), 1), ranks - 1)


def smallest_fleets(results: Iterable[Result], targets: Targets) -> dict[PolicyAndTraffic, Setup | None]:
    """For each policy, load and number of agents: the fewest ranks, then the least cache, that meet the targets."""
    smallest: dict[PolicyAndTraffic, Setup | None] = {}
    by_mean = sorted(results, key=lambda each: each.summary.mean_seconds)
    for result in sorted(by_mean, key=lambda each: (each.setup.ranks, each.setup.cache_tokens)):
        key = result.setup.policy, result.setup.load, result.setup.agents
        smallest[key] = smallest.get(key) or (result.setup if targets.met_by(result.summary) else None)
    return smallest
