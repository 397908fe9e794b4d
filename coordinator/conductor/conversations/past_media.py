"""Works out a prompt's block hashes past its images, from our ids for the text and an earlier turn's blocks.

Only the engine knows how many tokens an image becomes, and so where the blocks after it begin. Finding our ids among
the blocks that it announced for one turn tells us. A later request with the same images takes their blocks from that
turn, and hashes its own text from there on.
"""

from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from coordinator.core.blocks import HASH_BYTES, ID_BYTES, packed_block_hashes
from coordinator.core.content import MediaText
from engine_adapters.chat.rendered import MEDIA_TOKENS

CLOSING_TOKENS = 32
"""A prompt's last tokens open the reply, and the next turn may have others in their place."""
EDGE_TOKENS = 2
"""Templates differ in the white space that they put before an image."""
MAX_SEARCHES = 8
"""For one turn, since each tries every alignment."""


class PlacedText(NamedTuple):
    """Where the text that follows one image lies in the engine's prompt."""

    start: int
    tokens: int
    head: int
    """A hash of the ids that share a block with the image."""
    digest: int
    """A hash of all the ids but the closing ones."""

    def begins(self, ids: bytes) -> bool:
        return self.digest == _hash_of_first(self.tokens - CLOSING_TOKENS, ids)


class Followed(NamedTuple):
    """A request as the engine will see it."""

    hashes: bytes
    """Up to its first image that the earlier turn lacks."""
    prompt_tokens: int
    starts: tuple[int, ...]
    """Of the text after each image that is covered."""


def follow(placed: Sequence[PlacedText], blocks: bytes, size: int, text: MediaText) -> Followed:
    """`placed` and `blocks` are an earlier turn's, and `placed` ends with the last image that the two share."""
    last = len(placed) - 1
    for number, (known, ids) in enumerate(zip(placed[:last], text.after, strict=False)):
        if known.tokens * ID_BYTES != len(ids) or not known.begins(ids):
            last = number
            break
    known, ids = placed[last], text.after[last]
    later = text.after[last + 1 :]
    tokens = known.start + (len(ids) + sum(map(len, later))) // ID_BYTES + MEDIA_TOKENS * len(later)
    starts = tuple(each.start for each in placed[: last + 1])
    lead, kept = -known.start % size, -(-known.start // size)
    if known.tokens < lead or len(blocks) < kept * HASH_BYTES or known.head != _hash_of_first(lead, ids):
        return Followed(blocks[: known.start // size * HASH_BYTES], tokens, starts)
    if known.begins(ids):
        kept = max(kept, min((known.start + known.tokens - CLOSING_TOKENS) // size, len(blocks) // HASH_BYTES))
    own = packed_block_hashes(ids[(kept * size - known.start) * ID_BYTES :], size)
    return Followed(blocks[: kept * HASH_BYTES] + own, tokens, starts)


def place_texts(
    text: MediaText, blocks: bytes, size: int, prompt_tokens: int, expected_starts: Sequence[int], expected_blocks: int
) -> tuple[PlacedText, ...]:
    """Finds the text after each image among the engine's blocks. Empty if one is not there, as when we render it wrong.

    `expected_starts` come from `follow`, and the engine has borne out `expected_blocks` of its hashes. A text too short
    to fill a block is placed as if the remaining images were equally long.
    """
    placed, position, searches = [], text.before, 0
    media_tokens = prompt_tokens - position - sum(map(len, text.after)) // ID_BYTES
    for number, ids in enumerate(text.after):
        remaining, tokens = len(text.after) - number, len(ids) // ID_BYTES
        sure = ids if remaining == 1 else ids[: -EDGE_TOKENS * ID_BYTES]
        even = position + media_tokens // remaining
        expected = expected_starts[number] if number < len(expected_starts) else None
        # The last text ends where the prompt does.
        guess = even if expected is None or remaining == 1 else expected
        start: int | None = guess
        if not _lies_at(guess, sure, blocks, size, expected_blocks if guess == expected else 0):
            searches += 1
            start = _search(sure, blocks, size, position) if searches <= MAX_SEARCHES else None
        if start is None or start < 0:
            return ()
        placed.append(
            PlacedText(start, tokens, _hash_of_first(-start % size, ids), _hash_of_first(tokens - CLOSING_TOKENS, ids))
        )
        media_tokens, position = media_tokens - (start - position), start + tokens
    return tuple(placed)


def _lies_at(start: int, ids: bytes, blocks: bytes, size: int, checked_blocks: int = 0) -> bool:
    """Whether the whole blocks that the ids would fill from there are the engine's."""
    first = max(-(-start // size), checked_blocks)
    end = min((start + len(ids) // ID_BYTES) // size, len(blocks) // HASH_BYTES)
    if first >= end:
        return True
    filled = ids[(first * size - start) * ID_BYTES : (end * size - start) * ID_BYTES]
    return blocks.startswith(packed_block_hashes(filled, size), first * HASH_BYTES)


def _search(ids: bytes, blocks: bytes, size: int, earliest: int) -> int | None:
    starts = []
    for lead in range(min(size, len(ids) // ID_BYTES - size + 1)):
        first_block = packed_block_hashes(ids[lead * ID_BYTES : (lead + size) * ID_BYTES], size)
        if (at := blocks.find(first_block, (earliest + lead) // size * HASH_BYTES)) >= 0:
            starts.append(at // HASH_BYTES * size - lead)
    return min(starts) if starts and _lies_at(min(starts), ids, blocks, size) else None


def _hash_of_first(tokens: int, ids: bytes) -> int:
    return xxh3_64_intdigest(memoryview(ids)[: max(tokens, 0) * ID_BYTES])
