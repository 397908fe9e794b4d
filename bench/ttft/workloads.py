"""The traffic and the fleet of each comparison, in trace tokens and trace seconds."""

from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from msgspec.structs import astuple

from coordinator.simulate.agents import ClosedLoop
from coordinator.simulate.engine import RankSpec
from coordinator.simulate.trace import TraceRequest, paced, read_trace
from engine_adapters.npu_worker.core.cost import CostModel

RANKS = 8
BLOCK_TOKENS = 512
JITTER_SECONDS = 3.0

USUAL_SPEEDS = CostModel(
    prefill_base_seconds=0.02,
    prefill_token_seconds=1e-4,
    prefill_attention_seconds=1e-4 / 128_000,
    decode_step_seconds=0.02,
    decode_sequence_seconds=2e-4,
    decode_context_seconds=1e-8,
)
"""The prefill curve is also the one that the scheduler assumes until it has learnt its own."""
OTHER_SPEEDS = CostModel(
    prefill_base_seconds=0.03,
    prefill_step_seconds=0.04,
    prefill_token_seconds=4e-5,
    prefill_attention_seconds=4e-5 / 24_000,
    decode_step_seconds=0.012,
    decode_sequence_seconds=4e-4,
    decode_context_seconds=3e-8,
)
"""Tokens are cheaper, attention is dearer, and every request and step has a fixed cost that punishes small ones."""

SERIAL = RankSpec(USUAL_SPEEDS, 0, serial_prefill=True)
BATCHED = RankSpec(USUAL_SPEEDS, 0, max_sequences=32)
OTHER = replace(BATCHED, cost=OTHER_SPEEDS)
SHARED_STEPS = replace(BATCHED, long_prefill_tokens=2048)


@dataclass(frozen=True)
class Workload:
    """A trace, how fast or by how many agents it is sent, and the engines that serve it."""

    trace: str
    load: float = 1.0
    limit: int | None = None
    cache_blocks: int = 2000
    engine: RankSpec = SERIAL
    real_outputs: bool = False
    shared_prefixes: bool = True
    half_slow: bool = False
    agents: int = 0
    """If not 0, so many agents play the trace's conversations in a closed loop."""

    def requests(self, folder: Path, seed: int, limit: int | None = None) -> list[TraceRequest]:
        requests = read_trace(folder / f"{self.trace}_trace.jsonl")[: self.limit][:limit]
        if self.agents:
            return requests
        unique = count(1)
        requests = [
            request._replace(
                output_tokens=request.output_tokens if self.real_outputs else 1,
                blocks=request.blocks if self.shared_prefixes else [next(unique) for _ in request.blocks],
            )
            for request in requests
        ]
        return paced(requests, self.load, JITTER_SECONDS, seed)

    def loop(self, seed: int) -> ClosedLoop:
        return ClosedLoop(self.agents, max_output_tokens=None if self.real_outputs else 1, seed=seed)

    def ranks(self) -> list[RankSpec]:
        usual = replace(self.engine, cache_blocks=self.cache_blocks)
        slow = replace(usual, cost=CostModel(*(2 * seconds for seconds in astuple(usual.cost))))
        return [slow if self.half_slow and rank >= RANKS // 2 else usual for rank in range(RANKS)]


_AGENT = Workload("agent", cache_blocks=1100)
_REAL_OUTPUTS = Workload("conversation", 1.3, 2500, engine=BATCHED, real_outputs=True)
WORKLOADS = {
    "conversation": Workload("conversation", 1.8, 6000),
    "synthetic": Workload("synthetic", 1.6),
    "agent": replace(_AGENT, limit=2200),
    "light": Workload("conversation", 1.0, 2000),
    "no-sharing": Workload("conversation", 1.2, 2000, shared_prefixes=False),
    "half-slow": Workload("conversation", 1.2, 2000, half_slow=True),
    "real-outputs": _REAL_OUTPUTS,
    "other-speeds": replace(_REAL_OUTPUTS, engine=OTHER),
    "shared-steps": replace(_REAL_OUTPUTS, engine=SHARED_STEPS),
    "agent-real-outputs": replace(_AGENT, load=0.7, limit=1200, engine=BATCHED, real_outputs=True),
    **{f"agents-{agents}": replace(_AGENT, agents=agents) for agents in (64, 128, 256, 512)},
    "agents-256-real-outputs": replace(_AGENT, agents=256, engine=BATCHED, real_outputs=True),
}
