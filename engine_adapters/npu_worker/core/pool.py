"""The blocks of one tier: who holds them, which are cached, and which goes next."""

from collections import OrderedDict


class BlockPool:
    """Allocates the blocks of one tier, and evicts the cached ones that have been idle longest."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.by_hash: dict[int, int] = {}
        self._hashes: list[int | None] = [None] * num_blocks
        self._holders = [0] * num_blocks
        self._empty = list(range(num_blocks - 1, -1, -1))
        self._idle: OrderedDict[int, int] = OrderedDict()
        """Cached blocks that nobody holds, with their hashes, least recently used first."""

    @property
    def free_blocks(self) -> int:
        return len(self._empty) + len(self._idle)

    def count_idle(self, blocks: list[int]) -> int:
        return sum(map(self._idle.__contains__, blocks))

    def match(self, hashes: list[int]) -> list[int]:
        """The blocks of the longest cached run at the start of `hashes`."""
        blocks = []
        for block in map(self.by_hash.get, hashes):
            if block is None:
                break
            blocks.append(block)
        return blocks

    def allocate(self, count: int) -> tuple[list[int], list[tuple[int, int]]]:
        """Takes `count` of the free blocks. Also returns the (block, hash) pairs that were evicted for them."""
        blocks = [self._empty.pop() for _ in range(min(count, len(self._empty)))]
        evicted = [self._idle.popitem(last=False) for _ in range(count - len(blocks))]
        for block, block_hash in evicted:
            del self.by_hash[block_hash]
            self._hashes[block] = None
            blocks.append(block)
        for block in blocks:
            self._holders[block] = 1
        return blocks, evicted

    def cache(self, block: int, block_hash: int) -> None:
        self._hashes[block] = block_hash
        self.by_hash[block_hash] = block

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] += 1

    def release(self, blocks: list[int]) -> None:
        """Tail first, so that a block is always evicted before its parent."""
        holders = self._holders
        for block in reversed(blocks):
            holders[block] -= 1
            if holders[block] == 0:
                block_hash = self._hashes[block]
                if block_hash is None:
                    self._empty.append(block)
                else:
                    self._idle[block] = block_hash
