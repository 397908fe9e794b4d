"""Picks out, among the stores that a rank has announced, the one that ended a request's prefill.

Events do not say which request they are for. But a prefill's last store comes with its first token, ends where the
prompt does, and continues the conversation's earlier blocks. A wrong pick is a request that ran on the same rank at
the same time, so it still leads to the right rank, and the next turn picks afresh.
"""

from itertools import takewhile
from typing import NamedTuple

from coordinator.conductor.conversations.turns import SentTurn
from coordinator.conductor.index.tree import Run
from coordinator.core.blocks import HASH_BYTES
from coordinator.core.placement import Outcome
from coordinator.scheduler.load.pending_blocks import shared_blocks

MAX_COMPARED = 8
ESTIMATE_ERROR = 3
"""Without the engine's count, a prompt may be this many times as long or as short as we think."""


class OwnBlocks(NamedTuple):
    """The block hashes of a prompt as the engine computed it."""

    hashes: bytes
    certain: bool
    """Whether the engine's counts point to this store, or there was no other."""


def find_own_blocks(turn: SentTurn, outcome: Outcome) -> OwnBlocks | None:
    cache, size = turn.cache, turn.cache.block_size
    root, blocks = turn.root, turn.tokens // size
    stores = list(takewhile(lambda store: store[0] >= turn.sent_at, reversed(cache.long_stores)))
    if outcome.prompt_tokens is None:
        least, most = blocks // ESTIMATE_ERROR, blocks * ESTIMATE_ERROR
        continued = {parent for _, parent, _, _ in stores}
    else:
        # SGLang can announce a short reply together with its prompt.
        least, most, continued = blocks - 1, blocks + 1 + (outcome.output_tokens or 0) // size, set()
    candidates = []
    for when, _, last, count in stores:
        if last not in continued and (place := cache.device.locate(last)) and place[0].root == root:
            end = place[0].depth + place[1] + 1
            if least <= end <= most:
                error = 0 if outcome.prompt_tokens is None else abs(end - blocks)
                candidates.append((error, abs(when - turn.prefilled_at), end - count, end, place[0]))
    candidates.sort(key=lambda each: each[:2])
    best, best_shared = None, -1
    for error, _, start, end, run in candidates[:MAX_COMPARED]:
        if outcome.prompt_tokens is None:
            hashes, certain = _hashes_up_to(run, end), len(stores) == 1
        elif start < blocks:
            hashes, certain = _hashes_up_to(run, min(end, blocks)), not error
        else:
            continue
        if (shared := shared_blocks(turn.expected, hashes)) > best_shared:
            best, best_shared = OwnBlocks(hashes, certain), shared
    if best and not best.certain and 2 * best_shared < len(turn.expected) // HASH_BYTES:
        return None
    return best


def _hashes_up_to(last: Run, end: int) -> bytes:
    """The hashes of the first `end` blocks on the way from the root to this run."""
    pieces = []
    run: Run | None = last
    while run is not None:
        pieces.append(run.hashes[: HASH_BYTES * max(end - run.depth, 0)])
        end, run = min(end, run.depth), run.parent
    return b"".join(reversed(pieces))
