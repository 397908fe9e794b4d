"""One prompt and what has been generated from it."""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(slots=True, eq=False)
class Sequence:
    """One prompt with its output so far, and the blocks that hold their KV."""

    id: int
    tokens: list[int]
    """The prompt, then the output. The sequence appends to this list."""
    max_tokens: int = 1
    salt: str | None = None
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0
    remote_prefill: bool = False
    """Once it has blocks, it waits for `BatchScheduler.received` instead of computing its prompt."""
    keep_blocks: bool = False
    """When it ends by itself its blocks stay, for a peer to fetch, until `BlockManager.free`."""
    hashes: list[int] = field(default_factory=list)
    """Chained hashes of its whole blocks; computed as needed unless given."""

    prompt_tokens: int = field(init=False)
    blocks: list[int] = field(init=False, default_factory=list)
    swapped_blocks: list[int] = field(init=False, default_factory=list)
    computed_tokens: int = field(init=False, default=0)
    committed_blocks: int = field(init=False, default=0)
    """How many of `blocks` are in the prefix cache."""
    cached_tokens: int | None = field(init=False, default=None)
    """The prefix hit when it was first admitted."""
    decoding: bool = field(init=False, default=False)
    finish_reason: FinishReason | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    def append(self, token: int) -> None:
        self.tokens.append(token)
        produced = len(self.tokens) - self.prompt_tokens
        if token in self.stop_tokens and produced > self.min_tokens:
            self.finish_reason = "stop"
        elif produced >= self.max_tokens:
            self.finish_reason = "length"

    def hash_blocks(self, count: int, block_size: int) -> None:
        """Extends `hashes` to `count`. The hash is cryptographic, so nobody can aim a prompt at another's blocks."""
        hashes = self.hashes
        if len(hashes) >= count:
            return
        if hashes:
            digest = hashes[-1].to_bytes(8)
        else:
            digest = blake2b((self.salt or "").encode(errors="surrogatepass"), digest_size=8, person=b"salt").digest()
        data = array("I", self.tokens[len(hashes) * block_size : count * block_size]).tobytes()
        block_bytes = 4 * block_size
        for start in range(0, len(data), block_bytes):
            digest = blake2b(digest + data[start : start + block_bytes], digest_size=8).digest()
            hashes.append(int.from_bytes(digest))
