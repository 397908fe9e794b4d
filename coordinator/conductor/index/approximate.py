"""What a rank without events probably holds: the prompts that it served, least recently used first."""

from coordinator.conductor.index.tier_blocks import TierBlocks, unpack_ids
from coordinator.conductor.index.tree import Root, Tree
from engine_adapters.events import DEVICE

DEFAULT_CAPACITY_TOKENS = 1 << 18


class ApproximateCache:
    def __init__(self, tree: Tree, bit: int) -> None:
        self.shelf = TierBlocks(tree, DEVICE, bit, counts_copies=False)
        self._next_id = 0

    def add(self, root: Root, hashes: bytes, capacity_tokens: int | None, now: float) -> None:
        shelf, holdings = self.shelf, self.shelf.holdings
        spans = shelf.tree.grow(shelf.tree.plant(root), 0, hashes)
        # Going from the end makes a prompt's first blocks the last to be evicted, as in an engine.
        for run, _, count in reversed(spans):
            held = 0
            if run in holdings:
                holding = holdings[run] = holdings.pop(run)
                held = len(holding.ids) >> 3
            if held < count:
                ids = range(self._next_id, self._next_id + count - held)
                self._next_id = ids.stop
                shelf.put([(run, held, len(ids))], ids, now)
        capacity_blocks = (capacity_tokens or DEFAULT_CAPACITY_TOKENS) // root.block_size
        while (excess := len(shelf) - capacity_blocks) > 0:
            shelf.take(unpack_ids(next(iter(shelf.holdings.values())).ids[-8 * excess :]))
