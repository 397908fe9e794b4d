"""Ties a turn that has ended to the blocks that its rank stored, and compares those with our own hashes."""

from coordinator.conductor.conversations.own_blocks import find_own_blocks
from coordinator.conductor.conversations.renderings import Renderings
from coordinator.conductor.conversations.turns import SentTurn
from coordinator.conductor.index.evictions import EvictedBlocks
from coordinator.conductor.index.tree import reach
from coordinator.core.blocks import HASH_BYTES
from coordinator.core.placement import PromptKeys
from coordinator.scheduler.load.pending_blocks import shared_blocks
from engine_adapters.events import DEVICE


def examine(turn: SentTurn, evicted: EvictedBlocks, renderings: Renderings, last_time: bool) -> bool:
    """Goes by the events so far. Returns whether the result is final, in which case `renderings` has counted it."""
    outcome, ours = turn.outcome, turn.ours
    assert outcome is not None
    turn.checked_changes = turn.cache.changes
    wrong_length = ours is not None and outcome.prompt_tokens not in (None, ours.tokens)
    if ours is not None and (turn.exact or _was_stored(turn, ours, evicted)):
        turn.exact, turn.blocks, turn.differs, turn.certain = True, ours.hashes, None, True
    elif turn.pinned and (own := find_own_blocks(turn, outcome)):
        turn.blocks, turn.certain = own
    elif not turn.blocks and turn.tokens // turn.cache.block_size - len(turn.expected) // HASH_BYTES <= 2:
        # A turn that adds so little has no store that can be told from those of replies.
        turn.blocks = turn.expected
    evidence = None if ours is None or (turn.exact and not wrong_length) else _compare(turn, ours, renderings)
    # Where only the events speak against our ids, the store that would bear them out may yet come.
    if last_time or (turn.certain and (ours is None or wrong_length or turn.exact)):
        if evidence and turn.differs:
            renderings.was_wrong(turn, turn.differs, evidence)
        elif turn.exact:
            renderings.was_right(turn)
        return True
    return False


def _compare(turn: SentTurn, ours: PromptKeys, renderings: Renderings) -> str:
    """Says how the engine's prompt differs from ours, if it does, and blames a feature."""
    evidence, right_share = [], None
    if turn.tokens != ours.tokens and turn.outcome and turn.outcome.prompt_tokens:
        evidence.append(f"the prompt has {ours.tokens} tokens here and {turn.tokens} there")
    same = shared_blocks(ours.hashes, turn.blocks)
    if (evidence or turn.certain) and same < min(len(ours.hashes), len(turn.blocks)) // HASH_BYTES:
        right_share = (same + 1) * ours.block_size / ours.tokens
        evidence.append(f"its events part from our ids in the block at token {same * ours.block_size}")
    if evidence:
        turn.differs = renderings.blame(turn, right_share)
    return ", and ".join(evidence)


def _was_stored(turn: SentTurn, ours: PromptKeys, evicted: EvictedBlocks) -> bool:
    """Whether the rank has these blocks, or had them a moment ago."""
    cache = turn.cache
    root = turn.root
    steps = reach(cache.tree.walk(root, ours.hashes), DEVICE, cache.bit)
    held = steps[0][0] if steps else 0
    if held >= ours.max_hit_blocks:
        return True
    return bool(evicted.how_lost(root, held, ours.hashes[HASH_BYTES * held : HASH_BYTES * (held + 1)]))
