"""Continuous batching with chunked prefill and preemption. Call `schedule`, compute the batch, call `complete`."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from engine_adapters.npu_worker.core.blocks import BlockManager, Copy
from engine_adapters.npu_worker.core.sequence import Sequence


class Chunk(NamedTuple):
    """The tokens from `start` up to `end` of a prompt."""

    sequence: Sequence
    start: int
    end: int
    first: bool


@dataclass(slots=True)
class Batch:
    """The work of one step: the sequences to compute and the blocks to copy."""

    decodes: list[Sequence] = field(default_factory=list)
    """Each computes its last token."""
    prefills: list[Chunk] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    receivers: list[Sequence] = field(default_factory=list)
    """Just given blocks for a peer's KV, which may be written once `copies` are made."""

    def __bool__(self) -> bool:
        return bool(self.decodes or self.prefills or self.copies or self.receivers)

    def sampled(self) -> list[Sequence]:
        """The sequences that get a token from this batch, in the order that `complete` expects them."""
        return self.decodes + [chunk.sequence for chunk in self.prefills if chunk.end == len(chunk.sequence.tokens)]


class BatchScheduler:
    """Serves in arrival order. When blocks run out, the latest arrival gives way: swapped if host memory has room."""

    def __init__(
        self,
        blocks: BlockManager,
        max_sequences: int = 256,
        max_batch_tokens: int = 8192,
        serial_prefill: bool = False,
        long_prefill_tokens: int = 0,
    ) -> None:
        """`long_prefill_tokens`, unless 0, is the most of a step that a prompt gets while the rank has others."""
        self.blocks = blocks
        self.max_sequences = min(max_sequences, max_batch_tokens)
        self.max_batch_tokens = max_batch_tokens
        self._serial_prefill = serial_prefill
        self._long_prefill_tokens = long_prefill_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.receiving: set[Sequence] = set()
        self.preemptions = 0
        self.queried_tokens = 0
        self.hit_tokens = 0

    def add(self, sequence: Sequence) -> None:
        """Its output is cut short where it would outgrow the whole cache."""
        room = self.blocks.device.num_blocks * self.blocks.block_size - len(sequence.tokens)
        if room < 0 or not sequence.tokens:
            raise ValueError(f"a prompt of {len(sequence.tokens)} tokens is empty or larger than the cache")
        sequence.max_tokens = min(sequence.max_tokens, room + 1)
        self.waiting.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Allowed while a batch is being computed. A receiver keeps its blocks until `received`."""
        if sequence.finish_reason is not None:
            return
        sequence.finish_reason = "abort"
        if sequence not in self.receiving:
            (self.running if sequence.blocks else self.waiting).remove(sequence)
            self.blocks.free(sequence)

    def received(self, sequence: Sequence, complete: bool) -> None:
        """No peer writes to its blocks any more. Unless its KV is `complete`, it computes the prompt itself."""
        self.receiving.remove(sequence)
        if sequence.finish_reason is not None:
            self.blocks.free(sequence)
            return
        if complete:
            sequence.computed_tokens = len(sequence.tokens) - 1
            sequence.decoding = True
        self.running.append(sequence)

    def schedule(self) -> Batch:
        """An empty batch means that nothing can run until a sequence is added or received, or blocks are freed."""
        batch = Batch()
        preemptions = self.preemptions
        self._schedule_decodes(batch)
        budget = self.max_batch_tokens - len(batch.decodes)
        if len(batch.decodes) < len(self.running):
            for sequence in self.running:
                if not sequence.decoding and self._may_prefill(batch, budget):
                    budget -= self._prefill(batch, sequence, budget, first=False)
        while self.waiting and self.preemptions == preemptions and self._may_prefill(batch, budget):
            sequence = self.waiting[0]
            if len(self.running) + len(self.receiving) >= self.max_sequences or not self._admit(sequence):
                break
            self.waiting.popleft()
            if sequence.remote_prefill:
                sequence.remote_prefill = False
                self.receiving.add(sequence)
                batch.receivers.append(sequence)
            else:
                self.running.append(sequence)
                budget -= self._prefill(batch, sequence, budget, first=True)
        batch.copies = self.blocks.take_copies()
        return batch if batch or self.preemptions == preemptions else self.schedule()

    def complete(self, batch: Batch, tokens: Iterable[int]) -> list[Sequence]:
        """Takes a token for each of `batch.sampled()`. Returns those of them that were not aborted meanwhile."""
        sampled = batch.sampled()
        for sequence, _, end, _ in batch.prefills:
            if sequence.finish_reason is None:
                sequence.computed_tokens = end
                self.blocks.commit(sequence, end, computed=True)
        advanced = []
        size = self.blocks.block_size
        for sequence, token in zip(sampled, tokens, strict=False):
            if sequence.finish_reason is not None:
                continue
            sequence.computed_tokens = computed = len(sequence.tokens)
            sequence.decoding = True
            if computed // size > sequence.committed_blocks:
                self.blocks.commit(sequence, computed, computed=True)
            sequence.append(token)
            advanced.append(sequence)
            if sequence.finish_reason is not None:
                self.running.remove(sequence)
                if not sequence.keep_blocks:
                    self.blocks.free(sequence)
        return advanced

    def _schedule_decodes(self, batch: Batch) -> None:
        size = self.blocks.block_size
        # Preemption shortens the list from its end, so it only ever takes sequences that the loop has not reached.
        for sequence in self.running:
            if sequence.decoding and (len(sequence.tokens) <= len(sequence.blocks) * size or self._grow(sequence)):
                batch.decodes.append(sequence)

    def _grow(self, sequence: Sequence) -> bool:
        while not self.blocks.grow(sequence):
            victim = self.running.pop()
            if not self.blocks.swap_out(victim):
                self.blocks.free(victim)
            victim.decoding = False
            self.waiting.appendleft(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _admit(self, sequence: Sequence) -> bool:
        if not self.blocks.admit(sequence):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed_tokens
            self.queried_tokens += sequence.prompt_tokens
            self.hit_tokens += sequence.computed_tokens
        return True

    def _may_prefill(self, batch: Batch, budget: int) -> bool:
        return budget > 0 and not (self._serial_prefill and batch.prefills)

    def _prefill(self, batch: Batch, sequence: Sequence, budget: int, first: bool) -> int:
        if self._long_prefill_tokens and len(self.running) + len(self.waiting) > 1:
            budget = min(budget, self._long_prefill_tokens)
        start = sequence.computed_tokens
        end = min(len(sequence.tokens), start + budget)
        batch.prefills.append(Chunk(sequence, start, end, first))
        self.blocks.commit(sequence, end, computed=False)
        return end - start
