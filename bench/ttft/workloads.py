"""The traffic and the fleet of each comparison, in trace tokens and trace seconds."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

from coordinator.simulate.engine import RankSpec
from coordinator.simulate.trace import TraceRequest, paced, read_trace
from engine_adapters.npu_worker.core.cost import CostModel

RANKS = 8
BLOCK_TOKENS = 512
BATCH_TOKENS = 8192
JITTER_SECONDS = 3.0
OUTPUT_STRIDE = 4
"""One token is sent for this many of a trace's output tokens, and takes as long: two cores cannot relay them all."""


@dataclass(frozen=True)
class Workload:
    trace: str
    load: float
    cache_blocks: int = 2000
    limit: int | None = None
    shared_prefixes: bool = True
    long_outputs: bool = False
    half_slow: bool = False

    def requests(self, folder: Path, seed: int, limit: int | None = None) -> list[TraceRequest]:
        requests = read_trace(folder / f"{self.trace}_trace.jsonl")[: self.limit][:limit]
        unique = count(1)
        requests = [
            request._replace(
                output_tokens=-(-request.output_tokens // OUTPUT_STRIDE) if self.long_outputs else 1,
                blocks=request.blocks if self.shared_prefixes else [next(unique) for _ in request.blocks],
            )
            for request in requests
        ]
        return paced(requests, self.load, JITTER_SECONDS, seed)

    def ranks(self) -> list[RankSpec]:
        slowdowns = [2 if self.half_slow and rank >= RANKS // 2 else 1 for rank in range(RANKS)]
        return [
            RankSpec(_cost(slowdown), self.cache_blocks, max_batch_tokens=BATCH_TOKENS, serial_prefill=True)
            for slowdown in slowdowns
        ]


def _cost(slowdown: float) -> CostModel:
    return CostModel(
        prefill_base_seconds=0.02 * slowdown,
        prefill_token_seconds=1e-4 * slowdown,
        prefill_attention_seconds=1e-4 / 128_000 * slowdown,
        decode_step_seconds=0.02 * OUTPUT_STRIDE * slowdown,
        decode_sequence_seconds=2e-4 * OUTPUT_STRIDE * slowdown,
    )


WORKLOADS = {
    "conversation": Workload("conversation", 1.8),
    "synthetic": Workload("synthetic", 1.6),
    "agent": Workload("agent", 1.0, cache_blocks=1100),
    "light": Workload("conversation", 1.0, limit=4000),
    "no-sharing": Workload("conversation", 1.2, limit=2000, shared_prefixes=False),
    "long-outputs": Workload("conversation", 1.3, limit=2000, long_outputs=True),
    "half-slow": Workload("conversation", 1.2, limit=2000, half_slow=True),
}
