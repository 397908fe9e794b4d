"""Matches a request with images to the earlier turns that had the same ones."""

from bisect import bisect_left

from coordinator.conductor.conversations.past_media import follow, place_texts
from coordinator.conductor.conversations.turns import SentTurn
from coordinator.core.blocks import HASH_BYTES
from coordinator.core.content import Content, MediaText
from coordinator.core.placement import PlacementRequest, PromptKeys
from coordinator.scheduler.cache_view import EarlierTurn
from coordinator.scheduler.load.pending_blocks import shared_blocks


def media_text(request: PlacementRequest, content: Content, dialect: str) -> MediaText | None:
    """None unless its texts pair up with the content's images. A template can leave out some kinds of media."""
    return next((t for t in request.media_text if t.dialect == dialect and len(t.after) == len(content.media)), None)


def can_follow(request: PlacementRequest, content: Content, turn: SentTurn, parts: int) -> bool:
    """Whether the `parts` that they share hold an image, and our ids can go on from the turn's blocks."""
    return turn.reuse == 1 and media_text(request, content, turn.dialect) is not None and content.media[0] < parts


def follow_turns(
    request: PlacementRequest, content: Content, turns: list[tuple[int, SentTurn]]
) -> list[tuple[EarlierTurn, SentTurn]]:
    """For turns that it can follow, each with the parts that they share. Those that add nothing are left out."""
    found: list[tuple[EarlierTurn, SentTurn]] = []
    for parts, turn in sorted(turns, key=lambda each: (-each[0], -each[1].serial)):
        size, text = turn.cache.block_size, media_text(request, content, turn.dialect)
        assert text is not None
        ours = (keys.hashes for keys in request.keys if (keys.dialect, keys.block_size) == (turn.dialect, size))
        if turn.leading_right and not _leads_into(next(ours, b""), turn.blocks):
            # The prompt has changed before the image in a way that content does not show, such as a newly found tool.
            continue
        placed = turn.placed[: bisect_left(content.media, parts)]
        images = turn.blocks[: -(-placed[-1].start // size) * HASH_BYTES]
        if any(
            each.keys and each.keys.dialect == turn.dialect and each.keys.hashes.startswith(images) for each, _ in found
        ):
            continue
        hashes, tokens, starts = follow(placed, turn.blocks, size, text)
        keys = PromptKeys(turn.dialect, size, tokens, hashes)
        if blocks := keys.max_hit_blocks:
            found.append((EarlierTurn(turn.cache.rank, blocks * size, tokens, keys, turn.differs, starts), turn))
    return found


def place_media_text(turn: SentTurn) -> None:
    """Call when the turn's blocks have changed."""
    assert turn.text is not None and turn.outcome is not None
    if tokens := turn.outcome.prompt_tokens:
        turn.leading_right = _leads_into(turn.leading, turn.blocks)
        borne_out = shared_blocks(turn.expected, turn.blocks)
        turn.placed = place_texts(
            turn.text, turn.blocks, turn.cache.block_size, tokens, turn.expected_starts, borne_out
        )


def _leads_into(leading: bytes, blocks: bytes) -> bool:
    """Our last block before an image may end in white space that the engine's lacks."""
    return blocks.startswith(leading[:-HASH_BYTES])
