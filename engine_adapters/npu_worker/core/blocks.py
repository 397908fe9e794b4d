"""Paged KV memory with a prefix cache on the device and, optionally, a second tier in host memory."""

from typing import NamedTuple

from engine_adapters.npu_worker.core.events import DEVICE, HOST, AllBlocksCleared, BlockRemoved, BlockStored, Event
from engine_adapters.npu_worker.core.pool import BlockPool
from engine_adapters.npu_worker.core.sequence import Sequence


class Copy(NamedTuple):
    """One block to copy between the device and host memory."""

    to_host: bool
    device_block: int
    host_block: int


class BlockManager:
    """Assigns blocks to sequences, keeps the prefix cache, and lists the copies that the back end must make.

    The back end makes them in order, before it computes the next batch.
    """

    def __init__(self, num_blocks: int, block_size: int, host_blocks: int = 0) -> None:
        self.block_size = block_size
        self.device = BlockPool(num_blocks)
        self.host = BlockPool(host_blocks)
        self._events: list[Event] = []
        self._copies: list[Copy] = []
        self._host_events: dict[int, BlockStored] = {}
        """For each cached device block, the event that will announce its copy in host memory."""

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def take_copies(self) -> list[Copy]:
        copies, self._copies = self._copies, []
        return copies

    def admit(self, sequence: Sequence) -> bool:
        """Gives it blocks for all its tokens, reusing what is cached or swapped out. False if they do not fit."""
        size = self.block_size
        reusable = (len(sequence.tokens) - 1) // size  # The last token is always computed, for its logits.
        sequence.hash_blocks(reusable, size)
        hit = self.device.match(sequence.hashes[:reusable])
        missing = reusable + 1 - len(hit)
        if missing > self.device.free_blocks - self.device.count_idle(hit):
            return False
        self.device.hold(hit)
        if sequence.swapped_blocks:
            held, sequence.swapped_blocks = sequence.swapped_blocks, []
            to_load = held[len(hit) :]
            sequence.computed_tokens = max(sequence.computed_tokens, len(hit) * size)
        else:
            held = to_load = self.host.match(sequence.hashes[len(hit) : reusable])
            self.host.hold(held)
            sequence.computed_tokens = (len(hit) + len(to_load)) * size
        fresh = self._allocate(missing)
        self._copies += [Copy(False, block, source) for block, source in zip(fresh, to_load, strict=False)]
        self.host.release(held)
        sequence.blocks = hit + fresh
        sequence.committed_blocks = len(hit)
        return True

    def grow(self, sequence: Sequence) -> bool:
        if self.device.free_blocks == 0:
            return False
        sequence.blocks += self._allocate(1)
        return True

    def commit(self, sequence: Sequence, tokens: int, computed: bool) -> None:
        """Puts the whole blocks among its first `tokens` in the prefix cache.

        Before they are `computed`, that lets later sequences of the same batch share them. A block that is already
        cached is exchanged for the cached one, but only afterwards: shared blocks are never written.
        """
        end = tokens // self.block_size
        sequence.hash_blocks(end, self.block_size)
        run_start = index = sequence.committed_blocks
        while index < end:
            twin = self.device.by_hash.get(sequence.hashes[index])
            if twin is None:
                self.device.cache(sequence.blocks[index], sequence.hashes[index])
            elif computed:
                self._announce(sequence, run_start, index)
                run_start = index + 1
                self.device.hold([twin])
                self.device.release([sequence.blocks[index]])
                sequence.blocks[index] = twin
            else:
                break
            index += 1
        self._announce(sequence, run_start, index)
        sequence.committed_blocks = index

    def free(self, sequence: Sequence) -> None:
        self.device.release(sequence.blocks)
        self.host.release(sequence.swapped_blocks)
        sequence.blocks, sequence.swapped_blocks = [], []

    def clear(self) -> bool:
        """Empties the prefix cache, unless any block is held."""
        if self.device.free_blocks < self.device.num_blocks or self.host.free_blocks < self.host.num_blocks:
            return False
        self.device, self.host = BlockPool(self.device.num_blocks), BlockPool(self.host.num_blocks)
        self._host_events.clear()
        self._events.append(AllBlocksCleared())
        return True

    def swap_out(self, sequence: Sequence) -> bool:
        """Moves what it has computed to host memory, held until it is admitted again. False if there is no room."""
        blocks = sequence.blocks[: -(-sequence.computed_tokens // self.block_size)]
        if not blocks or len(blocks) > self.host.free_blocks:
            return False
        swapped = [self._copy_to_host(block, self._host_events.get(block)) for block in blocks]
        self.free(sequence)
        sequence.swapped_blocks = swapped
        return True

    def _allocate(self, count: int) -> list[int]:
        blocks, evicted = self.device.allocate(count)
        if self.host.num_blocks:
            for block, _ in evicted:
                stored = self._host_events.pop(block)
                if self.host.free_blocks:
                    self.host.release([self._copy_to_host(block, stored)])
        if evicted:
            self._events.append(BlockRemoved([block_hash for _, block_hash in evicted], DEVICE))
        return blocks

    def _copy_to_host(self, block: int, stored: BlockStored | None) -> int:
        """Returns a host block, held, with the same contents. A part-filled block has no event and is not cached."""
        if stored is not None and (present := self.host.match(stored.block_hashes)):
            self.host.hold(present)
            return present[0]
        (target,), evicted = self.host.allocate(1)
        if evicted:
            self._events.append(BlockRemoved([evicted[0][1]], HOST))
        self._copies.append(Copy(True, block, target))
        if stored is not None:
            self.host.cache(target, stored.block_hashes[0])
            self._events.append(stored)
        return target

    def _announce(self, sequence: Sequence, start: int, end: int) -> None:
        if start == end:
            return
        self._events.append(self._stored(sequence, start, end, DEVICE))
        if self.host.num_blocks:
            for index in range(start, end):
                self._host_events[sequence.blocks[index]] = self._stored(sequence, index, index + 1, HOST)

    def _stored(self, sequence: Sequence, start: int, end: int, medium: str) -> BlockStored:
        size = self.block_size
        parent = sequence.hashes[start - 1] if start else None
        tokens = sequence.tokens[start * size : end * size]
        event = BlockStored(sequence.hashes[start:end], parent, tokens, size, None, medium, None)
        if start == 0 and sequence.salt:
            event.extra_keys = [[sequence.salt], *[None] * (end - 1)]
        return event
