"""Places stores whose parent was announced before we listened, by finding their blocks in a prompt that we sent."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from coordinator.conductor.index.tier_blocks import HOLE, TierBlocks, unpack_ids
from coordinator.conductor.index.tree import Root, Run

MAX_PROMPTS = 256
MAX_PROMPT_BYTES = 4 << 20
OPEN_SECONDS = 900.0
SERVED_SECONDS = 10.0
"""A prompt's events can arrive a little after its reply."""

_INFERRED = 0xA11C_E5
"""The top 24 bits of the ids that we make up for inferred blocks."""


def is_inferred(block_id: int) -> bool:
    return block_id >> 40 == _INFERRED


class SentPrompt(Struct, gc=False):
    at: float
    held_blocks: int
    """How many of its blocks the tree showed on the rank at that time."""
    expires_at: float


class SentPrompts:
    def __init__(self) -> None:
        self._prompts: dict[tuple[Root, bytes], SentPrompt] = {}
        self._bytes = 0

    def add(self, root: Root, hashes: bytes, held_blocks: int, now: float) -> None:
        prompts = self._prompts
        if prompts.pop((root, hashes), None) is None:
            self._bytes += len(hashes)
        prompts[root, hashes] = SentPrompt(now, held_blocks, now + OPEN_SECONDS)
        while len(prompts) > MAX_PROMPTS or (self._bytes > MAX_PROMPT_BYTES and len(prompts) > 1):
            self._forget(next(iter(prompts)))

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
        """What comes before these blocks, if the prompts leave no doubt. The blocks may run on into the output."""
        found = None
        for root, prompt in self._prompts:
            if root.block_size == block_size:
                for position in _positions(prompt, hashes):
                    if found not in (None, (root, prompt[:position])):
                        return None
                    found = root, prompt[:position]
        return found

    def _forget(self, key: tuple[Root, bytes]) -> None:
        del self._prompts[key]
        self._bytes -= len(key[1])


def _positions(prompt: bytes, hashes: bytes) -> Iterator[int]:
    position = prompt.find(hashes[:8], 8)
    while position > 0:
        if not position & 7 and hashes.startswith(memoryview(prompt)[position : position + len(hashes)]):
            yield position
        position = prompt.find(hashes[:8], position + 1)


class Anchor(Struct):
    root: Root
    prefix: bytes
    inferred_ids: list[int]
    children: set[int]


class Anchors:
    """An engine stores a block only while it holds all that come before, so those last while a stored child does."""

    def __init__(self, shelf: TierBlocks) -> None:
        self._shelf = shelf
        self.by_parent: dict[int, Anchor] = {}
        self._parent_of: dict[int, int] = {}
        self._users: dict[int, int] = {}
        """By inferred id: how many anchors rest on it."""
        self._last_id = _INFERRED << 40

    def attach(self, parent: int, children: Iterable[int], root: Root, prefix: bytes, now: float) -> tuple[Run, int]:
        """Returns the run and offset at which the children go."""
        tree = self._shelf.tree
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
        """Call after the shelf has taken them."""
        for block_id in self._parent_of.keys() & ids:
            if block_id not in self._shelf.where:
                parent = self._parent_of.pop(block_id)
                if (anchor := self.by_parent.get(parent)) is not None:
                    anchor.children.discard(block_id)
                    if not anchor.children:
                        self._release(parent)
        for parent in self.by_parent.keys() & ids:
            self._release(parent)

    def _infer(self, run: Run, count: int, now: float) -> list[int]:
        holding = self._shelf.holdings.get(run)
        ids = list(unpack_ids(holding.ids[: 8 * count])) if holding else []
        ids += [HOLE] * (count - len(ids))
        for offset, block_id in enumerate(ids):
            if block_id == HOLE:
                ids[offset] = self._last_id = self._last_id + 1
                self._shelf.put([(run, offset, 1)], [self._last_id], now)
        inferred = list(filter(is_inferred, ids))
        for block_id in inferred:
            self._users[block_id] = self._users.get(block_id, 0) + 1
        return inferred

    def _release(self, parent: int) -> None:
        anchor = self.by_parent.pop(parent)
        for child in anchor.children:
            self._parent_of.pop(child, None)
        unused = []
        for block_id in anchor.inferred_ids:
            self._users[block_id] -= 1
            if not self._users[block_id]:
                del self._users[block_id]
                unused.append(block_id)
        self._shelf.take(unused)
