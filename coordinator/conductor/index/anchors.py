"""Recovers the prefixes of blocks whose parent we never saw.

If we subscribe to a warm engine, a BlockStored event can name a parent that was announced before we listened. We find
the event's blocks in a prompt recently sent to that rank, and take the blocks before them as held too: an engine stores
a block only while it holds its whole prefix.
"""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from coordinator.conductor.index.tier_blocks import HOLE, TierBlocks, unpack_ids
from coordinator.conductor.index.tree import Root, Run
from coordinator.core.blocks import HASH_BYTES

MAX_ANCHORS = 4096
MAX_ANCHORED_BYTES = 16 << 20
"""Of block hashes, in all of a rank's anchors together."""
MAX_PROMPTS = 256
MAX_PROMPT_BYTES = 4 << 20
OPEN_SECONDS = 900.0
SERVED_SECONDS = 10.0
"""A prompt's events can arrive a little after its reply."""
_MAX_TRIES = 4 * MAX_PROMPTS
"""Bounds the search in prompts that repeat one block over and over."""

_INFERRED = 0xA11C_E5
_COUNTER_BITS = 40
"""An inferred block gets a made-up id: the marker `_INFERRED`, followed by a counter of this many bits."""


def is_inferred(block_id: int) -> bool:
    return block_id >> _COUNTER_BITS == _INFERRED


class SentPrompt(Struct, gc=False):
    """When a prompt was sent to a rank, and how much of it the rank held then."""

    at: float
    held_blocks: int
    """How many of its blocks the tree showed on the rank at that time."""
    expires_at: float
    offloaded_blocks: int = 0
    """How far the slower tiers continued its match. Worked out only while they are in doubt."""


class SentPrompts:
    """The block hashes of the prompts that were recently sent to one rank."""

    def __init__(self) -> None:
        self._prompts: dict[tuple[Root, bytes], SentPrompt] = {}
        self._bytes = 0

    def add(self, root: Root, hashes: bytes, held_blocks: int, now: float) -> SentPrompt:
        prompts = self._prompts
        if prompts.pop((root, hashes), None) is None:
            self._bytes += len(hashes)
        sent = prompts[root, hashes] = SentPrompt(now, held_blocks, now + OPEN_SECONDS)
        while len(prompts) > MAX_PROMPTS or (self._bytes > MAX_PROMPT_BYTES and len(prompts) > 1):
            self._forget(next(iter(prompts)))
        return sent

    def served(self, root: Root, hashes: bytes, now: float) -> SentPrompt | None:
        sent = self._prompts.get((root, hashes))
        if sent is not None:
            sent.expires_at = now + SERVED_SECONDS
        return sent

    def expire(self, now: float) -> None:
        if self._prompts:
            for key in [key for key, sent in self._prompts.items() if sent.expires_at < now]:
                self._forget(key)

    def prefix_of(self, hashes: bytes, block_size: int) -> tuple[Root, bytes] | None:
        """The root and hashes that precede these blocks in the sent prompts, or None unless there is one answer.

        The blocks may go on past the end of the prompt, into its output.
        """
        found, tries = None, 0
        for root, prompt in self._prompts:
            if root.block_size == block_size:
                for position in _positions(prompt, hashes[:HASH_BYTES]):
                    if (tries := tries + 1) > _MAX_TRIES:
                        return None
                    overlap = memoryview(prompt)[position : position + len(hashes)]
                    if position % HASH_BYTES == 0 and hashes.startswith(overlap):
                        if found not in (None, (root, prompt[:position])):
                            return None
                        found = root, prompt[:position]
        return found

    def _forget(self, key: tuple[Root, bytes]) -> None:
        del self._prompts[key]
        self._bytes -= len(key[1])


def _positions(prompt: bytes, block_hash: bytes) -> Iterator[int]:
    position = prompt.find(block_hash, HASH_BYTES)
    while position > 0:
        yield position
        position = prompt.find(block_hash, position + 1)


class Anchor(Struct):
    """The prefix that was inferred for one unknown parent block, and the stored blocks that follow it."""

    root: Root
    prefix: bytes
    inferred_ids: list[int]
    children: set[int]


class Anchors:
    """A rank's inferred prefixes, each kept for as long as a block that was stored after it."""

    def __init__(self, device: TierBlocks) -> None:
        self._device = device
        self.by_parent: dict[int, Anchor] = {}
        self._parent_of: dict[int, int] = {}
        self._users: dict[int, int] = {}
        """By inferred id: how many anchors' prefixes include it."""
        self._prefix_bytes = 0
        self._last_id = _INFERRED << _COUNTER_BITS

    def attach(self, parent: int, children: Iterable[int], root: Root, prefix: bytes, now: float) -> tuple[Run, int]:
        """Returns the run and offset at which the children go."""
        if parent not in self.by_parent:
            while len(self.by_parent) >= MAX_ANCHORS or self._prefix_bytes > MAX_ANCHORED_BYTES:
                self._release(next(iter(self.by_parent)))
            self._prefix_bytes += len(prefix)
        tree = self._device.tree
        spans = tree.grow(tree.plant(root), 0, prefix)
        anchor = self.by_parent.get(parent)
        if anchor is None:
            anchor = self.by_parent[parent] = Anchor(root, prefix, [], set())
            for run, _, count in spans:
                anchor.inferred_ids += self._infer(run, count, now)
        for child in children:
            anchor.children.add(child)
            self._parent_of[child] = parent
        run, _, count = spans[-1]
        return run, count

    def removed(self, ids: Sequence[int]) -> None:
        """Call after these blocks have been removed from the device tier."""
        for block_id in self._parent_of.keys() & ids:
            if block_id not in self._device.by_id:
                parent = self._parent_of.pop(block_id)
                if (anchor := self.by_parent.get(parent)) is not None:
                    anchor.children.discard(block_id)
                    if not anchor.children:
                        self._release(parent)
        for parent in self.by_parent.keys() & ids:
            self._release(parent)

    def _infer(self, run: Run, count: int, now: float) -> list[int]:
        part = self._device.by_run.get(run)
        ids = list(unpack_ids(part.ids[: HASH_BYTES * count])) if part else []
        ids += [HOLE] * (count - len(ids))
        for offset, block_id in enumerate(ids):
            if block_id == HOLE:
                ids[offset] = self._last_id = self._last_id + 1
                self._device.put([(run, offset, 1)], [self._last_id], now)
        inferred = list(filter(is_inferred, ids))
        for block_id in inferred:
            self._users[block_id] = self._users.get(block_id, 0) + 1
        return inferred

    def _release(self, parent: int) -> None:
        anchor = self.by_parent.pop(parent)
        self._prefix_bytes -= len(anchor.prefix)
        for child in anchor.children:
            self._parent_of.pop(child, None)
        unused = []
        for block_id in anchor.inferred_ids:
            self._users[block_id] -= 1
            if not self._users[block_id]:
                del self._users[block_id]
                unused.append(block_id)
        self._device.take(unused)
