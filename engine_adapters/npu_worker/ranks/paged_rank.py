"""A rank that runs our own batch scheduler and leaves only the arithmetic to a runner."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from engine_adapters.npu_worker.core.batching import Batch, BatchScheduler
from engine_adapters.npu_worker.core.blocks import BlockManager
from engine_adapters.npu_worker.core.sequence import Sequence
from engine_adapters.npu_worker.ranks.rank import RankInfo, RankSink, RankStats
from engine_adapters.npu_worker.request import Logprob, Output, Request, Sampling
from engine_adapters.npu_worker.settings import Settings

if TYPE_CHECKING:
    from engine_adapters.npu_worker.handoff import Handoff

log = logging.getLogger(__name__)


class Sampled(NamedTuple):
    """The tokens that one step has produced."""

    tokens: list[int]
    """One for each of `Batch.sampled()`."""
    logprobs: dict[int, Logprob]
    """By sequence id, for those that asked."""


class Runner(Protocol):
    """Computes the batches that a paged rank schedules."""

    default_batch_tokens: int

    async def load(self) -> RankInfo: ...

    def kv_layers(self) -> list[tuple[Any, Any]]:
        """K and V of each layer, as [blocks, block size, heads, head size]."""

    def transfer_seconds(self, tokens: int) -> float:
        """The least time that receiving so much KV is to take."""

    def add(self, sequence: Sequence, sampling: Sampling) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def resume(self) -> None:
        """The rank was idle until now."""

    async def execute(self, batch: Batch, layer_ready: Callable[[int], None] | None) -> Sampled:
        """Reads the sequences before its first await, since any of them may be aborted after that."""

    async def close(self) -> None:
        """Waits for the step that is being computed."""

    def free_memory(self) -> None:
        """Gives up the weights and the KV cache, once nothing computes or transfers any more."""


class PagedRank:
    """A rank that schedules batches over paged KV and has a runner compute them."""

    scheduler: BatchScheduler

    def __init__(self, settings: Settings, rank: int, runner: Runner) -> None:
        self._settings = settings
        self._rank = rank
        self.runner = runner
        self._sequences: dict[int, Sequence] = {}
        self._work = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self.handoff: Handoff | None = None

    async def start(self, sink: RankSink) -> RankInfo:
        settings, self._sink = self._settings, sink
        info = await self.runner.load()
        self.scheduler = BatchScheduler(
            BlockManager(info.num_blocks, info.block_size, settings.host_blocks),
            settings.max_num_seqs,
            settings.max_num_batched_tokens or self.runner.default_batch_tokens,
            settings.serial_prefill,
            settings.long_prefill_token_threshold,
        )
        if settings.role != "mixed" or settings.kv_transfer_config is not None:
            from engine_adapters.npu_worker.handoff import Handoff

            self.handoff = Handoff(settings, self._rank, info, self, sink)
        self._task = asyncio.create_task(self._run(sink))
        return info

    def add(self, ticket: int, request: Request) -> None:
        sampling = request.sampling
        assert sampling.max_tokens is not None
        sequence = Sequence(
            ticket,
            list(request.prompt_token_ids),
            sampling.max_tokens,
            request.cache_salt,
            frozenset(sampling.stop_token_ids),
            sampling.min_tokens,
        )
        if self.handoff is not None and request.kv_transfer_params:
            self.handoff.add(sequence, request.kv_transfer_params)
        self.scheduler.add(sequence)
        self.runner.add(sequence, sampling)
        self._sequences[ticket] = sequence
        self._work.set()

    def abort(self, ticket: int) -> None:
        sequence = self._sequences.pop(ticket, None)
        if sequence is not None:
            self.scheduler.abort(sequence)
            self.runner.remove(sequence)
            if self.handoff is not None:
                self.handoff.abort(sequence)
            self._work.set()

    def wake(self) -> None:
        self._work.set()

    def compute_locally(self, ticket: int) -> None:
        if self.handoff is not None and ticket in self._sequences:
            self.handoff.stop_receiving(self._sequences[ticket])

    def refuse(self, request: Request) -> None:
        if self.handoff is not None:
            self.handoff.refuse(request)

    async def clear_cache(self) -> bool:
        cleared = not self._sequences and self.scheduler.blocks.clear()
        if cleared:
            self._sink.events(self.scheduler.blocks.take_events())
        return cleared

    def stats(self) -> RankStats:
        scheduler, handoff = self.scheduler, self.handoff
        backlog_tokens = sum(len(each.tokens) - each.computed_tokens for each in self._sequences.values())
        return RankStats(
            running=len(scheduler.running),
            waiting=len(self._sequences) - len(scheduler.running),
            free_blocks=scheduler.blocks.device.free_blocks,
            free_slots=max(0, scheduler.max_sequences - len(self._sequences)),
            free_tokens=max(0, scheduler.max_batch_tokens - backlog_tokens),
            queried_tokens=scheduler.queried_tokens,
            hit_tokens=scheduler.hit_tokens,
            preemptions=scheduler.preemptions,
            received_tokens=handoff.received_tokens if handoff else 0,
            failed_transfers=handoff.failed_transfers if handoff else 0,
        )

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._task
        await self.runner.close()
        if self.handoff is not None:
            await self.handoff.close()
        self.runner.free_memory()

    async def _run(self, sink: RankSink) -> None:
        try:
            while True:
                self._work.clear()
                if batch := self.scheduler.schedule():
                    await self._step(batch, sink)
                else:
                    await self._work.wait()
                    self.runner.resume()
        except Exception as error:
            log.exception("rank %d failed", self._rank)
            sink.failed(f"{type(error).__name__}: {error}")

    async def _step(self, batch: Batch, sink: RankSink) -> None:
        handoff = self.handoff
        sampled = await self.runner.execute(batch, handoff.before(batch) if handoff else None)
        outputs = []
        for sequence in self.scheduler.complete(batch, sampled.tokens):
            output = Output(sequence.tokens[-1:], sequence.finish_reason, sequence.cached_tokens or 0)
            if sequence.id in sampled.logprobs:
                output.logprobs = [sampled.logprobs[sequence.id]]
            if sequence.finish_reason is not None:
                del self._sequences[sequence.id]
                self.runner.remove(sequence)
                if handoff is not None:
                    output.kv_transfer_params = handoff.finish(sequence)
            outputs.append((sequence.id, output))
        if handoff is not None:
            handoff.after(batch)
        # Events first: by the time a client can send its next turn, the router should know of this one.
        if events := self.scheduler.blocks.take_events():
            sink.events(events)
        sink.outputs(outputs)
