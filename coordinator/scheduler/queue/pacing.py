"""When a rank should be sent its next prefill."""

import math

from coordinator.scheduler.load.rank_state import RankState

LEAD_OVERHEADS = 2.0
BATCH_OVERHEADS = 8.0
LATE_SLOWDOWN = 20.0
"""A rank that is late is still fed, but this many times more slowly, so no prediction can block it for good."""


def ready_at(state: RankState, seconds: float, queued_seconds: float) -> float:
    """When the rank should be sent a prefill of this length.

    That is a round trip before it falls idle, or sooner while the prefill fits in a batch with those already sent.
    A batch spreads the fixed time of a step, so it is worth more, and is made larger, the more work is waiting.
    """
    overhead = state.overhead_seconds
    batch = BATCH_OVERHEADS * overhead + math.sqrt(BATCH_OVERHEADS * overhead * queued_seconds)
    when = state.idle_at - max(LEAD_OVERHEADS * overhead, batch - seconds)
    # Past the time of the next first token, its absence would show that the rank is not keeping to the prediction.
    return when + LATE_SLOWDOWN * max(when - state.late_after, 0.0)
