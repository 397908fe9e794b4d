"""One rank in virtual time: the worker's own block manager and batch scheduler, timed by its cost model."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, repeat
from typing import NamedTuple

from coordinator.simulate.clock import Clock
from coordinator.simulate.trace import TraceRequest
from engine_adapters.discovery.load import RankReading
from engine_adapters.events import Event, Removed, Stored
from engine_adapters.npu_worker.core.batching import Batch, BatchScheduler
from engine_adapters.npu_worker.core.blocks import BlockManager
from engine_adapters.npu_worker.core.cost import CostModel
from engine_adapters.npu_worker.core.events import BlockRemoved, BlockStored
from engine_adapters.npu_worker.core.sequence import Sequence
from engine_adapters.profile import Role

FIRST_OUTPUT_BLOCK = 1 << 48
"""Above the block numbers of any trace."""


@dataclass(frozen=True, slots=True)
class RankSpec:
    """A modelled rank's speeds, cache and batching."""

    cost: CostModel
    cache_blocks: int
    role: Role = "mixed"
    max_batch_tokens: int = 8192
    serial_prefill: bool = False
    max_sequences: int = 256
    long_prefill_tokens: int = 0


class TokenReport(NamedTuple):
    """A request's first token, or its last."""

    number: int
    cached_tokens: int
    output_tokens: int
    finished: bool


class SimulatedRank:
    """One rank of a modelled engine, which batches and caches as the worker does but in virtual time."""

    def __init__(
        self, spec: RankSpec, block_tokens: int, clock: Clock, tell: Callable[[list[Event], list[TokenReport]], None]
    ) -> None:
        blocks = BlockManager(spec.cache_blocks, block_tokens)
        self.batches = BatchScheduler(
            blocks, spec.max_sequences, spec.max_batch_tokens, spec.serial_prefill, spec.long_prefill_tokens
        )
        self._cost = spec.cost
        self._block_tokens = block_tokens
        self._clock = clock
        self._tell = tell
        self._computing = False
        self._output_blocks = count(FIRST_OUTPUT_BLOCK)

    def submit(self, number: int, request: TraceRequest, output_tokens: int, remote_prefill: bool = False) -> None:
        # The trace's block numbers stand in for hashes, so the tokens themselves are never looked at.
        hashes = request.blocks[: request.prompt_tokens // self._block_tokens]
        output_blocks = min(output_tokens // self._block_tokens, self.batches.blocks.device.num_blocks)
        hashes += [next(self._output_blocks) for _ in range(output_blocks + 1)]
        tokens = [0] * request.prompt_tokens
        self.batches.add(Sequence(number, tokens, output_tokens, remote_prefill=remote_prefill, hashes=hashes))
        self._start()

    def load(self) -> RankReading:
        """What its metrics would say."""
        batches, device = self.batches, self.batches.blocks.device
        waiting = len(batches.waiting) + len(batches.receiving)
        return RankReading(len(batches.running), waiting, 1 - device.free_blocks / device.num_blocks)

    def _start(self) -> None:
        if not self._computing and (batch := self.batches.schedule()):
            self._computing = True
            self._clock.after(self._cost.batch_seconds(batch, self._block_tokens), self._complete, batch)
            for sequence in batch.receivers:
                seconds = (sequence.prompt_tokens - sequence.computed_tokens) * self._cost.transfer_token_seconds
                self._clock.after(seconds, self._received, sequence)

    def _received(self, sequence: Sequence) -> None:
        self.batches.received(sequence, complete=True)
        self._start()

    def _complete(self, batch: Batch) -> None:
        reports = [
            TokenReport(each.id, each.cached_tokens or 0, each.output_tokens, each.finish_reason is not None)
            for each in self.batches.complete(batch, repeat(0))
            if each.finish_reason is not None or len(each.tokens) == each.prompt_tokens + 1
        ]
        events: list[Event] = []
        for event in self.batches.blocks.take_events():
            if isinstance(event, BlockStored):
                hashes, parent = event.block_hashes, event.parent_block_hash
                events.append(Stored(hashes, parent, (), event.block_size, token_hashes=array("Q", hashes).tobytes()))
            elif isinstance(event, BlockRemoved):
                events.append(Removed(event.block_hashes))
        if events or reports:
            self._tell(events, reports)
        self._computing = False
        self._start()
