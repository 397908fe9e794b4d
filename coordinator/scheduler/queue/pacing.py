"""When a rank should be sent its next prefill."""

import math

from coordinator.scheduler.load.rank_state import MAX_STEP_TOKENS, RankState

LEAD_OVERHEADS = 1.0
BATCH_OVERHEADS = 8.0
SHORT_OVERHEADS = 4.0
ALWAYS_SHORT_SECONDS = 0.005
LEAST_OVERHEAD_SECONDS = 0.003
"""Prompts of one size can make the fixed time seem to be nothing, yet a trip through our own processes takes this."""
MAX_SHORT_PREFILLS = 32
LATE_SLOWDOWN = 20.0
"""A rank that is late is still fed, but this many times more slowly, so no prediction can block it for good."""


def all_short(state: RankState, seconds: float, several_teams: bool) -> bool:
    """Whether this prefill and those on the rank are so short that no order would be much better than another.

    Between teams the order decides who is served, so it is given up for only the very shortest.
    """
    overhead = max(state.overhead_seconds, LEAST_OVERHEAD_SECONDS)
    short_seconds = ALWAYS_SHORT_SECONDS if several_teams else SHORT_OVERHEADS * overhead
    running = len(state.prefilling)
    if seconds > short_seconds or running >= MAX_SHORT_PREFILLS or state.prefill_tokens > MAX_STEP_TOKENS:
        return False
    return state.seconds_left() <= running * short_seconds


def ready_at(state: RankState, seconds: float, waiters: int) -> float:
    """When the rank should be sent a prefill of this length.

    That is a round trip before it falls idle, or sooner while the prefill fits in a batch with those already sent.
    A batch spreads the fixed time of a step, so it is worth more, and is made larger, the more work is waiting.
    """
    overhead = max(state.overhead_seconds, LEAST_OVERHEAD_SECONDS)
    batch = BATCH_OVERHEADS * overhead
    if waiters:
        batch += math.sqrt(batch * min(state.table.queued.seconds.item(state.slot), (waiters - 1) * batch))
    when = state.idle_at - max(LEAD_OVERHEADS * overhead, batch - seconds)
    if seconds > batch and state.awaits_next_step and state.late_after < math.inf:
        # Sent now, it would share a step with a request that has yet to start, and hold up that one's first token.
        when = max(when, state.late_after)
    if state.is_backed_up:
        when = max(when, state.busy_until - 2 * overhead)
    # Past the time of the next first token, its absence would show that the rank is not keeping to the prediction.
    return when + LATE_SLOWDOWN * max(when - state.late_after, 0.0)
