"""Where the next slice of a prompt ends."""

import math

from coordinator.core.placement import PromptKeys
from coordinator.scheduler.load.rank_state import RankState

SLICE_OVERHEADS = 20.0
"""A slice takes this many times the fixed time of a prefill, which is what it adds to the rank's work."""
MIN_SLICE_SECONDS = 0.025
"""A slice costs about a millisecond of CPU, whatever the engine's speed, and nobody notices a shorter wait."""
MAX_DEFERRED_A_RANK = 4.0
"""More than this make slices no longer, since the warm requests must not wait long for them."""
MOST_LENGTHENING = 8
"""A slice is made at most this many times as long in order to fill one step."""
MIN_BLOCKS = 2
MAX_SLICES = 48
RESENT_PROMPTS = 4
RESENT_TOKENS = 3_000_000
"""Each slice repeats the ids before it. Together they stay near the larger of these two amounts."""


def slice_seconds(state: RankState) -> float:
    """The more requests wait, the more of them the added time delays, so slices grow with the backlog."""
    queued, ranks = state.table.queued, len(state.table.turn)
    waiters_a_rank = len(queued) / ranks + min(queued.deferred / ranks, MAX_DEFERRED_A_RANK)
    return max(SLICE_OVERHEADS * state.own_overhead_seconds, MIN_SLICE_SECONDS) * math.sqrt(1 + waiters_a_rank)


def slice_end(state: RankState, keys: PromptKeys, first: int, start: int, seconds: float) -> int | None:
    """The end of a slice that follows `start` tokens and takes about `seconds`, or None to send the rest whole.

    `first` is how many tokens were cached before the prompt's first slice.
    """
    left_seconds = state.prefill_seconds(keys.tokens, start) - state.overhead_seconds
    pieces = round(left_seconds / seconds)
    if pieces < 2:
        return None
    # The tokens that take an equal share of the time: the root of c * n**2 + (b + 2 * c * start) * n = share.
    share, speed = left_seconds / pieces / state.sampler.slowdown.factor, state.speed
    linear = speed.b + 2 * speed.c * start
    tokens = 2 * share / (linear + math.sqrt(linear**2 + 4 * speed.c * share))
    tokens = _in_whole_steps(tokens, state.instance.step_tokens if state.instance else None)
    new_tokens = keys.tokens - first
    growth = new_tokens / max(RESENT_PROMPTS * keys.tokens, RESENT_TOKENS)
    tokens = max(tokens, growth * start, new_tokens / MAX_SLICES, MIN_BLOCKS * keys.block_size)
    end = min(round((start + tokens) / keys.block_size), keys.max_hit_blocks) * keys.block_size
    return end if min(end - start, keys.tokens - end) >= tokens / 2 else None


def _in_whole_steps(tokens: float, step_tokens: int | None) -> float:
    """A slice that fills the engine's steps adds no step. Where their size is not known, a power of two is likely."""
    if step_tokens is not None and step_tokens <= MOST_LENGTHENING * tokens:
        return max(round(tokens / step_tokens), 1) * step_tokens
    return 2.0 ** round(math.log2(tokens))
