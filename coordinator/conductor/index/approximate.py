"""What a rank without events probably holds: the prompts that it served, least recently used first."""

from coordinator.conductor.index.tier_blocks import TierBlocks, unpack_ids
from coordinator.conductor.index.tree import Root, Tree
from coordinator.core.blocks import HASH_BYTES
from engine_adapters.events import DEVICE

DEFAULT_CAPACITY_TOKENS = 1 << 18
MAX_NOTED_PROMPTS = 64


class ApproximateCache:
    """Estimates what a rank without events holds from the prompts that it has served."""

    def __init__(self, tree: Tree, bit: int) -> None:
        self.blocks = TierBlocks(tree, DEVICE, bit, counts_copies=False)
        self._next_id = 0
        self._noted: list[tuple[Root, bytes, int | None, float]] = []

    def note(self, root: Root, hashes: bytes, capacity_tokens: int | None, now: float) -> None:
        """The prompt counts after `catch_up`. Most never need to, since their events are only a moment late."""
        self._noted.append((root, hashes, capacity_tokens, now))
        if len(self._noted) >= MAX_NOTED_PROMPTS:
            self.catch_up()

    def catch_up(self) -> None:
        for prompt in self._noted:
            self._add(*prompt)
        self._noted.clear()

    def clear(self) -> None:
        self._noted.clear()
        self.blocks.clear()

    def _add(self, root: Root, hashes: bytes, capacity_tokens: int | None, now: float) -> None:
        blocks, by_run = self.blocks, self.blocks.by_run
        spans = blocks.tree.grow(blocks.tree.plant(root), 0, hashes)
        # Going from the end makes a prompt's first blocks the last to be evicted, as in an engine.
        for run, _, count in reversed(spans):
            held = 0
            if run in by_run:
                part = by_run[run] = by_run.pop(run)
                held = len(part.ids) // HASH_BYTES
            if held < count:
                ids = range(self._next_id, self._next_id + count - held)
                self._next_id = ids.stop
                blocks.put([(run, held, len(ids))], ids, now)
        capacity_blocks = (capacity_tokens or DEFAULT_CAPACITY_TOKENS) // root.block_size
        while (excess := len(blocks) - capacity_blocks) > 0:
            blocks.take(unpack_ids(next(iter(by_run.values())).ids[-HASH_BYTES * excess :]))
